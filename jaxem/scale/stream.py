"""Data that is read a chunk at a time, as the user describes it."""

import mmap
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np

from jaxem import trees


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
    """A stream cut from the user's arrays.

    Attributes:
        firsts: the row, or other `unit`, with which each chunk begins, if they are in order.
        kind: the `Extent.kind` of its sequences, which the shapes of one chunk may leave open.
    """

    firsts: np.ndarray | None = None
    unit: str = "row"
    kind: str | None = None

    def name(self, index: int) -> str:
        if self.firsts is None:
            return "a mini-batch"
        return f"the slice of data that begins at {self.unit} {self.firsts[index]}"


def refuse_beside_stream(**beside: Any) -> None:
    """Refuse what belongs in the chunks."""
    for name, value in beside.items():
        if trees.is_traced(value):
            raise ValueError(f"{name} is traced, but a Stream has no derivative in its data or its weights.")
        if value is not None:
            raise ValueError(f"{name} cannot go beside a Stream. Let read(i) return jaxem.Chunk(data, {name}=...).")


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
