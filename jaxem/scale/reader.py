"""The host's side of a stream: one pass to learn its size, and then any run of its rows on demand."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxem import trees
from jaxem.arrays import arithmetic_dtype, check_narrowing, device_dtype
from jaxem.model import Model
from jaxem.rows import Rows
from jaxem.scale.chunks import Chunks, Table
from jaxem.scale.stream import Stream
from jaxem.trees import PyTree

# A piece outweighs the cost of a call to the host, and is small beside the memory.
PIECE_BYTES = 1 << 23
_ROWS_EXAMINED = 1024


class Reader:
    """The rows of a stream, whatever the lengths of its chunks.

    Attributes:
        size: the number of rows.
        example: one row that has weight, in the types of the device. It stands in for every row that has none.
        flat: whether every chunk is, as in `Placement`.
        weighs_groups: whether the weights are those of whole groups or sequences, and not of rows within a group.
    """

    def __init__(self, model: Model, stream: Stream, order: Any = None) -> None:
        self.chunks, self._model, self._num_chunks = Chunks(model, stream, order), model, stream.num_chunks
        self.flat, self.weighs_groups, self._drops = True, False, True

    def measure(self, observe: Callable[[Table], None]) -> None:
        """Read every chunk once, and show it to `observe`."""
        sizes, samples = np.zeros(self._num_chunks, np.int64), []
        weighted = labelled = False
        for index, table in self.chunks:
            observe(table)
            if not table.size:
                continue
            sizes[index], self.flat = table.size, self.flat and table.flat
            weighted, labelled = weighted or table.weights is not None, labelled or table.labels is not None
            samples.append(_telling_rows(table, -(-_ROWS_EXAMINED // self._num_chunks)))
        self._starts, self.size = np.append(0, sizes[self.chunks.order].cumsum()), int(sizes.sum())
        if not self.size:
            raise ValueError("data has no rows: every chunk of the stream is empty.")
        if self.size > 2e9:
            raise ValueError(f"data has {self.size:,} rows, but a stream can have at most two billion.")
        if not any(len(jax.tree.leaves(sample)[0]) for sample, _ in samples):
            raise ValueError("weights are all zero, which leaves no rows to fit.")
        data, labels = jax.tree.map(lambda *leaves: np.concatenate(leaves), *samples)
        self.dtype = arithmetic_dtype(jax.tree.leaves(data))
        for path, leaf in trees.by_path(data).items():
            if self.dtype == np.float32:
                check_narrowing(leaf, trees.name("data", path), None, None)
        keep_integers = self._model.prepare is None
        with np.errstate(over="ignore"):
            data = jax.tree.map(lambda leaf: leaf[:1].astype(device_dtype(leaf, self.dtype, keep_integers)), data)
        self.example = data, np.ones(1, self.dtype) if weighted else None, labels[:1] if labelled else None

    def keep_every_row(self) -> None:
        """Let the example stand in for no row, and heed only the weights that bear on a group's posterior."""
        data, weights, labels = self.example
        self.example, self._drops = (data, None if self.weighs_groups else weights, labels), False

    def around(self, start: int, size: int) -> PyTree:
        """Return the data, weights and labels of `size` rows. After the last row comes the first."""
        start %= self.size
        head = min(size, self.size - start)
        parts = self.rows(start, start + head, head), self.rows(0, size - head, size - head)
        return parts[0] if head == size else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def rest(self) -> None:
        """Let go of the chunks and of the thread, until more rows are wanted."""
        self.chunks.rest()

    def on_host(self) -> Iterator[tuple[str, Rows]]:
        """Yield each chunk, after the words that lead a message about it."""
        for index, table in self.chunks:
            if not table.size:
                continue
            with np.errstate(over="ignore"):
                data = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), table.data, self.example[0])
            weights = table.weights if self._drops or table.weights is None else table.weights + (table.weights == 0)
            rows = Rows(data, weights, table.labels, dtype=self.dtype)  # type: ignore[arg-type]
            yield f"In {self.chunks.stream.name(index)}: ", rows

    def place(self, row: int) -> str:
        """Name a row by its chunk."""
        turn = self._starts.searchsorted(row, side="right") - 1
        return f"row {row - self._starts[turn]} of {self.chunks.stream.name(self.chunks.order[turn])}"

    def rows(self, start: int, stop: int, room: int, sources: np.ndarray | None = None) -> PyTree:
        """Return the data, weights and labels of some rows, group by group. Copies of the example fill the `room`.

        `sources` receives the user's numbers for them, which differ where a chunk's groups are interleaved.
        """
        columns = jax.tree.map(lambda leaf: np.empty((room, *leaf.shape[1:]), leaf.dtype), self.example)
        at = 0
        with np.errstate(over="ignore"):
            for table, first, own in self._runs(start, stop):
                data, weights, labels = jax.tree.map(lambda leaf: leaf[own], table[:3])  # noqa: B023
                end = at + len(jax.tree.leaves(data)[0])
                given = data, 1 if weights is None else weights, -1 if labels is None else labels
                _assign(columns, slice(at, end), given)
                if sources is not None:
                    sources[at:end] = first + np.r_[own]
                at = end
        _assign(columns, slice(at, None), self.example)
        data, weights, labels = columns
        if weights is not None and self._drops:
            _assign((data, None, labels), np.flatnonzero(weights == 0), self.example)
        return columns

    def _runs(self, start: int, stop: int) -> Iterator[tuple[Table, int, Any]]:
        """Yield each chunk that has some of these rows, with the number of its first and an index of those."""
        while start < stop:
            index = int(self._starts.searchsorted(start, side="right")) - 1
            table, first, end = self.chunks[index], self._starts[index], min(stop, self._starts[index + 1])
            assert table is not None
            own, groups = slice(start - first, end - first), table.groups
            if self.weighs_groups and groups is not None and len(groups.names) == table.size:
                # By itself, such a chunk seems to have a weight for each row.
                table = table._replace(weights=groups.weights)
            yield table, first, own if groups is None or groups.order is None else groups.order[own]
            start = end


def _telling_rows(table: Table, count: int) -> tuple[PyTree, np.ndarray]:
    """Return a few of the rows that have weight, with their labels. Some hold the extremes of wide integers."""
    kept = np.arange(table.size) if table.weights is None else np.flatnonzero(table.weights != 0)
    chosen = [kept[:: max(len(kept) // count, 1)][:count]]
    for leaf in jax.tree.leaves(table.data):
        if len(kept) and leaf.dtype.kind in "iu" and not np.can_cast(leaf.dtype, np.int32):
            chosen.append(kept[np.array([leaf[kept].argmin(), leaf[kept].argmax()]) // leaf[0].size])
    rows = np.concatenate(chosen)
    labels = np.full(len(rows), -1, np.int32) if table.labels is None else table.labels[rows]
    return jax.tree.map(lambda leaf: leaf[rows], table.data), labels


def _assign(columns: PyTree, where: Any, values: PyTree) -> None:
    for column, value in zip(columns, values, strict=True):
        if column is not None:
            jax.tree.map(lambda target, source: target.__setitem__(where, source), column, value)
