"""Orthogonalizing the rows of a table, either one (R, W) or one for each lane (R, W, C)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.kalman.algebra import padded, safe_rsqrt, times, transposed

# So many rows are orthogonalized one by one. A matrix product then takes them out of all others.
_PANEL = 8


def orthogonalize(table: Array, count: int) -> tuple[Array, Array]:
    """Make the first `count` rows orthonormal, and take them out of all later rows, by modified Gram-Schmidt.

    Returns each row's coefficients on them, (R, count), which are lower triangular, and the new table.
    """
    if count <= 2 * _PANEL:
        return _row_by_row(table, count)
    by_panels = functools.partial(_by_panels, count=count)
    return by_panels(table) if table.ndim == 2 else jax.vmap(by_panels, -1, -1)(table)


def _row_by_row(table: Array, count: int) -> tuple[Array, Array]:
    rows = jnp.expand_dims(jnp.arange(len(table)), range(1, table.ndim - 1))

    # The row is carried, since slicing it inside the loops that use it makes them 30 times slower.
    def clear(carry: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], Any]:
        table, row = carry
        products = times(table, row)
        scale = safe_rsqrt(lax.dynamic_index_in_dim(products, j))
        coefficients, unit = jnp.where(rows >= j, products * scale, 0), row * scale
        table -= coefficients[:, None] * unit[None]
        return (table, lax.dynamic_index_in_dim(table, j + 1, keepdims=False)), (coefficients, unit)

    (table, _), (coefficients, units) = lax.scan(clear, (table, table[0]), jnp.arange(count))
    return transposed(coefficients), jnp.concatenate([units, table[count:]])


def _by_panels(table: Array, count: int) -> tuple[Array, Array]:
    size, tops = len(table), jnp.arange(0, count, _PANEL)
    table = padded(table, max(size, len(tops) * _PANEL), table.shape[1])
    rows, identity = jnp.arange(len(table))[:, None], jnp.eye(_PANEL, dtype=table.dtype)

    def clear(table: Array, top: Array) -> tuple[Array, tuple[Array, Array]]:
        panel = jnp.where(top + rows[:_PANEL] < count, lax.dynamic_slice_in_dim(table, top, _PANEL), 0)
        own, units = _row_by_row(panel, _PANEL)
        # Taking the units out in turn, which bears their rounding, solves with the lower half of their products.
        overlaps = -jnp.tril(units @ units.T, -1)
        solver = identity + overlaps
        for _ in range(_PANEL.bit_length() - 2):
            overlaps @= overlaps
            solver += solver @ overlaps
        coefficients = jnp.where(rows >= top, table @ (solver @ units).T, 0)
        inside = (rows >= top) & (rows < jnp.minimum(top + _PANEL, count))
        found = jnp.where(inside, lax.dynamic_update_slice_in_dim(coefficients, own, top, 0), coefficients)
        return table - coefficients @ units, (found.T, units)

    table, found = lax.scan(clear, table, tops)
    coefficients, units = (each.reshape(-1, each.shape[-1])[:count] for each in found)
    return coefficients.T[:size], jnp.concatenate([units, table[count:size]])


def log_pivots(coefficients: Array) -> Array:
    """Return the sum of the logarithms of the diagonal entries that are not zero."""
    size = coefficients.shape[1]
    pivots = coefficients[jnp.arange(size), jnp.arange(size)]
    return jnp.log(jnp.where(pivots == 0, 1, pivots)).sum(0)
