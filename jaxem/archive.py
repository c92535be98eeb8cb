"""The file format: a ZIP of `manifest.json` and one `.npy` file for each array. Nothing in it is ever executed.

The manifest is {"format": "jaxem", "version": 1, "sections": {name: node}}. A node is a JSON scalar, or one of
{"array": member, "dtype": name}, {"key": node, "impl": name}, {"list": nodes}, {"tuple": nodes},
{"dict": [[key, node], ...]} and {"record": class name, "fields": {name: node}}.
"""

import collections
import dataclasses
import functools
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem import trees

FilePath = str | os.PathLike[str]

_VERSION = 1
_MANIFEST = "manifest.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError)


def write(path: FilePath, **sections: Any) -> None:
    """Write the sections so that, whenever the process dies, the file is either the old one or the new one."""
    arrays: list[np.ndarray] = []
    nodes = {name: _encode(value, arrays) for name, value in sections.items()}
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_MANIFEST, json.dumps({"format": "jaxem", "version": _VERSION, "sections": nodes}))
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath, classes: Mapping[str, type]) -> dict[str, Any]:
    """Return the sections. A record whose name is not among the `classes` becomes a named tuple."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["format"] != "jaxem":
                    raise ValueError(f"its format is {manifest['format']!r}")
                if manifest["version"] <= _VERSION:
                    return {name: _decode(node, archive, classes) for name, node in manifest["sections"].items()}
        except (*_DAMAGE, OSError) as error:
            raise ValueError(f"{path} is truncated, damaged, or not a file that jaxem saved: {error}") from error
    raise ValueError(f"{path} has format version {manifest['version']}, which needs a newer jaxem than this one.")


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    encode = functools.partial(_encode, arrays=arrays)
    if trees.is_traced(value):
        raise ValueError("A traced value cannot be saved: save outside jit, vmap and grad.")
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {"key": encode(jax.random.key_data(value)), "impl": str(jax.random.key_impl(value))}
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays.append(np.asarray(value))
        # NumPy's format keeps only the bytes of types such as bfloat16.
        return {"array": f"{len(arrays) - 1}.npy", "dtype": value.dtype.name if value.dtype.kind == "V" else None}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[encode(key), encode(entry)] for key, entry in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: list(map(encode, value))}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif jax.tree_util.all_leaves([value]):
        raise ValueError(f"A {type(value).__name__} cannot be saved: only trees of arrays, numbers and text can.")
    else:
        fields = {path[0]: child for path, child in trees.by_path(value, lambda node: node is not value).items()}
    return {"record": type(value).__name__, "fields": {name: encode(child) for name, child in fields.items()}}


def _decode(node: Any, archive: zipfile.ZipFile, classes: Mapping[str, type]) -> Any:
    decode = functools.partial(_decode, archive=archive, classes=classes)
    match node:
        case {"array": member, "dtype": dtype}:
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
                # The checksum is tested only at the end of a member.
                file.read()
            array = array if dtype is None else array.view(jnp.dtype(dtype))
            numeric = array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)
            # Without 64-bit mode, JAX would cut wide numbers down.
            return (
                jax.device_put(array)
                if numeric and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
                else array
            )
        case {"key": data, "impl": impl}:
            return jax.random.wrap_key_data(decode(data), impl=impl)
        case {"list": nodes}:
            return list(map(decode, nodes))
        case {"tuple": nodes}:
            return tuple(map(decode, nodes))
        case {"dict": pairs}:
            return {decode(key): decode(entry) for key, entry in pairs}
        case {"record": name, "fields": fields} if name in classes:
            return classes[name](**{field: decode(child) for field, child in fields.items()})
        case {"record": name, "fields": fields}:
            return _record(name, tuple(fields))(*map(decode, fields.values()))
        case dict() | list():
            raise ValueError(f"its manifest holds {node}")
    return node


@functools.cache
def _record(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)
