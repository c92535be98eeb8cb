"""The posterior covariances that Q needs, summed over the rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.kalman.algebra import times, transposed
from jaxem.latents.kalman.gains import Gains
from jaxem.latents.kalman.observations import Series
from jaxem.latents.kalman.smoothing import Schedule, preceding, sandwiched, smooth_covariances


class Spreads(NamedTuple):
    """Weighted sums of the covariances of each regression's state and white noise, in that order."""

    initial: Array
    dynamics: Array
    emission: Array


def sum_spreads(schedule: Schedule, loading: Array) -> Spreads:
    """Sum over all rows. Where they share their gains, all sequences go back through the table together."""
    series, gains = schedule.series, schedule.gains
    if schedule.places is not None:
        return _over_table(series, gains, loading)

    def at_step(step: tuple[Gains, Array, Array, Array | None, Array, Array, Array]) -> Spreads:
        gains, before, covariance, own_loading, first, weights, seen = step
        sources, dynamics, emission = _spreads(gains, before, covariance, 1, own_loading if series.gaps else loading)
        return Spreads(sources @ jnp.where(first, weights, 0), dynamics @ jnp.where(first, 0, weights), emission @ seen)

    weights, seen = series.weights.reshape(series.steps.shape), series.seen_weights.reshape(series.steps.shape)
    own_loading = loading if series.gaps else None
    steps = gains, preceding(gains.root), smooth_covariances(schedule), own_loading, series.steps == 0, weights, seen
    return jax.tree.map(lambda leaf: leaf.sum(0), lax.map(jax.checkpoint(at_step, prevent_cse=False), steps))


def _over_table(series: Series, gains: Gains, loading: Array) -> Spreads:
    """The way back is linear, so it can carry the sum over all sequences that reach a step.

    A sequence that is longer than the table has settled in its middle, which then counts several times.
    """
    length, size = gains.root.shape[:2]
    counts = jnp.zeros(length + 1, series.weights.dtype).at[series.steps.ravel()].add(series.weights, mode="drop")[:-1]
    identity = jnp.eye(size, dtype=counts.dtype)

    def step(later: tuple[Array, Array], row: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        back, rest, count = row
        # The sequences that end here know nothing more of ξ.
        covariance = later[0] + (count - later[1]) * identity
        return (sandwiched(back, covariance) + count * rest @ rest.T, count), covariance

    def go_back(counts: Array) -> Array:
        start = jnp.zeros_like(identity), jnp.zeros((), counts.dtype)
        return lax.scan(step, start, (gains.back[:, :size], gains.rest[:, :size], counts), reverse=True)[1]

    if series.cut:
        covariances, single = jax.vmap(go_back)(jnp.stack([counts, jnp.ones_like(counts)]))
        extra = jnp.where(series.steps.ravel() >= length, series.weights, 0).sum()
        covariances = covariances.at[length // 2].add(extra * single[length // 2])
        counts = counts.at[length // 2].add(extra)
    else:
        covariances = go_back(counts)
    spreads = jax.vmap(_spreads, (0, 0, 0, 0, None))(gains, jnp.roll(gains.root, 1, 0), covariances, counts, loading)
    return Spreads(spreads.initial[0], spreads.dynamics[1:].sum(0), spreads.emission.sum(0))


def _spreads(gains: Gains, before: Array, covariance: Array, count: Array | int, loading: Any) -> Spreads:
    """Return those of `count` rows, from the sum of the covariances of their ξ, and the root of the step before."""
    size = len(before)

    def scaled(sources: Array) -> Array:
        return jnp.concatenate([times(before, sources[:size]), sources[size:]])

    sources = sandwiched(gains.back, covariance) + count * times(gains.rest, transposed(gains.rest))
    # The loading meets the root first: what it sees of a state can be far smaller than that state's variance.
    seen = jnp.concatenate([gains.root, -times(loading, gains.root)])
    return Spreads(sources[size:, size:], scaled(transposed(scaled(sources))), sandwiched(seen, covariance))
