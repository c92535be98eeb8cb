"""Mini-batches that each resemble the whole data, and a test of whether they do."""

from typing import Any

import jax
import numpy as np

from jaxem.arrays import as_arrays, count_rows, shaped
from jaxem.scale.chunks import Table
from jaxem.scale.stream import Chunk, Slices, Stream, unmapped
from jaxem.trees import PyTree

_PILOT_ROWS, _PILOT_NUMBERS = 1 << 16, 1 << 24
_CHUNK_ROWS, _RUN_ROWS = 1 << 14, 32
_ROWS_COMPARED, _COLUMNS_COMPARED = 1 << 13, 16


def interleaved(data: Any, weights: Any, labels: Any) -> Stream:
    """Return a stream of arrays in which every chunk has short runs of rows from all over them."""
    arrays = as_arrays(data)
    size = count_rows(arrays)
    given = {"weights": weights, "labels": labels}
    given = {name: shaped(value, name, (size,)) for name, value in given.items() if value is not None}
    columns = jax.tree.map(np.asarray, (arrays, given))
    # Runs let a file be read in whole pages. Little data is cut finer, for its smaller batches.
    count, run = min(max(size // _CHUNK_ROWS, 256), size), _RUN_ROWS if size >= 256 * _CHUNK_ROWS else 1
    # An odd stride keeps clear of most periods.
    count -= 1 - count % 2

    def read(index: int) -> Chunk:
        rows = (np.arange(index * run, size, count * run)[:, None] + np.arange(run)).ravel()
        own, beside = jax.tree.map(lambda leaf: leaf.take(rows[rows < size], axis=0), columns)
        for leaf in jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list)):
            if isinstance(leaf, np.memmap):
                unmapped(leaf[:0])
        return Chunk(own, **beside)

    return Slices(read, count)


class Pilot:
    """A random sample of the rows that have weight, taken as the chunks go by.

    Attributes:
        total: the weight of all rows.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._threshold, self.total = rng, 1.0, 0.0
        self._kept: list[PyTree] = []
        self._quartiles: tuple[np.ndarray, np.ndarray, int] | None = None

    def observe(self, table: Table) -> None:
        """Take a chunk into account."""
        if table.groups is not None:
            raise ValueError("The stream has groups, but online_em needs independent rows. Use fit.")
        weights = np.ones(table.size) if table.weights is None else table.weights
        labels = np.full(table.size, -1, np.int32) if table.labels is None else table.labels
        self.total += weights.sum(dtype=np.float64)
        lots = self._rng.random(table.size)
        chosen = np.flatnonzero((lots < self._threshold) & (weights != 0))
        self._kept.append(jax.tree.map(lambda leaf: leaf[chosen], (lots, table.data, weights, labels)))
        self._size = min(_PILOT_ROWS, max(_PILOT_NUMBERS // _as_matrix(table.data, 1).size, 4096))
        if sum(len(kept[0]) for kept in self._kept) > 2 * self._size:
            self.rows()

    def rows(self) -> PyTree:
        """Return the data, the weights and the labels of the sample."""
        lots, *columns = jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._kept)
        if len(lots) > self._size:
            self._threshold = np.partition(lots, self._size)[self._size]
        self._kept = [jax.tree.map(lambda leaf: leaf[lots < self._threshold], (lots, *columns))]
        return self._kept[0][1:]

    def resembles(self, data: PyTree, weights: np.ndarray) -> bool:
        """Tell whether some columns of a batch have about the sample's share of rows above each quartile."""
        if self._quartiles is None:
            sample = np.nan_to_num(_as_matrix(self.rows()[0], _PILOT_ROWS, _COLUMNS_COMPARED))
            quartiles = np.quantile(sample, [0.25, 0.5, 0.75], axis=0)[:, None]
            self._quartiles = quartiles, (sample > quartiles).mean(1), len(sample)
        quartiles, shares, size = self._quartiles
        table = np.nan_to_num(_as_matrix(data, _ROWS_COMPARED, _COLUMNS_COMPARED))
        table = table[_as_matrix(weights, _ROWS_COMPARED)[:, 0] != 0]
        if not len(table):
            return True
        # Six standard errors of the difference.
        return bool((np.abs((table > quartiles).mean(1) - shares) < 3 * np.sqrt(1 / len(table) + 1 / size)).all())


def _as_matrix(data: PyTree, most_rows: int, most_columns: int | None = None) -> np.ndarray:
    leaves = jax.tree.leaves(data)
    size = len(leaves[0])
    # Uneven steps, so that periodic rows do not alias.
    rows = np.arange(size) if size <= most_rows else (np.arange(most_rows) * 0.6180339887498949 % 1 * size).astype(int)
    table = np.concatenate([leaf[rows].reshape(len(rows), -1) for leaf in leaves], axis=1, dtype=np.float64)
    return table if most_columns is None else table[:, :: -(-table.shape[1] // most_columns)]
