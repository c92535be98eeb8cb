"""What the order of the steps adds to the start of a hidden Markov model."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.engine.stretches import Stretches
from jaxem.families.family import group_means
from jaxem.latents.discrete import floored
from jaxem.latents.grouping import group_sums
from jaxem.trees import PyTree

Score = Callable[[PyTree, Array | None], Array]

# The shares of the transitions that go to staying, beyond chance, under which a start is tried.
_PERSISTENCES = (0.0, 0.7, 0.95)
# The log-likelihood for each step that persistence must add for regimes to be believed.
_EVIDENT = 0.005


def local_views(points: Array, around: Array, stretches: Stretches, weights: Array) -> Array:
    """Return three views, (3, M, 2 E), of points (M, E): alone, by the level and spread `around` them, and by spread.

    Regimes that overlap, or that differ only in variance, form no clusters of single steps.
    """
    around = jnp.where(stretches.inside[:, :, None], around, jnp.nan)
    levels = jnp.nanmean(around, 0)
    variances = jnp.nanmean((around - levels[None]) ** 2, 0)
    typical = group_means(jnp.zeros(len(weights), jnp.int32), variances, weights, 1)
    spreads, blank = jnp.log(0.01 + variances / jnp.where(typical > 0, typical, 1)), jnp.zeros_like(points)
    return jnp.stack([jnp.hstack(pair) for pair in ((points, blank), (levels, spreads), (blank, spreads))])


def merit(score: Score, stretches: Stretches, weights: Array, shares: Array, local: Array) -> Array:
    """Return the log-likelihood of the stretches at the best persistence. A `local` view needs some to count at all."""
    stays = jnp.array(_PERSISTENCES, shares.dtype)[:, None, None]

    def advance(before: Array, step: PyTree) -> tuple[Array, Array]:
        data, labels, inside = step
        predicted = stays * before + (1 - stays) * shares[None, :, None]
        joint = jnp.log(predicted) + jnp.where(inside[None], floored(score(data, labels)), 0)[None]
        evidence = jax.nn.logsumexp(joint, axis=1)
        return jax.nn.softmax(joint, axis=1), evidence @ (weights / weights.sum())

    first = jnp.broadcast_to(shares[None, :, None], (len(stays), len(shares), len(weights)))
    totals = lax.scan(advance, first, stretches[:3])[1].mean(0)
    return jnp.where((local & (totals.max() < totals[0] + _EVIDENT)) | jnp.isnan(totals.max()), -jnp.inf, totals.max())


def renumbered(groups: Array, score: Score, stretches: Stretches, weights: Array, transitions: Array) -> Array:
    """Give each group the number of the state that suits it under given transitions.

    A chain that never goes back takes the groups in order of time. For any other, exchanges then improve on that.
    """
    size, following = len(transitions), len(stretches.inside) // 2 + 1
    order = jnp.argsort(group_means(groups, stretches.times[:, None].astype(weights.dtype), weights, size)[:, 0])
    entered = jax.nn.softmax(floored(score(jax.tree.map(lambda leaf: leaf[following], stretches.data), None)), axis=0)
    moves = group_sums(groups, (entered * (weights * stretches.inside[following])[None]).T, size) / weights.sum()
    logs = jnp.log(transitions + 1e-3)

    def contrasts(table: Array) -> Array:
        own = jnp.diagonal(table)
        return own[:, None] + own[None] - table - table.T

    def exchange(_: Array, order: Array) -> Array:
        counts = moves[order][:, order]
        gains = contrasts(counts) * contrasts(logs) - contrasts(counts @ logs.T + counts.T @ logs)
        pair = jnp.stack(divmod(gains.argmax(), size))
        return jnp.where(gains.max() > 1e-4, order.at[pair].set(order[pair[::-1]]), order)

    exchanged = lax.fori_loop(0, size, exchange, order)
    return jnp.argsort(jnp.where(jnp.tril(transitions, -1).any(), exchanged, order)).astype(groups.dtype)[groups]
