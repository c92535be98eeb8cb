"""Outcomes as the filter wants them: with white noise, no missing entries, and no more of them than states."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.kalman.algebra import Factors, half_square, in_lanes, transposed
from jaxem.latents.kalman.orthogonal import log_pivots, orthogonalize
from jaxem.latents.kalman.system import Regression, split_rows
from jaxem.linalg import LOG_2PI
from jaxem.reduction import whole
from jaxem.rows import Rows, tiled, untiled


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Series:
    """Sequences in C lanes of L steps, with the N = L C rows on the last axis.

    Attributes:
        y, x, missing: (D, N), (P, N) and (D, N). A missing outcome is zero.
        steps, padding: (L, C) each row's place in its sequence, and whether it belongs to none.
        gaps: a bound on the missing entries of one row.
    """

    y: Array
    x: Array
    missing: Array
    weights: Array
    steps: Array
    padding: Array
    cut: bool = field(metadata={"static": True})
    gaps: int = field(metadata={"static": True})

    @classmethod
    def of(cls, rows: Rows) -> "Series":
        """Lay out rows that are in lanes."""
        assert rows.lanes is not None
        steps, units = rows.lanes.steps, rows.units
        y, x = split_rows(whole(rows).rows.data, rows.dtype)
        padding = jnp.zeros(rows.size, bool) if units is None else units.owners == len(units.weights) - 1
        missing, gaps = jnp.isnan(y).T, min(rows.gaps or 0, y.shape[1])
        y = jnp.where(missing, 0, y.T)
        return cls(y, x.T, missing, rows.row_weights, steps, padding.reshape(steps.shape), rows.lanes.cut, gaps)

    @property
    def first(self) -> Array:
        """Whether each row, (N,), begins a sequence."""
        return self.steps.ravel() == 0

    @property
    def seen_weights(self) -> Array:
        """The weights of the rows in which something is observed."""
        return jnp.where(self.missing.all(0), 0, self.weights) if self.gaps else self.weights

    def tiled(self, table: Array) -> Array:
        """Cut a table (E, N) or (E, 1) into steps, (L, E, C)."""
        return tiled(jnp.broadcast_to(table, (len(table), self.steps.size)), self.steps.shape[1])


class Observations(NamedTuple):
    """What each row says about its state. Matrices are shared, or with gaps (L, ..., C).

    Attributes:
        white, loading: the whitened noise, as far as it is observed, is `white - loading @ z`; (D, N) and (D, K).
        values, emission: as evidence on z, the row equals `values = emission @ z + N(0, I)`; (M, N) and (M, K).
        constant: (N,) the rest of its log density.
        unseen: (D, D) the weighted sum of the covariances of the whitened noise that is not observed.
    """

    white: Array
    loading: Array
    values: Array
    emission: Array
    constant: Array
    unseen: Array


def observe(emission: Regression, noise: Factors, series: Series, *, collapse: bool) -> Observations:
    """Whiten the outcomes and project out the missing ones. With `collapse`, keep only what the states explain."""
    whitener = lax.rsqrt(noise.pivots)[:, None] * noise.inverse
    loading, deviations = whitener @ emission.states, series.y - emission.drive(series.x)
    num_outcomes, num_states = loading.shape
    collapse &= num_outcomes > num_states
    constant = -0.5 * (jnp.log(noise.pivots).sum() + num_outcomes * LOG_2PI)
    identity = jnp.eye(num_outcomes, dtype=loading.dtype)
    if not series.gaps:
        white, nothing = whitener @ deviations, jnp.zeros_like(identity)
        if not collapse:
            return Observations(white, loading, white, loading, jnp.full_like(series.weights, constant), nothing)
        coefficients, table = orthogonalize(jnp.concatenate([loading.T, identity]), num_states)
        values, rest = coefficients[num_states:].T @ white, table[num_states:].T @ white
        return Observations(white, loading, values, coefficients[:num_states].T, constant - half_square(rest), nothing)

    def at_step(step: tuple[Array, Array, Array]) -> Observations:
        deviations, missing, weights = step
        seen, count = ~missing.all(0), series.gaps
        # A missing entry could be anything, so the whitened row says nothing along that entry's direction.
        places = missing[None] & (jnp.cumsum(missing, 0)[None] == jnp.arange(1, count + 1)[:, None, None])
        directions = jnp.einsum("ed,gdc->gec", whitener, places.astype(whitener.dtype))
        white = (whitener @ jnp.where(missing, 0, deviations))[None]
        coefficients, table = orthogonalize(jnp.concatenate([directions, in_lanes(loading.T, white), white]), count)
        rest = jnp.where(seen, constant + 0.5 * LOG_2PI * missing.sum(0) - log_pivots(coefficients), 0)
        directions, table = table[:count], jnp.where(seen[None, None], table[count:], 0)
        unseen = jnp.einsum("gic,gjc->ij", directions * weights[None, None], directions)
        reduced = table
        if collapse:
            reduced, residuals = orthogonalize(table, num_states)
            rest -= half_square(residuals[-1])
        return Observations(table[-1], transposed(table[:-1]), reduced[-1], transposed(reduced[:-1]), rest, unseen)

    steps = series.tiled(deviations), series.tiled(series.missing), series.seen_weights.reshape(series.steps.shape)
    found = lax.map(jax.checkpoint(at_step, prevent_cse=False), steps)
    return found._replace(
        white=untiled(found.white),
        values=untiled(found.values),
        constant=found.constant.ravel(),
        unseen=found.unseen.sum(0),
    )
