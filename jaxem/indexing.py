"""Rearranging rows: on the host if it can be, since the device would compile for each length."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem import trees
from jaxem.parts import zero_unless
from jaxem.trees import PyTree

# In entries. NumPy reads a CPU's arrays where they lie.
_MOST_FETCHED = {"cpu": math.inf, "other": 1 << 18}


def is_readable(arrays: PyTree) -> bool:
    """Tell whether NumPy can read some arrays: none is traced, or partly in another process."""
    leaves = jax.tree.leaves(arrays, is_leaf=trees.is_numbers)
    return not trees.is_traced(arrays) and all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)


def stays(arrays: PyTree) -> bool:
    """Tell whether any is on an accelerator, and so large that fetching it again and again outweighs compiling."""
    sizes = [leaf.size for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array) and not trees.is_traced(leaf)]
    return bool(sizes) and max(sizes) > _MOST_FETCHED["cpu" if jax.default_backend() == "cpu" else "other"]


def fetched(array: Any) -> Any:
    """Return an array as NumPy's, if it is to be worked on there."""
    return np.asarray(array) if namespace(array) is np else array


def namespace(*arrays: Any) -> Any:
    """Return the library that is to work on some arrays."""
    return np if is_readable(arrays) and not stays(arrays) else jnp


def pick(values: PyTree, rows: Any) -> PyTree:
    """Index each array's first axis."""
    return jax.tree.map(lambda leaf: namespace(leaf, rows).take(fetched(leaf), rows, axis=0, mode="clip"), values)


def lengthened(values: Any, size: int, filler: int = 0) -> Any:
    """Lengthen a vector."""
    return namespace(values).pad(fetched(values), (0, size - len(values)), constant_values=filler)


def locate(begins: Any, places: np.ndarray) -> tuple[Any, Any]:
    """Return the last sequence that begins at or before each place, and the distance from there."""
    begins = begins.astype(np.int32)
    owners = (namespace(begins).searchsorted(begins, places, side="right") - 1).astype(np.int32)
    return owners, places - pick(begins, owners)


def only_where(defined: Any, values: PyTree) -> PyTree:
    """Put NaN, or -1 among integers, in the rows that are not `defined`."""

    def mask(leaf: Any) -> Any:
        blank = np.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else -1
        return namespace(leaf, defined).where(trees.along_rows(defined, leaf), leaf, blank)

    return jax.tree.map(mask, values)


def stood_in(real: Any, values: PyTree, row: Any) -> PyTree:
    """Put copies of one row in place of those that are not `real`, on the device."""

    def fill(leaf: Any) -> Any:
        # To index one row, GPUs would gather all the shards.
        only = zero_unless(jnp.arange(len(leaf)) == row, leaf)
        return jnp.where(trees.along_rows(real, leaf), leaf, only.sum(0, leaf.dtype, keepdims=True))

    return jax.tree.map(fill, values)
