"""The chunks of a stream: read ahead on a thread, checked, and laid out alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem import extents, trees
from jaxem.annotations import checked_labels, refuse_meaningless
from jaxem.arrays import as_array, as_arrays, count_rows, shaped
from jaxem.groups import end_to_end, gathering, name_groups
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.parts import leading
from jaxem.scale.ahead import Ahead
from jaxem.scale.stream import Chunk, Slices, Stream, unmapped
from jaxem.trees import PyTree


class Groups(NamedTuple):
    """A chunk's groups, in the order of their first rows.

    Attributes:
        order: as in `Units`.
        weights: those of the chunk, if it has one for each group.
    """

    names: np.ndarray
    order: np.ndarray | None
    weights: np.ndarray | None


class Table(NamedTuple):
    """Rows in NumPy arrays, with a weight and a label for each row if there are any. Sequences lie end to end.

    Attributes:
        lengths: those of the sequences or the groups.
        flat: as in `Placement`.
    """

    data: PyTree
    weights: np.ndarray | None
    labels: np.ndarray | None
    lengths: np.ndarray | None
    groups: Groups | None
    flat: bool = False

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(jax.tree.leaves(self.data)[0])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of one row's arrays, by name."""
        return {trees.name("data", path): leaf.shape[1:] for path, leaf in trees.by_path(self.data).items()}


def read_chunk(stream: Stream, index: int) -> Chunk:
    """Return a chunk as the user gave it."""
    try:
        chunk = stream.read(index)
    except Exception as error:
        kind = ValueError if isinstance(error, ValueError) else OSError
        raise kind(f"Could not read {stream.name(index)}: {type(error).__name__}: {error}") from error
    chunk = chunk if isinstance(chunk, Chunk) else Chunk(chunk)
    if chunk.data is None:
        raise ValueError(f"In {stream.name(index)}: read returned None, and not data.")
    if trees.is_traced(vars(chunk)):
        raise ValueError(f"{stream.name(index)} is traced, but a stream has no derivative in its data.")
    return Chunk(**jax.tree.map(unmapped, vars(chunk), is_leaf=trees.is_numbers))


def as_table(model: Model, chunk: Chunk, kind: str | None) -> Table | None:
    """Check a chunk, and give it the shape that the model takes. Return None if it has no rows and no sequences."""
    data, weights, labels, lengths = chunk.data, chunk.weights, chunk.labels, None
    refuse_meaningless(model, labels=labels, lengths=chunk.lengths, groups=chunk.groups)
    if _has_no_rows(chunk):
        # Sequences of no steps still have their places among the results.
        count = np.size(chunk.lengths) if chunk.lengths is not None else len(data) if isinstance(data, list) else 0
        has_sequences = count and isinstance(model.latent, Sequential)
        return Table(np.empty(0), None, None, np.zeros(count, int), None) if has_sequences else None
    model = model if chunk.groups is None else model.by_group or model
    if isinstance(model.latent, Sequential):
        data, extent = extents.joined(data, chunk.lengths, any_tree=model.form is None, kind=kind)
        lengths = extent.lengths
        if weights is not None:
            weights = np.repeat(shaped(weights, "weights", extent.lengths.shape, "the sequences"), extent.lengths)
        labels = None if labels is None else extent.join(labels, "labels")
    data = jax.tree.map(np.asarray, as_arrays(data))
    flat = getattr(data, "ndim", None) == 1
    data = data if model.prepare is None else jax.tree.map(np.asarray, model.prepare(data))
    size, groups = count_rows(data), None
    if chunk.groups is not None:
        names, owners = name_groups(chunk.groups, size)
        members, lengths = end_to_end(owners)
        own = np.asarray(as_array(weights, "weights")) if np.shape(weights) == names.shape else None
        groups = Groups(names[members], gathering(owners), None if own is None else own[members])
        weights = weights if own is None or len(own) == size else own[owners]
    weights = None if weights is None else np.asarray(shaped(weights, "weights", (size,)))
    labels = jax.tree.map(np.asarray, checked_labels(model, labels, size))
    return Table(data, weights, labels, lengths, groups, flat)


def _has_no_rows(chunk: Chunk) -> bool:
    leaves = jax.tree.leaves(chunk.data, is_leaf=trees.is_numbers)
    sizes = {(len(leaf),) if isinstance(leaf, list) else getattr(leaf, "shape", ())[:1] for leaf in leaves}
    if chunk.lengths is None:
        return sizes <= {(0,)}
    # A batch may be all padding.
    return sizes <= {(0,), np.shape(chunk.lengths)} and not np.any(chunk.lengths)


class Chunks:
    """Reads the next chunk while the caller works on this one, and holds no others."""

    def __init__(self, model: Model, stream: Stream, order: Any = None) -> None:
        self._model, self.stream = model, stream
        self.order = range(stream.num_chunks) if order is None else order
        self._ahead = Ahead(self._load)
        self._first: tuple[int, Any, list[list[Any]]] | None = None
        self._marks: dict[int, tuple[int, int]] = {}

    def __getitem__(self, turn: int) -> Table | None:
        """Return the chunk that has this turn in the order, or None if it is empty."""
        return self._ahead.get(int(self.order[turn]), int(self.order[(turn + 1) % len(self.order)]))

    def __iter__(self) -> Iterator[tuple[int, Table]]:
        """Yield the chunks that are not empty, with their numbers."""
        for turn, index in enumerate(self.order):
            if (table := self[turn]) is not None:
                yield int(index), table

    def rest(self) -> None:
        """Wait for the read in progress, and let the chunks and the thread go."""
        self._ahead.rest()

    def _load(self, index: int) -> Table | None:
        chunk = read_chunk(self.stream, index)
        with leading(f"In {self.stream.name(index)}: "):
            table = as_table(self._model, chunk, self.stream.kind if isinstance(self.stream, Slices) else None)
            self._compare(index, table, extents.headers(chunk.data))
        return table

    def _compare(self, index: int, table: Table | None, headers: list[list[Any]]) -> None:
        """Refuse a chunk that is unlike the others, or unlike what it was."""
        mark = 0, 0
        if table is not None and table.size:
            other, shapes, its_headers = self._first = self._first or (index, table.shapes, headers)
            extents.refuse_reordered("data", headers, f"chunk {other}", its_headers)
            if table.shapes != shapes:
                raise ValueError(f"a row has the shapes {table.shapes}, but in chunk {other} it has {shapes}.")
            ends = [leaf[[0, -1]] for leaf in jax.tree.leaves(table[:3])] + jax.tree.leaves(table.lengths)
            mark = table.size, hash(tuple(leaf.tobytes() for leaf in ends))
        before = self._marks.setdefault(index, mark)
        if mark != before:
            change = "other values" if mark[0] == before[0] else f"{mark[0]} rows in place of {before[0]}"
            raise ValueError(f"reading it again gave {change}. read(i) must return the same every time.")
