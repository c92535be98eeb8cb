"""The half of the filter that does not read the outcomes: roots of covariances, and gains.

Given the steps so far, a state is `z = mean + root @ ξ` with ξ standard normal. A step draws on the previous ξ and on
the standard normal ω behind its own noise. Orthogonalizing writes these two *sources* in terms of the step's
innovation, the new ξ, and a rest that nothing later depends on. So every covariance is a product of a root with
itself, none is inverted, and the way back only ever contracts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import relay
from jaxem.latents.kalman.algebra import eliminate, in_lanes, times, transposed
from jaxem.latents.kalman.observations import Series
from jaxem.latents.kalman.orthogonal import log_pivots, orthogonalize
from jaxem.tracing import shortcut

# A filter has settled once so many roots in a row agree.
_CALM_STEPS = 4


class Chain(NamedTuple):
    """The dynamics, with the roots of the first state's covariance and of the later states' noise."""

    dynamics: Array
    initial: Array
    noise: Array


class Gains(NamedTuple):
    """What one step does with its M errors of prediction.

    Attributes:
        root: (K, K) that of the filtered covariance.
        gain: (K, M) from the errors to the change in the mean.
        whitener: (M, M) from the errors to the white innovation.
        reach: (2K, M) from the errors to the means of the sources.
        back: (2K, K) from the new ξ to the sources.
        doubt: (K, K) the previous ξ's covariance, given the errors and the new ξ.
        noise_doubt: (2K, K) likewise that of the sources with ω.
        rest: (K, K) a root of `doubt`.
        log_root: the log determinant of the root of the errors' covariance.
    """

    root: Array
    gain: Array
    whitener: Array
    reach: Array
    back: Array
    doubt: Array
    noise_doubt: Array
    rest: Array
    log_root: Array


def advance(chain: Chain, root: Array, emission: Array, first: Array) -> Gains:
    """Take one step from the previous root, in one lane or in all."""
    size, count = len(root), len(emission)
    first = jnp.expand_dims(first, (0, 1))
    noise = jnp.where(first, in_lanes(chain.initial, root), in_lanes(chain.noise, root))
    state = jnp.concatenate([jnp.where(first, 0, times(chain.dynamics, root)), noise], axis=1)
    own_noise = in_lanes(jnp.eye(count + size, count, dtype=root.dtype), root)
    table = jnp.concatenate([jnp.concatenate([times(emission, state), state]), own_noise], axis=1)
    sources = in_lanes(jnp.eye(2 * size, 2 * size + count, dtype=root.dtype), root)
    (coefficients, units), (responses, rest) = orthogonalize(table, sources)
    whitener = units[:count, 2 * size :]
    return Gains(
        root=coefficients[count:, count:],
        gain=times(coefficients[count:, :count], whitener),
        whitener=whitener,
        reach=times(responses[:, :count], whitener),
        back=responses[:, count:],
        doubt=times(rest[:size], transposed(rest[:size])),
        noise_doubt=times(rest, transposed(rest[size:])),
        rest=orthogonalize(rest[:size])[0].coefficients,
        log_root=log_pivots(coefficients[:count, :count]),
    )


def by_row(chain: Chain, emission: Array, series: Series) -> Gains:
    """Return the gains of every row, (L, ..., C)."""
    size, count = len(chain.dynamics), series.steps.shape[1]
    steps = series.steps == 0, emission if series.gaps else None
    zeros = jnp.zeros((size, size, count), emission.dtype)

    def step(root: Array, step: tuple[Array, Array | None]) -> tuple[Array, Gains]:
        gains = advance(chain, root, emission if step[1] is None else step[1], step[0])
        return gains.root, gains

    def from_known_state(lane: tuple[Array, ...], row: tuple[Array, Array | None]) -> tuple[tuple[Array, ...], None]:
        root, transfer, information = lane
        root, gains = step(root, row)
        transfer = jnp.where(row[0][None, None], 0, times(chain.dynamics, transfer))
        errors = times(emission if row[1] is None else row[1], transfer)
        white = times(gains.whitener, errors)
        return (root, transfer - times(gains.gain, errors), information + times(transposed(white), white)), None

    entries = zeros
    if series.cut:
        start = zeros, in_lanes(jnp.eye(size, dtype=emission.dtype), zeros), zeros
        lanes = lax.scan(jax.checkpoint(from_known_state, prevent_cse=False), start, steps)[0]
        entries = relay.entries(_cross_lane, zeros, lanes, series.spread)
    return lax.scan(jax.checkpoint(step, prevent_cse=False), entries, steps)[1]


def by_step(chain: Chain, emission: Array, length: int, *, settling: bool) -> tuple[Gains, Array | int]:
    """Return a table, (length, ...), of the gains of the first steps of any sequence with no gaps, and how many it has.

    If `settling`, the work ends once the covariance has stopped changing. The rest of the table is zero.
    """
    zeros = jnp.zeros_like(chain.dynamics)

    def step(root: Array, index: Array) -> tuple[Array, Gains]:
        gains = advance(chain, root, emission, index == 0)
        return gains.root, gains

    if not settling or length <= _CALM_STEPS:
        return lax.scan(jax.checkpoint(step, prevent_cse=False), zeros, jnp.arange(length))[1], length

    def extend(filling: _Filling) -> _Filling:
        root, gains = step(filling.recent[-1], filling.filled)
        table = jax.tree.map(
            lambda all, new: lax.dynamic_update_index_in_dim(all, new, filling.filled, 0), filling.table, gains
        )
        return _Filling(table, filling.filled + 1, jnp.concatenate([filling.recent[1:], root[None]]))

    def unsettled(filling: _Filling) -> Array:
        last, rounding = filling.recent[-1:], 8 * jnp.finfo(zeros.dtype).eps
        calm = jnp.abs(filling.recent - last) <= rounding * jnp.abs(last).sum(2, keepdims=True)
        # All lanes of a vmap end together, since it would otherwise copy the table at each step.
        return shortcut(
            calm.all() & (filling.filled > _CALM_STEPS), lambda: jnp.array(False), lambda: filling.filled < length
        )

    table = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), jax.eval_shape(step, zeros, 0)[1])
    return lax.while_loop(unsettled, extend, _Filling(table, jnp.int32(0), jnp.stack([zeros] * _CALM_STEPS)))[:2]


class _Filling(NamedTuple):
    table: Gains
    filled: Array
    recent: Array


def _cross_lane(entry: Array, noise: Array, transfer: Array, information: Array) -> Array:
    """Return the root with which a lane ends, given the one that it is entered with.

    If the entering state z were known, the lane would end at `transfer @ z` plus noise of root `noise`. Its outcomes
    hold so much `information` on z.
    """
    precision = jnp.eye(len(entry), dtype=entry.dtype) + entry.T @ information @ entry
    informed = entry @ eliminate(precision, lift=True).whitener.T
    return orthogonalize(jnp.concatenate([transfer @ informed, noise], axis=1))[0].coefficients
