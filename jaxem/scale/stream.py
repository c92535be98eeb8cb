"""Data that is read a chunk at a time, as the user describes it."""

import mmap
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxem import trees
from jaxem.arrays import count_rows

_CHUNK_BYTES = 1 << 23
# A smaller file is read once and kept.
_LEAST_MAPPED_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some rows, or some whole sequences or groups, with what `fit` would take beside them."""

    data: Any
    _: KW_ONLY
    weights: Any = None
    labels: Any = None
    lengths: Any = None
    groups: Any = None


@dataclass(frozen=True, eq=False)
class Stream:
    """Data too large for memory.

    Attributes:
        read: from i in 0, ..., num_chunks - 1 to that chunk: data of any length, or a `Chunk`. It must return the
            same each time. It is called on a thread of its own, one call at a time, while the last chunk is worked on.
    """

    read: Callable[[int], Any]
    num_chunks: int

    def __post_init__(self) -> None:
        if not callable(self.read):
            raise ValueError(f"read must be a function from a chunk's number to its data, but it is {self.read!r}.")
        if not isinstance(self.num_chunks, Integral) or self.num_chunks < 1:
            raise ValueError(f"num_chunks must be a positive integer, but it is {self.num_chunks!r}.")

    def name(self, index: int) -> str:
        """Return what a message calls a chunk."""
        return f"chunk {index} of the stream"


@dataclass(frozen=True, eq=False)
class Slices(Stream):
    """A stream cut from the user's arrays. Chunk i begins at row i times `step`, if they are in order."""

    step: int | None = None

    def name(self, index: int) -> str:
        return "a mini-batch" if self.step is None else f"the slice of data that begins at row {index * self.step}"


def is_large_file(data: Any) -> bool:
    """Tell whether the data is NumPy arrays, of which many bytes are mapped from files."""
    leaves = jax.tree.leaves(data, is_leaf=trees.is_numbers)
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return False
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.memmap)) >= _LEAST_MAPPED_BYTES


def in_slices(data: Any, weights: Any, labels: Any) -> Stream:
    """Return a stream of arrays that have the same number of rows."""
    size = count_rows(data)
    step = max(size * _CHUNK_BYTES // sum(leaf.nbytes for leaf in jax.tree.leaves(data)), 1)

    def read(index: int) -> Chunk:
        own = jax.tree.map(lambda leaf: leaf[index * step : (index + 1) * step], (data, weights, labels))
        return Chunk(own[0], weights=own[1], labels=own[2])

    return Slices(read, -(-size // step), step)


def unmapped(value: Any) -> Any:
    """Read a memory-mapped array, and hand its pages back: they would count as the process's own."""
    if not isinstance(value, np.memmap):
        return value
    array, mapping = np.array(value), value.base
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # A copy-on-write mapping would lose its changes.
    if isinstance(mapping, mmap.mmap) and value.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
    return array
