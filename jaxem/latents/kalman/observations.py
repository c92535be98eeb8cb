"""Outcomes as the filter wants them: with white noise, no missing entries, and no more of them than states."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import relay
from jaxem.latents.kalman.algebra import Factors, half_square, in_lanes, transposed
from jaxem.latents.kalman.orthogonal import log_pivots, orthogonalize
from jaxem.latents.kalman.system import Regression, split_rows
from jaxem.linalg import LOG_2PI
from jaxem.reduction import whole
from jaxem.rows import Rows, tiled, untiled

_BLOCK_ENTRIES, _BLOCK_ROWS = 1 << 17, 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Series:
    """Sequences in C lanes of L steps, with the N = L C rows on the last axis.

    Attributes:
        y, x, missing: (D, N), (P, N) and (D, N). A missing outcome is zero.
        steps, padding: (L, C) each row's place in its sequence, and whether it belongs to none.
        cut, spread: as in `Lanes`.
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
    spread: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, rows: Rows) -> "Series":
        """Lay out rows that are in lanes."""
        assert rows.lanes is not None
        steps, units = rows.lanes.steps, rows.units
        y, x = split_rows(whole(rows).rows.data, rows.dtype)
        padding = jnp.zeros(rows.size, bool) if units is None else units.owners == len(units.weights) - 1
        missing, gaps = jnp.isnan(y).T, min(rows.gaps or 0, y.shape[1])
        y = jnp.where(missing, 0, y.T)
        padding = padding.reshape(steps.shape)
        return cls(y, x.T, missing, rows.row_weights, steps, padding, rows.lanes.cut, gaps, rows.lanes.spread)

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

    def preceding(self, tiles: Array) -> Array:
        """Return for each row, (L, ..., C), the values of the row before it. A sequence's first row gets another's."""
        return jnp.concatenate([relay.rolled(tiles[-1:], 1, self.spread), tiles[:-1]])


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
        (reduced, _), (along, across) = orthogonalize(loading.T, identity)
        return Observations(
            white, loading, along.T @ white, reduced.T, constant - half_square(across.T @ white), nothing
        )

    def in_block(block: tuple[Array, Array, Array]) -> Observations:
        deviations, missing, weights = block
        seen = ~missing.all(0)
        # A missing entry could be anything, so the whitened row says nothing along that entry's direction.
        places = missing[None] & (jnp.cumsum(missing, 0)[None] == jnp.arange(1, series.gaps + 1)[:, None, None])
        directions = jnp.einsum("ed,gdc->gec", whitener, places.astype(whitener.dtype))
        white = (whitener @ jnp.where(missing, 0, deviations))[None]
        (lengths, directions), (_, table) = orthogonalize(
            directions, jnp.concatenate([in_lanes(loading.T, white), white])
        )
        rest = jnp.where(seen, constant + 0.5 * LOG_2PI * missing.sum(0) - log_pivots(lengths), 0)
        table = jnp.where(seen[None, None], table, 0)
        unseen = jnp.einsum("gic,gjc->ij", directions * weights[0][None, None], directions)
        values, emission = table[-1], table[:-1]
        if collapse:
            (emission, _), ((values,), (residuals,)) = orthogonalize(table[:-1], table[-1:])
            rest -= half_square(residuals)
        return Observations(table[-1], transposed(table[:-1]), values, transposed(emission), rest, unseen)

    def by_step(blocks: Array) -> Array:
        return jnp.moveaxis(blocks.reshape(*blocks.shape[:-1], -1, count), -2, 1).reshape(
            length, *blocks.shape[1:-1], count
        )

    # The rows are independent here, so a block takes as many steps as the cache holds.
    (length, count), entries = series.steps.shape, (series.gaps + num_states) * num_outcomes
    most = max(min(_BLOCK_ENTRIES // entries, _BLOCK_ROWS) // count, 1)
    width = count * max(steps for steps in range(1, most + 1) if length % steps == 0)
    blocks = tuple(tiled(each, width) for each in (deviations, series.missing, series.seen_weights[None]))
    white, loadings, values, emissions, constants, unseen = lax.map(jax.checkpoint(in_block, prevent_cse=False), blocks)
    return Observations(
        untiled(white), by_step(loadings), untiled(values), by_step(emissions), constants.ravel(), unseen.sum(0)
    )
