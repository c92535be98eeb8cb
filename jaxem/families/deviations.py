"""Sums over the deviations x - μ of every row from every centre, without holding all K × D × B of them.

XLA fuses a written-out sum of sixteen terms into one vector loop, ten times faster than it reduces the whole array.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.linalg import in_runs

_TERMS = 16


def worthwhile(centres: Array) -> bool:
    """Tell whether centres (K, D) are enough to pay for the padding to sixteen terms. Only a CPU gains."""
    return jax.default_backend() == "cpu" and centres.size >= 128 and centres.shape[1] >= 6


def squared_distances(x: Array, centres: Array, scales: Array) -> Array:
    """Return Σ_d ((x - centres) scales)², (K, B), for rows (B, D) and centres and scales (K, D)."""

    def add(total: Array, columns: tuple[Array, Array, Array]) -> tuple[Array, None]:
        terms = (((x[None] - centre[:, None]) * scale[:, None]) ** 2 for x, centre, scale in zip(*columns, strict=True))
        return total + sum(terms), None

    zeros = jnp.zeros((len(centres), len(x)), x.dtype)
    return lax.scan(add, zeros, (_grouped(x.T), _grouped(centres.T), _grouped(scales.T)))[0]


def weighted_sums(x: Array, centres: Array, weights: Array) -> tuple[Array, Array]:
    """Return the sums of x - centres and of its square, each (K, D), with weights (K, B)."""
    # The longer axis goes last, where it fills the vector lanes.
    by_column = centres.shape[0] > centres.shape[1]
    table, axis = (centres.T, 0) if by_column else (centres, 1)

    def add(totals: tuple[Array, Array], rows: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        pairs = [
            (jnp.expand_dims(weight, axis), jnp.expand_dims(x, 1 - axis) - table)
            for x, weight in zip(*rows, strict=True)
        ]
        return (totals[0] + sum(w * d for w, d in pairs), totals[1] + sum(w * d * d for w, d in pairs)), None

    zeros = jnp.zeros_like(table)
    first, second = lax.scan(add, (zeros, zeros), (_grouped(x), _grouped(weights.T)))[0]
    return (first.T, second.T) if by_column else (first, second)


def _grouped(table: Array) -> Array:
    return in_runs(table, _TERMS)
