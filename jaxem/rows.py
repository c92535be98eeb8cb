"""Observations on the device, with what the user says about each."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.trees import PyTree
from jaxem.units import Units

S = TypeVar("S")
T = TypeVar("T")

# A start takes so many rows whole, and draws a sample of more.
FEW_ROWS = 4096


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lanes:
    """Sequences packed into C lanes of L steps. Row `t * C + c` is step t of lane c.

    Attributes:
        steps: (L, C) each row's place in its sequence. A row of padding has no weight, and is a sequence by itself.
        cut: whether a sequence may go on from the end of one lane into the next.
        spread: whether these are one shard's lanes, and a sequence may go on into the next shard's. See `relay`.
    """

    steps: Array
    cut: bool = field(metadata={"static": True})
    spread: bool = field(default=False, metadata={"static": True})


class Part(NamedTuple):
    """Consecutive rows that lie together on one device. Padding at the end of the data has no weight.

    Attributes:
        number: how many parts come before it. They all have its size.
    """

    rows: "Rows"
    number: Array | int

    @property
    def positions(self) -> Array:
        """The place of each row among those of all parts."""
        return self.number * self.rows.size + jnp.arange(self.rows.size)

    @property
    def first(self) -> Array | int:
        """How many rows come before it, without the padding between parts."""
        home = self.rows.units and self.rows.units.home
        return home.first[0] if home else self.number * self.rows.size


class Tally(NamedTuple):
    """How many rows and groups the user gave, and whether with weights."""

    rows: int
    groups: int
    weighted: bool


class Layout:
    """Where rows lie that are not all on one device: in shards on several, or in a stream on the host.

    The arrays of such `Rows` may be longer or shorter than the data, so only the reduction can read them all.

    Attributes:
        size: the number of rows, with the padding between parts.
        resident: whether all rows are in the devices' memory.
        intact: whether each part has `lanes` and `units` of its own, and so runs its own E-step.
        tally: set if those are groups.
    """

    size: int
    resident: bool
    intact: bool
    tally: Tally | None

    def fold(self, function: Callable[[Part], tuple[S, T]], rows: "Rows", block: int, increment: Any) -> tuple[S, T]:
        """Sum the first result of `function` over the parts, and stack the second. See `parts.fold_parts`."""
        raise NotImplementedError

    def collect(self, rows: "Rows") -> "Rows":
        """Return the rows as plain arrays."""
        raise NotImplementedError

    def transformed(self, rows: "Rows", function: Callable[[PyTree], PyTree]) -> "Rows":
        """Return the rows with `function`, of any number of them, applied to their data."""
        return replace(rows, data=function(rows.data))

    def on_host(self, rows: "Rows") -> Iterator[tuple[str, "Rows"]]:
        """Yield the rows as the user knows them, each lot after the words that lead a message about it."""
        raise NotImplementedError

    def beside(self, params: PyTree) -> PyTree:
        """Return parameters that can enter a program with these rows."""
        return params

    def place(self, row: int) -> str:
        """Name a row for the user."""
        return f"row {row}"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A data set, or one block of it.

    Tiles are tables (N / C, K, C) with K entries for each row, where C is the number of lanes, or else 1.

    Attributes:
        data: the user's pytree.
        weights: (N,), or None for all ones.
        labels: (N,) known values of z, -1 where unknown.
        posterior: tiles of probabilities that stand in for the E-step's.
        extras: any other arrays, or tiles, to be cut into blocks along with the data.
        lanes, units: how the rows hang together. These are of the whole data, even in a block.
        layout: where the rows lie, if not on one device.
        origin: one observation, subtracted from each as it is read.
        tame: whether the rows of no weight are known to be copies of others, or there are none.
        gaps: a bound on the missing entries of one row; None if only the running program can know.
        dtype: that of the arithmetic.
    """

    data: PyTree
    weights: Array | None = None
    labels: Array | None = None
    posterior: Array | None = None
    extras: PyTree = None
    lanes: Lanes | None = None
    units: Units | None = None
    layout: Layout | None = None
    origin: PyTree = None
    tame: bool = field(default=False, metadata={"static": True})
    gaps: int | None = field(default=None, metadata={"static": True})
    dtype: jnp.dtype = field(default=jnp.dtype("float32"), metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of observations."""
        return jax.tree.leaves(self.data)[0].shape[0] if self.layout is None else self.layout.size

    @property
    def num_columns(self) -> int:
        """The number of entries in one observation."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.data))

    @property
    def num_lanes(self) -> int:
        """The number of rows in a tile."""
        return 1 if self.lanes is None else self.lanes.steps.shape[1]

    @property
    def row_weights(self) -> Array:
        """The weights, (N,), whether or not the user gave any."""
        if self.weights is None:
            return jnp.ones(self.size, self.dtype)
        return self.weights if self.layout is None else self.layout.collect(self).row_weights

    @property
    def is_tied(self) -> bool:
        """Whether the rows are in sequences or groups."""
        return self.lanes is not None or self.units is not None

    @property
    def order(self) -> Array | None:
        """The `Units.order` of groups that are interleaved."""
        return None if self.units is None else self.units.order

    @property
    def is_streamed(self) -> bool:
        """Whether each pass reads the rows anew, so that nothing should be kept for each."""
        return self.layout is not None and not self.layout.resident

    @property
    def columns(self) -> PyTree:
        """Everything that has an entry for each row or tile."""
        return self.data, self.weights, self.labels, self.posterior, self.extras

    def with_columns(self, columns: PyTree) -> "Rows":
        """Return other rows of this kind, which lie on one device."""
        data, weights, labels, posterior, extras = columns
        return replace(self, data=data, weights=weights, labels=labels, posterior=posterior, extras=extras, layout=None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Survey:
    """What one pass tells about the data. Trees have the shape of one observation.

    Attributes:
        total: the sum of the weights; NaN if one is negative.
        means, variances: of the observed entries, weighted.
        incomplete: whether any entry is NaN.
        sample: a few hundred observations drawn in proportion to their weights.
    """

    total: Array
    means: PyTree
    variances: PyTree
    incomplete: Array
    sample: PyTree


def outcomes(data: PyTree) -> PyTree:
    """Return what a sequence model explains: the entry "y" of a dict that has one, and otherwise everything."""
    return data["y"] if isinstance(data, Mapping) and "y" in data else data


def with_outcomes(data: PyTree, values: PyTree) -> PyTree:
    """Replace the `outcomes`."""
    return values if outcomes(data) is data else {**data, "y": values}


def tiled(table: Array, num_lanes: int) -> Array:
    """Cut a table (K, B) into tiles."""
    return table.reshape(len(table), -1, num_lanes).swapaxes(0, 1)


def untiled(tiles: Array) -> Array:
    """Undo `tiled`."""
    return tiles.swapaxes(0, 1).reshape(tiles.shape[1], -1)


def as_matrix(data: PyTree, dtype: jnp.dtype) -> Array:
    """Lay all entries of each observation side by side, (N, C)."""
    leaves = jax.tree.leaves(data)
    return jnp.concatenate([leaf.reshape(leaf.shape[0], -1).astype(dtype) for leaf in leaves], axis=1)
