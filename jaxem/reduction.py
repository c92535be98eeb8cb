"""Passes over the data, a block of rows at a time."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxem import trees
from jaxem.parts import collected, compensated, gather, map_parts, sum_over, sum_parts, take
from jaxem.rows import Part, Rows, as_matrix
from jaxem.tracing import differentiated_as, written_out
from jaxem.trees import PyTree

__all__ = ["Block", "block_size", "compensated", "map_blocks", "sum_blocks", "take", "taming", "weighted", "whole"]

T = TypeVar("T")

# Beyond this, the square of an entry overflows float32 once it is scaled.
_LARGEST_TAME_ENTRY = 1e15
# The most rows in a block on a CPU, if it holds a table.
_LONG = 4096


class Block(NamedTuple):
    """Consecutive rows, their positions in the data, and weights that count each row of the data once."""

    rows: Rows
    positions: Array
    weights: Array


def block_size(num_rows: int, width: int, least: int = 0) -> int:
    """Return how many rows to take at once when each needs `width` numbers.

    An accelerator wants few, large operations. A CPU is best off with a block that stays in one core's cache; if
    that leaves too few rows, it takes enough to be worth sharing between cores. A function of many small operations
    needs at `least` so many rows to outweigh their overhead. One of width 0 holds no table, and its loops are
    so short that they are worth sharing only on far more rows.
    """
    if jax.default_backend() != "cpu":
        size = min(1 << 20, max((1 << 26) // max(width, 1), 16))
    elif width == 0:
        size = 16 * _LONG
    elif (1 << 16) // width >= 320:
        size = min(_LONG, max((1 << 16) // width // 64 * 64, least))
    else:
        size = min(_LONG, 1 << max((1 << 21) // width, 16).bit_length() - 1)
    return _even(num_rows, size)


def sum_blocks(function: Callable[[Block], T], rows: Rows, size: int) -> T:
    """Return the sum of `function` over blocks of `size` rows, compensated so that it does not drift."""
    stand_in = _stand_in(rows)

    def of_part(part: Part) -> T:
        if size >= part.rows.size:
            return function(_as_block(part.rows, stand_in, part.positions, 0))
        return sum_over(*_visitor(function, part, _fitted(rows, part, size), stand_in))

    return sum_parts(of_part, rows, size)


def map_blocks(function: Callable[[Block], T], rows: Rows, size: int) -> T:
    """Return the results of `function`, which has rows or tiles on axis 0, for all rows."""
    stand_in = _stand_in(rows)

    def of_part(part: Part) -> T:
        if size >= part.rows.size:
            return function(_as_block(part.rows, stand_in, part.positions, 0))
        fitted = _fitted(rows, part, size)

        def join(stacked: Array) -> Array:
            if part.rows.size % fitted == 0:
                return stacked.reshape(-1, *stacked.shape[2:])
            head = stacked[:-1].reshape(-1, *stacked.shape[2:])
            return jnp.concatenate([head, stacked[-1, len(head) - part.rows.size :]])

        return jax.tree.map(join, lax.map(*_visitor(function, part, fitted, stand_in)))

    return map_parts(of_part, rows, size)


def whole(rows: Rows) -> Block:
    """Return all rows as one block."""
    rows = collected(rows)
    return _as_block(rows, _stand_in(rows), jnp.arange(rows.size), 0)


def taming(rows: Rows) -> Callable[[Rows], Rows]:
    """Return what makes a part safe to treat as all the data, even if none of its own rows has weight."""
    stand_in = _stand_in(rows)
    return lambda part: dataclasses.replace(part, data=_tamed(part, stand_in))


def weighted(values: Array, weights: Array) -> Array:
    """Multiply one value a row by its weight. A row of no weight gives zero whatever it holds."""
    return weights * jnp.where((weights != 0) | jnp.isfinite(values), values, 0)


def _fitted(rows: Rows, part: Part, size: int) -> int:
    """Return a block size near `size` that divides the lanes evenly, or else nearly divides the part."""
    if rows.num_lanes == 1:
        return size if rows.layout is None else min(size, _even(part.rows.size, size))
    length = part.rows.size // rows.num_lanes
    return rows.num_lanes * next(n for n in range(max(size // rows.num_lanes, 1), 0, -1) if length % n == 0)


def _even(num_rows: int, size: int) -> int:
    """Even blocks keep the overlap of the last one small; a multiple of 16 fills the vector lanes."""
    num_blocks = -(-num_rows // size)
    return min(num_rows, -(-num_rows // (16 * num_blocks)) * 16)


def _visitor(
    function: Callable[[Block], T], part: Part, size: int, stand_in: PyTree
) -> tuple[Callable[[PyTree], T], PyTree]:
    """Return a function of one piece, and the pieces to scan it over. The last block overlaps its neighbour."""
    rows, first = part.rows, part.number * part.rows.size
    num_blocks = -(-rows.size // size)

    def stack(leaf: Array) -> Array:
        if rows.size % size:
            leaf = jnp.concatenate([leaf[: (num_blocks - 1) * size], leaf[-size:]])
        return leaf.reshape(num_blocks, -1, *leaf.shape[1:])

    def cut(start: Array, leaf: Array) -> Array:
        tile = rows.size // len(leaf)
        return lax.dynamic_slice_in_dim(leaf, start // tile if tile > 1 else start, size // tile)

    def visit(piece: PyTree) -> T:
        index, stacked = piece
        start = jnp.minimum(index * size, rows.size - size)
        sliced = jax.tree.map(lambda leaf: _as_it_lies(cut(start, leaf)), rows.columns)
        # Slicing in place needs no copy of the data, but its transpose would write all N rows for every block.
        block = rows.with_columns(differentiated_as(sliced, stacked))
        taken = _as_block(block, stand_in, first + start + jnp.arange(size), first + index * size)
        if size > _LONG and jax.default_backend() == "cpu":
            # A loop over rows is not vectorized if the slice is fused into it.
            taken = taken._replace(rows=take(taken.rows, written_out))
        return function(taken)

    pieces = jnp.arange(num_blocks), jax.tree.map(stack, rows.columns)
    return jax.checkpoint(visit, prevent_cse=False), pieces


def _as_it_lies(block: Array) -> Array:
    """On a GPU, XLA would sooner keep a transposed copy of all the data than transpose each block."""
    if jax.default_backend() != "gpu" or block.ndim < 2:
        return block
    return with_layout_constraint(block, Layout(tuple(range(block.ndim))))


def _stand_in(rows: Rows) -> PyTree:
    """Return an observation that has weight, if some may have none."""
    if rows.weights is None or rows.tame:
        return None
    return jax.tree.map(lambda leaf: leaf[0], gather(rows, jnp.argmax(rows.weights)[None]).data)


def _tamed(rows: Rows, stand_in: PyTree) -> PyTree:
    """A weight of zero would not cancel an infinity. Other such rows stay, for derivatives in the weights."""
    if stand_in is None:
        return rows.data
    assert rows.weights is not None
    keep = (rows.weights != 0) | (jnp.abs(as_matrix(rows.data, rows.dtype)) < _LARGEST_TAME_ENTRY).all(1)
    return jax.tree.map(lambda x, other: jnp.where(trees.along_rows(keep, x), x, other[None]), rows.data, stand_in)


def _as_block(rows: Rows, stand_in: PyTree, positions: Array, first_new: Array | int) -> Block:
    data = _tamed(rows, stand_in)
    if rows.origin is not None:
        data = jax.tree.map(lambda x, origin: x - origin[None], data, rows.origin)
    weights = jnp.where(positions >= first_new, rows.row_weights, 0)
    return Block(dataclasses.replace(rows, data=data, origin=None), positions, weights)
