"""The posterior covariances that Q needs, summed over the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.latents.kalman.algebra import times, transposed
from jaxem.latents.kalman.gains import Gains
from jaxem.latents.kalman.smoothing import Schedule, preceding, sandwiched, smooth_covariances


class Spreads(NamedTuple):
    """Weighted sums of the covariances of each regression's state and white noise, in that order."""

    initial: Array
    dynamics: Array
    emission: Array


def sum_spreads(schedule: Schedule, loading: Array) -> Spreads:
    """Sum over all rows. Where they share their gains, all sequences go back through the table together."""
    series, gains = schedule.series, schedule.gains
    if schedule.distinct is not None:
        return _over_table(schedule, schedule.distinct, loading)

    def at_step(step: tuple[Gains, Array, Array, Array | None, Array]) -> Spreads:
        gains, before, covariance, own_loading, weights = step
        return _spreads(gains, before, covariance, 1, loading if own_loading is None else own_loading, weights)

    first, own_loading = series.first, loading if series.gaps else None
    weights = jnp.stack([first * series.weights, ~first * series.weights, series.seen_weights])
    covariances = smooth_covariances(schedule, lambda _, covariance: covariance)
    steps = gains, preceding(gains.root), covariances, own_loading, series.tiled(weights)
    return jax.tree.map(lambda leaf: leaf.sum(0), lax.map(jax.checkpoint(at_step, prevent_cse=False), steps))


def _over_table(schedule: Schedule, distinct: Array | int, loading: Array) -> Spreads:
    """The way back is linear, so it can carry the sum over all sequences that reach a step.

    A sequence that is longer than the table has settled in its middle, which then counts several times.
    """
    series, (length, size) = schedule.series, schedule.gains.root.shape[:2]
    counts = jnp.zeros(length + 1, series.weights.dtype).at[series.steps.ravel()].add(series.weights, mode="drop")[:-1]
    identity, indices = jnp.eye(size, dtype=counts.dtype), jnp.arange(length)

    def step(later: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        gains, count, ending = schedule.at(row[0]), *row[1:]
        # The sequences that end here know nothing more of ξ.
        covariance = later + ending * identity
        return sandwiched(gains.back[:size], covariance) + count * gains.doubt[:size, :size], covariance

    def go_back(counts: Array) -> Array:
        return lax.scan(step, jnp.zeros_like(identity), (indices, counts, -jnp.diff(counts, append=0)), reverse=True)[1]

    if series.cut:
        covariances, single = jax.vmap(go_back)(jnp.stack([counts, jnp.ones_like(counts)]))
        extra = jnp.where(series.steps.ravel() >= length, series.weights, 0).sum()
        covariances = covariances.at[length // 2].add(extra * single[length // 2])
        counts = counts.at[length // 2].add(extra)
    else:
        covariances = go_back(counts)
    # The steps that share the last gains are summed first.
    later = (indices >= distinct).astype(counts.dtype)
    covariances, counts = (each.at[distinct - 1].add(jnp.tensordot(later, each, 1)) for each in (covariances, counts))

    def at_step(index: Array) -> Spreads:
        before, weights = schedule.at(jnp.maximum(index - 1, 0)).root, jnp.stack([index == 0, index > 0, True])
        gains, before, covariance = jax.tree.map(
            lambda leaf: leaf[..., None], (schedule.at(index), before, covariances[index])
        )
        return _spreads(gains, before, covariance, counts[index], loading, weights[:, None].astype(counts.dtype))

    zeros = trees.zeros_like(jax.eval_shape(at_step, 0))
    return lax.fori_loop(0, distinct, lambda index, sums: jax.tree.map(jnp.add, sums, at_step(index)), zeros)


def _spreads(
    gains: Gains, before: Array, covariance: Array, count: Array | int, loading: Array, weights: Array
) -> Spreads:
    """Sum over lanes of `count` rows each, with each regression's `weights`, (3, C).

    `covariance` is the sum of those of their ξ, and `before` the root of the step before.
    """
    size = len(before)

    def scaled(sources: Array) -> Array:
        return jnp.concatenate([times(before, sources[:size]), sources[size:]])

    sources = sandwiched(gains.back, covariance) + count * gains.doubt
    # The loading meets the root first: what it sees of a state can be far smaller than that state's variance.
    seen = jnp.concatenate([gains.root, -times(loading, gains.root)])
    emission = jnp.einsum("ikc,jkc->ij", times(seen, covariance * weights[2][None, None]), seen)
    return Spreads(sources[size:, size:] @ weights[0], scaled(transposed(scaled(sources))) @ weights[1], emission)
