"""Orthogonalizing the rows of a table, either one (R, W) or one for each lane (R, W, C)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.kalman.algebra import padded, safe_rsqrt, times, transposed
from jaxem.tracing import written_out

# In a table of so many entries, rows are orthogonalized a panel at a time, and matrix products do the rest.
_LEAST_FOR_PANELS, _PANEL = 1 << 15, 8


class Split(NamedTuple):
    """Rows as `coefficients @ vectors`, or as `coefficients @ units + vectors` for the units of other rows."""

    coefficients: Array
    vectors: Array


def orthogonalize(rows: Array, others: Array | None = None) -> tuple[Split, Split]:
    """Make the rows orthonormal, and take them out of the `others`, by modified Gram-Schmidt.

    The coefficients of the rows themselves are lower triangular. The others cost nothing unless they are read.
    """
    others = rows[:0] if others is None else others
    if len(rows) <= 2 * _PANEL or rows.size + others.size < _LEAST_FOR_PANELS:
        return _row_by_row(rows, others)
    return _by_panels(rows, others) if rows.ndim == 2 else jax.vmap(_by_panels, -1, -1)(rows, others)


def _row_by_row(rows: Array, others: Array) -> tuple[Split, Split]:
    places = jnp.expand_dims(jnp.arange(len(rows)), range(1, rows.ndim - 1))

    def measured(row: Array, rows: Array, others: Array) -> tuple[Array, ...]:
        return row, times(rows, row), times(others, row), rows, others

    # The row is written out and its products are carried, or XLA would find them anew for each entry: 30 times slower.
    def clear(carry: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], Any]:
        row, own, theirs, rows, others = carry
        scale = safe_rsqrt(lax.dynamic_index_in_dim(own, j, allow_negative_indices=False))
        own, unit, theirs = jnp.where(places >= j, own * scale, 0), row * scale, theirs * scale
        rows, others = rows - own[:, None] * unit[None], others - theirs[:, None] * unit[None]
        row = lax.dynamic_index_in_dim(rows, j + 1, keepdims=False, allow_negative_indices=False)
        return measured(written_out(row) if row.ndim > 1 else row, rows, others), (own, unit, theirs)

    last, (own, units, theirs) = lax.scan(clear, measured(rows[0], rows, others), jnp.arange(len(rows)))
    return Split(transposed(own), units), Split(transposed(theirs), last[-1])


def _by_panels(rows: Array, others: Array) -> tuple[Split, Split]:
    count, tops = len(rows), jnp.arange(0, len(rows), _PANEL)
    places = jnp.arange(len(tops) * _PANEL)[:, None]

    def clear(carry: tuple[Array, Array], top: Array) -> tuple[tuple[Array, Array], Any]:
        rows, others = carry
        inside, units = _row_by_row(lax.dynamic_slice_in_dim(rows, top, _PANEL), rows[:0])[0]
        # Rounding leaves the units overlapping. To take them out in turn is to solve with those overlaps.
        overlaps = -jnp.tril(units @ units.T, -1)
        duals = units + overlaps @ units
        for _ in range(_PANEL.bit_length() - 2):
            overlaps @= overlaps
            duals += overlaps @ duals
        own, theirs = jnp.where(places >= top, rows @ duals.T, 0), others @ duals.T
        own = lax.dynamic_update_slice_in_dim(own, inside, top, 0)
        return (rows - own @ units, others - theirs @ units), (own.T, units, theirs.T)

    (_, others), found = lax.scan(clear, (padded(rows, len(places), rows.shape[1]), others), tops)
    own, units, theirs = (each.reshape(len(places), each.shape[2])[:count] for each in found)
    return Split(own.T[:count], units), Split(theirs.T, others)


def log_pivots(coefficients: Array) -> Array:
    """Return the sum of the logarithms of the diagonal entries that are not zero."""
    pivots = jnp.diagonal(coefficients)
    return jnp.log(jnp.where(pivots == 0, 1, pivots)).sum(-1)
