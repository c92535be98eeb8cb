"""The outer level of a pass: over the shards on several devices, or the pieces of a stream."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.rows import Layout, Part, Rows
from jaxem.trees import PyTree

S = TypeVar("S")
T = TypeVar("T")

# How many numbers may be kept for the rows from one pass to the next: 64 MB in float32.
MOST_KEPT = 1 << 24


def fold_parts(
    function: Callable[[Part], tuple[S, T]], rows: Rows, size: int = 1, increment: Callable[[S, S], S] | None = None
) -> tuple[S, T]:
    """Sum the first result of `function` over the shards or the pieces of a stream, and stack the second on axis 0.

    Rows on one device are one part. The same `size`, that of a block, gives the same parts. For results that do not
    simply add up, `increment(total, result)` is what one adds to the total so far, which begins as zeros.
    """
    if rows.layout is not None:
        return rows.layout.fold(function, rows, size, increment)
    total, own = function(Part(rows, 0))
    return total, jax.tree.map(lambda leaf: leaf[None], own)


def sum_parts(function: Callable[[Part], T], rows: Rows, size: int = 1) -> T:
    """Return the sum of `function` over the parts."""
    return fold_parts(lambda part: (function(part), None), rows, size)[0]


def stack_parts(function: Callable[[Part], T], rows: Rows, size: int = 1) -> T:
    """Return `function` of each part, on a new axis 0."""
    return fold_parts(lambda part: (None, function(part)), rows, size)[1]


def map_parts(function: Callable[[Part], T], rows: Rows, size: int = 1) -> T:
    """Return the results of `function`, which has rows or tiles on axis 0, for all rows."""
    if rows.layout is None:
        return function(Part(rows, 0))
    sizes = []

    def noted(part: Part) -> T:
        sizes.append(part.rows.size)
        return function(part)

    stacked = stack_parts(noted, rows, size)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: rows.size * leaf.shape[1] // sizes[0]], stacked)


def sum_over(function: Callable[[PyTree], T], pieces: PyTree) -> T:
    """Return the compensated sum of `function` over axis 0 of `pieces`."""
    return fold_over(lambda piece: (function(piece), None), pieces)[0]


def fold_over(
    function: Callable[[PyTree], tuple[S, T]], pieces: PyTree, increment: Callable[[S, S], S] | None = None
) -> tuple[S, T]:
    """Like `fold_parts`, over axis 0 of `pieces`."""

    def add(carry: tuple[S, S], piece: PyTree) -> tuple[tuple[S, S], T]:
        addend, own = function(piece)
        return compensated(carry, addend if increment is None else increment(carry[0], addend)), own

    zeros = trees.zeros_like(jax.eval_shape(function, jax.tree.map(lambda leaf: leaf[0], pieces))[0])
    (total, _), stacked = lax.scan(add, (zeros, zeros), pieces)
    return total, stacked


def compensated(running: tuple[T, T], addend: T) -> tuple[T, T]:
    """Add to a running total and what rounding has cost it so far (Kahan, 1965)."""
    total, lost = running
    term = jax.tree.map(jnp.add, addend, lost)
    updated = jax.tree.map(jnp.add, total, term)
    return updated, lax.stop_gradient(jax.tree.map(_rounded_off, total, term, updated))


def take(rows: Rows, pick: Callable[[Array], Array]) -> Rows:
    """Apply `pick` to every array that has one entry a row. It sees all rows at once."""
    rows = collected(rows)
    return rows.with_columns(jax.tree.map(pick, rows.columns))


def gather(rows: Rows, positions: Any) -> Rows:
    """Return the data, weights and labels of a few rows. No other row leaves its place."""

    def own_columns(part: Part) -> PyTree:
        return rows_of(part, positions - part.number * part.rows.size)

    rows = dataclasses.replace(rows, posterior=None, extras=None)
    if rows.layout is None:
        return take(rows, lambda leaf: leaf[positions])
    data, weights, labels = sum_parts(own_columns, rows)
    return rows.with_columns((data, None if rows.weights is None else weights, labels, None, None))


def rows_of(part: Part, indices: Array) -> PyTree:
    """Return the data, weights and labels at `indices`, with zeros for those outside the part."""
    picked = jax.tree.map(lambda leaf: jnp.take(leaf, indices, axis=0, mode="clip"), part.rows.columns[:3])
    return zero_unless((indices >= 0) & (indices < part.rows.size), picked)


def zero_unless(keep: Array, values: T) -> T:
    """Blank the rows that another part will supply to a sum."""
    return jax.tree.map(lambda leaf: jnp.where(trees.along_rows(keep, leaf), leaf, jnp.zeros_like(leaf)), values)


def transformed(rows: Rows, function: Callable[[PyTree], PyTree]) -> Rows:
    """Return the rows with `function`, of any number of them, applied to their data."""
    return (rows.layout or Layout()).transformed(rows, function)


def collected(rows: Rows) -> Rows:
    """Return the rows as plain arrays."""
    return rows if rows.layout is None else rows.layout.collect(rows)


def on_host(rows: Rows) -> Iterator[tuple[str, Rows]]:
    """Yield lots of rows that NumPy can read, each after the words that lead a message about it."""
    return iter([("", rows)]) if rows.layout is None else rows.layout.on_host(rows)


@contextlib.contextmanager
def leading(words: str) -> Iterator[None]:
    """Put some words before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        if not words:
            raise
        raise ValueError(f"{words}{error}") from error.__cause__


def _rounded_off(total: Array, term: Array, updated: Array) -> Array:
    if not jnp.issubdtype(updated.dtype, jnp.floating):
        return jnp.zeros_like(updated)
    return jnp.where(jnp.isfinite(updated), term - (updated - total), 0)
