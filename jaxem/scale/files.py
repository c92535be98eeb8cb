"""Large memory-mapped arrays as a stream, cut between their rows, their sequences or their groups."""

from typing import Any

import jax
import numpy as np

from jaxem import trees
from jaxem.arrays import as_array, count_rows, shaped
from jaxem.extents import Extent
from jaxem.groups import runs_of_groups
from jaxem.scale.stream import Chunk, Slices

_CHUNK_BYTES = 1 << 23
# A smaller file is read once and kept.
_LEAST_MAPPED_BYTES = 1 << 26
# A stream holds about this many chunks and pieces at once, so it saves nothing unless there are more.
_LEAST_SLICES = 4


def is_large_file(data: Any) -> bool:
    """Tell whether the data is NumPy arrays, of which many bytes are mapped from files."""
    leaves = jax.tree.leaves(data, is_leaf=trees.is_numbers)
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return False
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.memmap)) >= _LEAST_MAPPED_BYTES


def between_rows(data: Any, weights: Any, labels: Any) -> Slices:
    """Return a stream of independent rows."""
    size = count_rows(data)
    columns = data, _one_each(weights, "weights", size), _one_each(labels, "labels", size)
    firsts = np.append(np.arange(0, size, _step(data, size)), size)

    def read(index: int) -> Chunk:
        data, weights, labels = _between(columns, firsts[index : index + 2])
        return Chunk(data, weights=weights, labels=labels)

    return Slices(read, len(firsts) - 1, firsts)


def between_groups(data: Any, weights: Any, labels: Any, groups: Any) -> Slices | None:
    """Return a stream that is cut only where no group has rows on both sides, if there are enough such places."""
    size = count_rows(data)
    names, starts, numbers = runs_of_groups(groups, size)
    runs, lasts = np.arange(len(numbers)), np.zeros(len(names), int)
    np.maximum.at(lasts, numbers, runs)
    borders = np.append(0, runs[np.maximum.accumulate(lasts[numbers]) == runs] + 1)
    if (cuts := _cuts(data, starts[borders])) is None:
        return None
    cuts, weights = borders[cuts], None if weights is None else as_array(weights, "weights")
    of_groups = np.asarray(weights) if np.shape(weights) == names.shape != (size,) else None
    columns = (
        data,
        _one_each(weights if of_groups is None else None, "weights", size),
        _one_each(labels, "labels", size),
    )

    def read(index: int) -> Chunk:
        first, last = cuts[index : index + 2]
        (data, weights, labels), own = _between(columns, starts[[first, last]]), numbers[first:last]
        weights = weights if of_groups is None else of_groups[np.unique(own)]
        return Chunk(data, weights=weights, labels=labels, groups=own.repeat(np.diff(starts[first : last + 1])))

    return Slices(read, len(cuts) - 1, starts[cuts])


def between_sequences(data: Any, weights: Any, labels: Any, extent: Extent) -> Slices | None:
    """Return a stream of whole sequences, unless one of them is much of the data."""
    count, kind = len(extent.lengths), extent.kind
    starts = np.append(0, extent.lengths.cumsum())
    if (cuts := _cuts(data, extent.width * np.arange(count + 1) if kind == "batch" else starts)) is None:
        return None
    weights = None if weights is None else np.asarray(shaped(weights, "weights", (count,), "the sequences"))
    labels = _one_each(None if labels is None else extent.join(labels, "labels"), "labels", extent.size)

    def read(index: int) -> Chunk:
        own = cuts[index : index + 2]
        arrays = list(data[slice(*own)]) if kind == "list" else _between(data, own if kind == "batch" else starts[own])
        lengths = None if kind == "list" else _between(extent.lengths, own)
        return Chunk(arrays, weights=_between(weights, own), labels=_between(labels, starts[own]), lengths=lengths)

    return Slices(read, len(cuts) - 1, cuts, "sequence", kind)


def _step(data: Any, size: int) -> int:
    """Return how many of `size` rows make a chunk."""
    return max(size * _CHUNK_BYTES // sum(leaf.nbytes for leaf in jax.tree.leaves(data)), 1)


def _cuts(data: Any, borders: np.ndarray) -> np.ndarray | None:
    """Choose among the rows at which the data may be cut. The first and the last of them are its ends."""
    size = int(borders[-1])
    if np.diff(borders).max() > size / _LEAST_SLICES:
        return None
    firsts = np.unique(borders.searchsorted(np.arange(0, size, _step(data, size))))
    return np.append(firsts[borders[firsts] < size], len(borders) - 1)


def _one_each(value: Any, argument: str, size: int) -> Any:
    """Check a value for each row. One that is mapped stays so, in order that its pages are given back."""
    if value is None:
        return None
    array = shaped(value, argument, (size,))
    return value if isinstance(value, np.memmap) else np.asarray(array)


def _between(arrays: Any, ends: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[slice(*ends)], arrays)
