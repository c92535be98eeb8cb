"""Rows of no weight that round a data set up to a shared length, so that folds do not each compile anew."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxem import trees
from jaxem.rows import Rows
from jaxem.trees import PyTree

# Rows that make this much work, in entries times components, cost next to nothing.
_FREE_WORK = 1 << 15
_MOST_FREE_ROWS = 1024
_MUCH_WORK = 1 << 22
# A larger JAX array is fitted where it lies, since a copy would double its memory.
_MOST_FETCHED = 1 << 18


class Padding(NamedTuple):
    """How many of the rows are the user's."""

    size: int

    def restore(self, values: PyTree) -> PyTree:
        """Drop the values of the padding: on the host if it can be, since the device would compile for each size."""
        if trees.is_traced(values):
            return jax.tree.map(lambda leaf: leaf[: self.size], values)
        return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf)[: self.size], values))


def can_pad(rows: Rows) -> bool:
    """Tell whether the rows are on the host, or few enough to be fetched."""
    arrays = [leaf for leaf in jax.tree.leaves(rows) if not isinstance(leaf, np.ndarray)]
    return not trees.is_traced(arrays) and all(leaf.size <= _MOST_FETCHED and not leaf.committed for leaf in arrays)


def bucket(count: int, fineness: int, least: int = 1) -> int:
    """Round up to one of `fineness` sizes in each octave, which lie at `least` so far apart."""
    unit = max((1 << (count - 1).bit_length()) // (2 * fineness), least)
    return -(-count // unit) * unit


def padded(rows: Rows, work: int) -> Rows:
    """Append copies of rows, of no weight. They add up to an eighth to the `work` of each row."""
    free = 1 << max(_FREE_WORK // work, 1).bit_length() - 1
    least = min(max(1 << (rows.size - 1).bit_length(), 256), free, _MOST_FREE_ROWS)
    size = bucket(rows.size, 8 if rows.size * work < _MUCH_WORK else 64, least)
    data, labels = jax.tree.map(lambda leaf: extended(leaf, size), (rows.data, rows.labels))
    weights = extended(np.broadcast_to(rows.dtype.type(1), rows.size) if rows.weights is None else rows.weights, size)
    weights[rows.size :] = 0
    return dataclasses.replace(rows, data=data, weights=weights, labels=labels, tame=rows.tame or rows.weights is None)  # type: ignore[arg-type]


def extended(array: np.ndarray | jax.Array, size: int) -> np.ndarray:
    """Return a copy of `size` rows. The added ones repeat rows from all over, so that a hook sees the same spread."""
    array, shape = np.asarray(array), (size, *array.shape[1:])
    # On a CPU, JAX adopts a buffer without a copy of its own if it starts on a cache line.
    memory = np.empty(math.prod(shape) * array.itemsize + 64, np.uint8)
    copy = np.ndarray(shape, array.dtype, memory, -memory.ctypes.data % 64)
    added = size - len(array)
    copy[: len(array)], copy[len(array) :] = array, array[np.arange(added) * len(array) // max(added, 1)]
    return copy
