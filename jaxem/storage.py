"""Saving and loading results and parameters."""

import os
from typing import Any

import jax

from jaxem import archive, trees
from jaxem.archive import FilePath
from jaxem.engine.result import Result


def save(path: FilePath, value: Any) -> None:
    """Write a `Result`, or any tree of arrays, to one file, atomically and without pickle."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must come first, as in save(path, result), but it is a {type(path).__name__}.")
    archive.write(path, value=value)


def load(path: FilePath, *, like: Any = None) -> Any:
    """Return what `save` wrote, or the latest `Result` of a checkpoint.

    The file names no code, so instances of your own classes come back as named tuples with the same fields. To get
    them as they were, give parameters of the same structure as `like`.
    """
    value = archive.read(path, {"Result": Result})["value"]
    if like is None:
        return value
    if isinstance(value, Result):
        params = like.params if isinstance(like, Result) else like
        return Result(**vars(value) | {"params": _restructured(value.params, params)})
    return _restructured(value, like)


def _restructured(value: Any, like: Any) -> Any:
    stored, wanted = trees.by_path(value), trees.by_path(like)
    if lacking := [trees.name("like", path) for path in wanted if path not in stored]:
        raise ValueError(f"like does not match the file, which has nothing for {', '.join(lacking)}.")
    return jax.tree.unflatten(jax.tree.structure(like), [stored[path] for path in wanted])
