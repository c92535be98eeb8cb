"""The host's side of a stream: one pass to learn its size, and then pieces of any fixed length on demand."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxem import sequences, trees
from jaxem.arrays import arithmetic_dtype, check_narrowing, converted, device_dtype
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.rows import Rows, outcomes, with_outcomes
from jaxem.scale.ahead import Ahead
from jaxem.scale.chunks import Chunks, Table
from jaxem.scale.stream import Stream
from jaxem.sequences import Extent
from jaxem.trees import PyTree

# A piece outweighs the cost of a call to the host, and is small beside the memory.
PIECE_BYTES = 1 << 23
_ROWS_EXAMINED = 1024


class Reader:
    """The rows of a stream, whatever the lengths of its chunks.

    Attributes:
        size: the number of rows, with the padding of lanes.
        example: one row that has weight, in the types of the device. It stands in for every row that has none.
        packing: where sequences go.
        failure: what last went wrong inside a compiled program, which only reports that something did.
    """

    def __init__(self, model: Model, stream: Stream, order: Any = None) -> None:
        self.chunks, self._pieces = Chunks(model, stream, order), Ahead(lambda key: self._cut(*key))
        self._model, self._num_chunks = model, stream.num_chunks
        self.failure: BaseException | None = None
        self.packing: sequences.Packing | None = None

    def measure(self, observe: Callable[[Table], None] = lambda table: None) -> None:
        """Read every chunk once, and show it to `observe`."""
        sizes, samples, lengths = np.zeros(self._num_chunks, np.int64), [], []
        weighted = labelled = False
        for index, table in self.chunks:
            observe(table)
            sizes[index] = table.size
            lengths.append(table.lengths)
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
        self._measured(lengths)

    def piece(self, index: int, size: int) -> PyTree:
        """Return the data, weights and labels of `size` rows. Copies of the example fill the last piece."""
        return self._pieces.get((index, size), ((index + 1) % -(-self.size // size), size))

    def around(self, start: int, size: int) -> PyTree:
        """Like `piece`, from any row on. After the last row comes the first."""
        start %= self.size
        head = min(size, self.size - start)
        parts = self._rows(start, start + head, head), self._rows(0, size - head, size - head)
        return parts[0] if head == size else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def rest(self) -> None:
        """Let go of the chunks and of the thread, until the next piece is wanted."""
        self._pieces.rest()
        self.chunks.rest()

    def on_host(self) -> Iterator[tuple[str, Rows]]:
        """Yield each chunk, after the words that lead a message about it."""
        for index, table in self.chunks:
            with np.errstate(over="ignore"):
                data = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), table.data, self.example[0])
            rows = Rows(data, table.weights, table.labels, dtype=self.dtype)  # type: ignore[arg-type]
            yield f"In {self.chunks.stream.name(index)}: ", rows

    def place(self, row: int) -> str:
        """Name a row by its chunk."""
        turn = self._starts.searchsorted(row, side="right") - 1
        return f"row {row - self._starts[turn]} of {self.chunks.stream.name(self.chunks.order[turn])}"

    def _cut(self, index: int, size: int) -> PyTree:
        return self._rows(index * size, min((index + 1) * size, self.size), size)

    def _measured(self, lengths: list[Any]) -> None:
        """Take note of the lengths of each chunk's sequences."""

    def _rows(self, start: int, stop: int, room: int) -> PyTree:
        columns = jax.tree.map(lambda leaf: np.empty((room, *leaf.shape[1:]), leaf.dtype), self.example)
        at = start
        with np.errstate(over="ignore"):
            while at < stop:
                index = int(self._starts.searchsorted(at, side="right")) - 1
                table, first, end = self.chunks[index], self._starts[index], min(stop, self._starts[index + 1])
                assert table is not None
                data, weights, labels = jax.tree.map(lambda leaf: leaf[at - first : end - first], table[:3])  # noqa: B023
                given = data, 1 if weights is None else weights, -1 if labels is None else labels
                _assign(columns, slice(at - start, end - start), given)
                at = end
        _assign(columns, slice(stop - start, None), self.example)
        data, weights, labels = columns
        if weights is not None:
            _assign((data, None, labels), np.flatnonzero(weights == 0), self.example)
        return columns


class LaneReader(Reader):
    """Pieces of whole sequences, all in lanes of one shape (L, C).

    Attributes:
        cut: whether a sequence may go on from one lane into the next.
    """

    def _cut(self, index: int, size: int) -> PyTree:
        """Also return each row's step in its sequence."""
        first, last = self._begins.searchsorted([index * size, (index + 1) * size])
        start, stop = int(self._ends[first] - self._lengths[first]), int(self._ends[last - 1])
        data, weights, labels = self._rows(start, stop, stop - start)
        extent = Extent(self._lengths[first:last], stop - start, "joined")
        packing = sequences.Packing(extent, self._begins[first:last] - index * size, self.shape, self.cut)
        own = np.ones(last - first, self.dtype) if weights is None else weights[extent.starts]
        sources, weights, lanes, _ = packing.arrange(own)
        data, labels = sequences.pick((self.with_lags(data, extent), labels), sources)
        return data, weights, labels, lanes.steps.ravel().astype(np.int32)

    def with_lags(self, data: PyTree, extent: Extent) -> PyTree:
        """Give each row the outcomes before it, if the model reads them."""
        lags = getattr(self._model.latent, "lags", 0)
        if not lags:
            return data
        windows = extent.windows(outcomes(data), lags)
        return with_outcomes(data, jax.tree.map(lambda leaf: converted(leaf, self.dtype), windows))

    def place(self, row: int) -> str:
        piece, within = divmod(row, self.shape[0] * self.shape[1])
        step, lane = divmod(within, self.shape[1])
        at = (piece * self.shape[1] + lane) * self.shape[0] + step
        sequence = self._begins.searchsorted(at, side="right") - 1
        return super().place(self._ends[sequence] - self._lengths[sequence] + at - self._begins[sequence])

    def _measured(self, lengths: list[Any]) -> None:
        latent = self._model.latent
        assert isinstance(latent, Sequential)
        every = np.concatenate(lengths).astype(np.int64)
        self._lengths = every[every > 0]
        self._ends = self._lengths.cumsum()
        # A step also holds its scores and its messages.
        width = sum(leaf.nbytes for leaf in jax.tree.leaves(self.example)) + self.dtype.itemsize * latent.num_values
        count = max(int(self._ends.searchsorted(PIECE_BYTES // width, side="right")), 1)
        typical = self._lengths[:count]
        if typical.max() < self._lengths.max():
            typical = np.append(typical, self._lengths.max())
        packing = sequences.pack(Extent(typical, int(typical.sum()), "joined"), *latent.lane_costs(self.example[0]))
        self.shape, self.cut, room = packing.shape, packing.cut, packing.shape[0] * packing.shape[1]
        self._begins = sequences.next_fit(self._lengths, room if self.cut else self.shape[0])
        begins = self._begins[np.maximum((every > 0).cumsum() - 1, 0)]
        self.packing = sequences.Packing(Extent(every, self.size, "joined"), begins, self.shape, self.cut)
        self.size = (int(self._begins[-1]) // room + 1) * room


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
