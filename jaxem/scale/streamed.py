"""The device's side of a stream: a scan over pieces of one shape, each fetched from the host.

A compiled program knows its reader only by a number, so that another stream of that size compiles nothing.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxem import trees
from jaxem.extents import Extent
from jaxem.model import Model
from jaxem.parts import fold_over, map_parts
from jaxem.placement import Placement
from jaxem.rows import Lanes, Layout, Part, Rows, Tally
from jaxem.scale import reader as reading
from jaxem.scale.pieces import Pieces
from jaxem.scale.sharded import Sharded
from jaxem.scale.stream import Stream
from jaxem.trees import PyTree
from jaxem.units import Units

S = TypeVar("S")
T = TypeVar("T")

_readers: dict[int, Pieces] = {}
_lingering: list[Pieces] = []
_numbers = itertools.count()
_opened: ContextVar[tuple[list[int], bool] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def streams(every_row: bool) -> Iterator[Callable[[T], T]]:
    """Allow streams to be opened, raise what went wrong in reading them, and close them.

    The results must pass through the function that this yields. `every_row` is that of `Pieces.measure`.
    """
    numbers: list[int] = []
    token, traced = _opened.set((numbers, every_row)), False

    def finish(result: T) -> T:
        nonlocal traced
        traced = trees.is_traced(result)
        return jax.block_until_ready(result) if numbers and not traced else result

    try:
        yield finish
    except Exception:
        if failure := next(filter(None, (_readers[number].failure for number in numbers)), None):
            raise failure from failure.__cause__
        raise
    finally:
        _opened.reset(token)
        for number in numbers:
            # A traced program has yet to run, and may do so at any time. Nothing says when it has.
            _readers[number].rest()
            if traced:
                _lingering.append(_readers[number])
            else:
                del _readers[number]


def can_open() -> bool:
    """Tell whether the function that the user called can read a stream."""
    return _opened.get() is not None


def open_stream(model: Model, stream: Stream, shards: Sharded | None = None) -> Placement:
    """Return rows that hold one example, and read the rest in every pass."""
    opened = _opened.get()
    if opened is None:
        raise ValueError("data is a Stream, but this function needs its rows in memory. Give it one chunk.")
    numbers, every_row = opened
    for earlier in _lingering:
        earlier.rest()
    numbers.append(number := next(_numbers))
    pieces = _readers[number] = Pieces(model, stream)
    pieces.measure(1 if shards is None else shards.count, every_row)
    shards = shards if pieces.together > 1 else None
    columns: Any = pieces.reader.example
    (data, weights, labels), dtype, division = columns, pieces.reader.dtype, pieces.division
    lanes = units = ties = packing = None
    if division is not None:
        data, weights = Extent(np.ones(1, int), 1, "single").with_lags(data, pieces.lags, dtype), np.ones(1, dtype)
        lanes, own = ties = division.arrange(0, np.zeros(0, dtype), np.zeros(division.room, int))[2:]
        # Of all the groups, only their number is of use.
        units = (
            None if lanes else dataclasses.replace(own, weights=jnp.zeros(division.count * division.capacity, dtype))
        )
        packing = division.packing
    layout = Streamed(np.int32(number), pieces.size, pieces.width, shards, pieces.tally, ties)
    rows = Rows(data, weights, labels, lanes=lanes, units=units, layout=layout, tame=True, dtype=dtype)
    return Placement(jax.device_put(rows), packing, flat=pieces.reader.flat)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Streamed(Layout):
    """Rows whose data, weights and labels are on the host. Any other columns are whole arrays on the device.

    In place of a posterior there may be a function, which gets each piece and returns its own.

    Attributes:
        width: the bytes that a row takes up in a piece.
        shards: the devices, if each is to take a piece at once.
        ties: lanes and units with the shapes of a piece's, unless the rows are independent.
        source, view: the example as it is read, and what makes the rows' data of it, if those differ.
    """

    number: Any
    size: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    shards: Sharded | None
    tally: Tally | None = field(metadata={"static": True})
    ties: tuple[Lanes | None, Units] | None
    source: PyTree = None
    view: Callable[[PyTree], PyTree] | None = field(default=None, metadata={"static": True})
    resident, intact = False, True

    def fold(self, function: Callable[[Part], tuple[S, T]], rows: Rows, block: int, increment: Any) -> tuple[S, T]:
        together = 1 if self.shards is None else self.shards.count
        size = self._piece_size(block, together) if self.ties is None else len(self.ties[1].owners)
        count = -(-self.size // (size * together)) * together
        example = rows.data if self.view is None else self.source, rows.weights, rows.labels
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), example)

        def cut(index: Array, leaf: Array) -> Array:
            length = 1 if len(leaf) == count else size * len(leaf) // self.size
            return jnp.take(leaf, index * length + jnp.arange(length), axis=0, mode="clip")

        def visit(piece: PyTree) -> tuple[S, T]:
            index, (data, weights, labels, lanes, units) = piece
            if count * size > self.size:
                weights = jnp.where(index * size + jnp.arange(size) < self.size, 1 if weights is None else weights, 0)
                weights = weights.astype(rows.dtype)
            deferred = rows.posterior if callable(rows.posterior) else None
            kept = jax.tree.map(functools.partial(cut, index), (None if deferred else rows.posterior, rows.extras))
            own = rows.with_columns((data if self.view is None else self.view(data), weights, labels, *kept))
            own = dataclasses.replace(own, lanes=lanes, units=units)
            return function(Part(dataclasses.replace(own, posterior=deferred(own)) if deferred else own, index))

        def fetch(number: Array, indices: Array) -> PyTree:
            return _fetch(number, indices[0], size, (*shapes, *(self.ties or (None, None))))

        def advance(step: Array) -> tuple[S, T]:
            indices = step * together + jnp.arange(together, dtype=jnp.int32)
            if self.shards is None:
                return visit(jax.tree.map(lambda leaf: leaf[0], (indices, fetch(self.number, indices))))
            return self.shards.across(visit, (indices, _on_each(self.shards, fetch, self.number, step)), increment)

        steps = jnp.arange(count // together, dtype=jnp.int32)
        total, stacked = fold_over(jax.checkpoint(advance, prevent_cse=False), steps, increment)
        return total, stacked if self.shards is None else jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), stacked)

    def collect(self, rows: Rows) -> Rows:
        data, weights, *others = map_parts(lambda part: part.rows.columns, rows)
        return rows.with_columns((data, None if rows.weights is None else weights, *others))

    def transformed(self, rows: Rows, function: Callable[[PyTree], PyTree]) -> Rows:
        assert self.view is None
        layout = dataclasses.replace(self, source=rows.data, view=function)
        return dataclasses.replace(rows, data=function(rows.data), layout=layout)

    def on_host(self, rows: Rows) -> Iterator[tuple[str, Rows]]:
        return _readers[int(self.number)].reader.on_host()

    def beside(self, params: PyTree) -> PyTree:
        return params if self.shards is None else self.shards.beside(params)

    def place(self, row: int) -> str:
        return _readers[int(self.number)].place(row)

    def _piece_size(self, block: int, together: int) -> int:
        """Return a number of rows that makes whole blocks, and leaves little padding."""
        block = min(block, -(-self.size // together))
        num_blocks = -(-self.size // block)
        count = -(-num_blocks // (together * max(reading.PIECE_BYTES // (self.width * block), 1))) * together
        return block * -(-num_blocks // count)


def _on_each(shards: Sharded, fetch: Callable[[Array, Array], T], number: Array, step: Array) -> T:
    """Let each device fetch its own piece."""

    def own(number: Array, steps: Array) -> T:
        # Agreeing on the step makes the devices wait for each other. The host holds the pieces of only two.
        return fetch(number, lax.pmin(steps, shards.axes) * shards.count + lax.axis_index(shards.axes))

    spec = PartitionSpec(shards.axes)
    mapped = jax.shard_map(own, mesh=shards.mesh, in_specs=(PartitionSpec(), spec), out_specs=spec, check_vma=False)
    return mapped(number, jnp.full(shards.count, step))


def _fetch(number: Array, index: Array, size: int, shapes: PyTree) -> PyTree:
    """Return a piece, on a new axis. It travels in words of 32 bits: XLA's thread may not be in 64-bit mode."""

    def in_words(leaf: Array) -> jax.ShapeDtypeStruct:
        if leaf.dtype.itemsize == 8:
            return jax.ShapeDtypeStruct((1, *leaf.shape, 2), jnp.uint32)
        return jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype)

    read = functools.partial(_read_piece, size)
    words = jax.pure_callback(read, jax.tree.map(in_words, shapes), number, index, vmap_method="sequential")
    return jax.tree.map(
        lambda part, leaf: part if part.dtype == leaf.dtype else lax.bitcast_convert_type(part, leaf.dtype),
        words,
        shapes,
    )


def _read_piece(size: int, number: Array, index: Array) -> PyTree:
    pieces = _readers[int(number)]
    try:
        found = jax.tree.map(lambda leaf: leaf[None], pieces.get(int(index), size))
    except BaseException as error:
        pieces.failure = error
        raise
    return jax.tree.map(lambda leaf: leaf[..., None].view(np.uint32) if leaf.itemsize == 8 else leaf, found)
