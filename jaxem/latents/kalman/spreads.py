"""The posterior covariances that Q needs, summed over the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import relay, trees
from jaxem.form import ratio_or
from jaxem.latents.kalman.algebra import padded, times, transposed
from jaxem.latents.kalman.gains import Gains
from jaxem.latents.kalman.smoothing import Schedule, sandwiched, smooth_covariances


class Spreads(NamedTuple):
    """Weighted sums of the covariances of each regression's state and white noise, in that order."""

    initial: Array
    dynamics: Array
    emission: Array


def sum_spreads(schedule: Schedule, loading: Array) -> Spreads:
    """Sum over all rows. Where they share their gains, all sequences go back through the table together."""
    series, gains = schedule.series, schedule.gains
    weights = jnp.stack([series.first * series.weights, ~series.first * series.weights, series.seen_weights])
    if schedule.distinct is not None:
        sums, own = _over_table(schedule, schedule.distinct, loading), weights.sum(1)
        if not series.spread:
            return sums
        # These are the sums of all shards, which are pooled by their weights.
        shares = ratio_or(own, relay.summed(own, series.spread), 0)
        return Spreads(*(share * each for share, each in zip(shares, sums, strict=True)))

    def at_step(step: tuple[Gains, Array, Array, Array | None, Array]) -> Spreads:
        gains, before, covariance, own_loading, weights = step
        return _spreads(gains, before, covariance, 1, loading if own_loading is None else own_loading, weights)

    own_loading = loading if series.gaps else None
    covariances = smooth_covariances(schedule, lambda _, covariance: covariance)
    steps = gains, series.preceding(gains.root), covariances, own_loading, series.tiled(weights)
    return jax.tree.map(lambda leaf: leaf.sum(0), lax.map(jax.checkpoint(at_step, prevent_cse=False), steps))


def _over_table(schedule: Schedule, distinct: Array | int, loading: Array) -> Spreads:
    """The way back is linear, so it can carry the sum over all sequences that reach a step.

    Once the gains have settled, it is a series in the powers of one matrix, which vanish within a cut sequence's table.
    """
    series, (length, size) = schedule.series, schedule.gains.root.shape[:2]
    steps, weights, identity = series.steps.ravel(), series.weights, jnp.eye(size, dtype=series.weights.dtype)
    # The weight of the sequences that reach each step, of those that end there, and of all rows from there on.
    reaching = padded(jnp.zeros(length, weights.dtype).at[steps].add(weights, mode="drop"), 2 * length)
    reaching, beyond = relay.summed((reaching, jnp.where(steps >= length, weights, 0).sum()), series.spread)
    ending, remaining = -jnp.diff(reaching, append=0), lax.cumsum(reaching, reverse=True) + beyond

    settled = schedule.at(jnp.asarray(distinct - 1))
    powers = _powers(settled.back[:size], length)

    def summed(of_ends: Array, of_steps: Array) -> Array:
        of_ends, of_steps = (
            lax.dynamic_slice_in_dim(each, distinct - 1, length)[:, None, None] for each in (of_ends, of_steps[1:])
        )
        return jnp.einsum("lik,ljk->ij", of_ends * powers + of_steps * (powers @ settled.doubt), powers)

    everything = summed(reaching, remaining)

    def go_back(done: Array, carry: tuple[Array, Spreads]) -> tuple[Array, Spreads]:
        index, (covariance, sums) = distinct - 1 - done, carry
        gains, previous = schedule.at(index), jnp.maximum(index - 1, 0)
        total, count = trees.select(done == 0, (everything, remaining[index]), (covariance, reaching[index]))
        own, before, total = jax.tree.map(lambda leaf: leaf[..., None], (gains, schedule.at(previous).root, total))
        shares = jnp.stack([index == 0, index > 0, True]).astype(weights.dtype)[:, None]
        covariance = sandwiched(gains.back[:size], covariance) + reaching[index] * gains.doubt
        # The sequences that end at a step know nothing more of its ξ.
        return covariance + ending[previous] * identity, jax.tree.map(
            jnp.add, sums, _spreads(own, before, total, count, loading, shares)
        )

    zeros = Spreads(*(jnp.zeros((n, n), weights.dtype) for n in (size, 2 * size, size + len(loading))))
    return lax.fori_loop(0, distinct, go_back, (summed(ending, reaching), zeros))[1]


def _powers(matrix: Array, count: int) -> Array:
    """Return the first powers, (count, K, K), from the identity on."""
    powers = jnp.eye(len(matrix), dtype=matrix.dtype)[None]
    while len(powers) < count:
        powers, matrix = jnp.concatenate([powers, powers[: count - len(powers)] @ matrix]), matrix @ matrix
    return powers


def _spreads(
    gains: Gains, before: Array, covariance: Array, count: Array | int, loading: Array, weights: Array
) -> Spreads:
    """Sum over lanes of `count` rows each, with each regression's `weights`, (3, C).

    `covariance` is the sum of those of their ξ, and `before` the root of the step before.
    """
    size = len(before)

    def scaled(sources: Array) -> Array:
        return jnp.concatenate([times(before, sources[:size]), sources[size:]])

    doubt = jnp.concatenate(
        [jnp.concatenate([gains.doubt, transposed(gains.noise_doubt[:size])]), gains.noise_doubt], 1
    )
    sources = sandwiched(gains.back, covariance) + count * doubt
    # The loading meets the root first: what it sees of a state can be far smaller than that state's variance.
    seen = jnp.concatenate([gains.root, -times(loading, gains.root)])
    emission = jnp.einsum("ikc,jkc->ij", times(seen, covariance * weights[2][None, None]), seen)
    return Spreads(sources[size:, size:] @ weights[0], scaled(transposed(scaled(sources))) @ weights[1], emission)
