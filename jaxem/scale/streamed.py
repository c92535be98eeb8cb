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

from jaxem import trees
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.parts import map_parts, sum_over
from jaxem.rows import Lanes, Layout, Part, Rows
from jaxem.scale import reader as reading
from jaxem.scale.reader import LaneReader, Reader
from jaxem.scale.stream import Stream
from jaxem.sequences import Extent, Packing
from jaxem.trees import PyTree
from jaxem.units import Units, depth_for

T = TypeVar("T")

_readers: dict[int, Reader] = {}
_lingering: list[Reader] = []
_numbers = itertools.count()
_opened: ContextVar[list[int] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def streams() -> Iterator[Callable[[T], T]]:
    """Allow streams to be opened, raise what went wrong in reading them, and close them.

    The results must pass through the function that this yields.
    """
    numbers: list[int] = []
    token, traced = _opened.set(numbers), False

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


def open_stream(model: Model, stream: Stream) -> tuple[Rows, Packing | None]:
    """Return rows that hold one example, and read the rest in every pass."""
    numbers = _opened.get()
    if numbers is None:
        raise ValueError("data is a Stream, but this function needs its rows in memory. Give it one chunk.")
    for earlier in _lingering:
        earlier.rest()
    numbers.append(number := next(_numbers))
    reader = _readers[number] = (LaneReader if isinstance(model.latent, Sequential) else Reader)(model, stream)
    reader.measure()
    (data, weights, labels), lanes = reader.example, None
    if isinstance(reader, LaneReader):
        data, weights = reader.with_lags(data, Extent(np.ones(1, int), 1, "single")), np.ones(1, reader.dtype)
        lanes = Lanes(jnp.zeros(reader.shape, jnp.int32), reader.cut)
    layout = Streamed(np.int32(number), reader.size)
    data, weights, labels = jax.device_put((data, weights, labels))
    return Rows(data, weights, labels, lanes=lanes, layout=layout, tame=True, dtype=reader.dtype), reader.packing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Streamed(Layout):
    """Rows whose data, weights and labels are on the host. Any other columns are whole arrays on the device.

    In place of a posterior there may be a function, which gets each piece and returns its own.

    Attributes:
        source, view: the example as it is read, and what makes the rows' data of it, if those differ.
    """

    number: Any
    size: int = field(metadata={"static": True})
    source: PyTree = None
    view: Callable[[PyTree], PyTree] | None = field(default=None, metadata={"static": True})
    resident = False

    def sum(self, function: Callable[[Part], T], rows: Rows, block: int) -> T:
        return sum_over(*self._visitor(function, rows, block))

    def stack(self, function: Callable[[Part], T], rows: Rows, block: int) -> T:
        return lax.map(*self._visitor(function, rows, block))

    def collect(self, rows: Rows) -> Rows:
        data, weights, *others = map_parts(lambda part: part.rows.columns, rows)
        return rows.with_columns((data, None if rows.weights is None else weights, *others))

    def transformed(self, rows: Rows, function: Callable[[PyTree], PyTree]) -> Rows:
        assert self.view is None
        layout = dataclasses.replace(self, source=rows.data, view=function)
        return dataclasses.replace(rows, data=function(rows.data), layout=layout)

    def on_host(self, rows: Rows) -> Iterator[tuple[str, Rows]]:
        return _readers[int(self.number)].on_host()

    def place(self, row: int) -> str:
        return _readers[int(self.number)].place(row)

    def _visitor(self, function: Callable[[Part], T], rows: Rows, block: int) -> tuple[Callable[[Array], T], Array]:
        example: PyTree = rows.data if self.view is None else self.source, rows.weights, rows.labels
        if rows.lanes is None:
            size = self._piece_size(example, block)
        else:
            size, example = rows.lanes.steps.size, (*example, rows.lanes.steps[0, :1])
        count = -(-self.size // size)

        def cut(index: Array, leaf: Array) -> Array:
            length = size * len(leaf) // self.size
            return jnp.take(leaf, index * length + jnp.arange(length), axis=0, mode="clip")

        def visit(index: Array) -> T:
            data, weights, labels, *steps = _fetch(self.number, index, size, example)
            if count * size > self.size:
                weights = jnp.where(index * size + jnp.arange(size) < self.size, 1 if weights is None else weights, 0)
                weights = weights.astype(rows.dtype)
            deferred = rows.posterior if callable(rows.posterior) else None
            kept = jax.tree.map(functools.partial(cut, index), (None if deferred else rows.posterior, rows.extras))
            own = rows.with_columns((data if self.view is None else self.view(data), weights, labels, *kept))
            if rows.lanes is not None:
                lanes = Lanes(steps[0].reshape(rows.lanes.steps.shape), rows.lanes.cut)
                own = dataclasses.replace(own, lanes=lanes, units=_units_of(lanes, own.row_weights))
            return function(Part(dataclasses.replace(own, posterior=deferred(own)) if deferred else own, index))

        return jax.checkpoint(visit, prevent_cse=False), jnp.arange(count, dtype=jnp.int32)

    def _piece_size(self, example: PyTree, block: int) -> int:
        """Return a number of rows that makes whole blocks, and leaves little padding."""
        width = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(example))
        block = min(block, self.size)
        num_blocks = -(-self.size // block)
        count = -(-num_blocks // max(reading.PIECE_BYTES // (width * block), 1))
        return block * -(-num_blocks // count)


def _units_of(lanes: Lanes, weights: Array) -> Units:
    """Number a piece's sequences. There is room for one a row."""

    def by_row(by_lane: Array) -> Array:
        return by_lane.reshape(lanes.steps.shape[::-1]).T.ravel()

    size = lanes.steps.size
    owners, ranks = by_row(jnp.cumsum(lanes.steps.T == 0, dtype=jnp.int32) - 1), by_row(jnp.arange(size))
    return Units(owners, ranks, jnp.zeros(size + 1, weights.dtype).at[owners].max(weights), depth_for(size))


def _fetch(number: Array, index: Array, size: int, example: PyTree) -> PyTree:
    """Return a piece. It travels in words of 32 bits: the thread that XLA calls on may not be in 64-bit mode."""

    def in_words(leaf: Array) -> jax.ShapeDtypeStruct:
        if leaf.dtype.itemsize == 8:
            return jax.ShapeDtypeStruct((size, *leaf.shape[1:], 2), jnp.uint32)
        return jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype)

    read = functools.partial(_read_piece, size)
    words = jax.pure_callback(read, jax.tree.map(in_words, example), number, index, vmap_method="sequential")
    return jax.tree.map(
        lambda part, leaf: part if part.dtype == leaf.dtype else lax.bitcast_convert_type(part, leaf.dtype),
        words,
        example,
    )


def _read_piece(size: int, number: Array, index: Array) -> PyTree:
    reader = _readers[int(number)]
    try:
        piece = reader.piece(int(index), size)
    except BaseException as error:
        reader.failure = error
        raise
    return jax.tree.map(lambda leaf: leaf[..., None].view(np.uint32) if leaf.itemsize == 8 else leaf, piece)
