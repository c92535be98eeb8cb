"""Cheaper ways through the recursions, each with a test of whether it was right."""

import jax.numpy as jnp
from jax import Array

from jaxem.latents.markov.arithmetic import LOGARITHMS, OVERSTATED, SCALED, Logarithms
from jaxem.latents.markov.messages import MANY_STATES, Backward, Forward, Trellis, backward, forward
from jaxem.relay import rolled
from jaxem.tracing import differentiated_as, shortcut


def only_forward(arithmetic: Logarithms, trellis: Trellis) -> Forward:
    """Filter, where no backward pass follows.

    Joining cut lanes costs K times the filter. But most chains forget their past well within a lane, so that a first
    sweep from nothing finds the messages that enter the next lanes. A second sweep shows whether it did.
    """
    if not trellis.is_dear_to_join:
        return forward(arithmetic, trellis)

    def joined() -> Forward:
        return forward(arithmetic, trellis)._replace(operators=None)

    ahead, forgot = _swept_twice(arithmetic, trellis)
    return differentiated_as(shortcut(forgot, lambda: ahead, joined), joined())


def smoothed(trellis: Trellis) -> tuple[Array, Backward]:
    """Return each step's log evidence, and the backward pass, on scaled probabilities. Not for derivatives.

    As in `only_forward`, two sweeps in each direction stand in for joining the lanes of a chain that forgets.
    """

    def joined() -> tuple[Array, Backward]:
        ahead = forward(SCALED, trellis)
        return ahead.log_evidence, backward(SCALED, trellis, ahead)

    if not trellis.is_dear_to_join:
        return joined()
    ahead, forgot = _swept_twice(SCALED, trellis)
    first = backward(SCALED, trellis, ahead)
    second = backward(SCALED, trellis, ahead, first.leaving)
    return shortcut(forgot & _close(first.leaving, second.leaving), lambda: (ahead.log_evidence, second), joined)


def _swept_twice(arithmetic: Logarithms, trellis: Trellis) -> tuple[Forward, Array]:
    """Return the second sweep, and whether its lanes end as they did in the first."""

    def sweep(last: Array) -> Forward:
        return forward(arithmetic, trellis, rolled(last, 1, trellis.spread)[:, None])

    first = sweep(jnp.full_like(trellis.emissions[0], arithmetic.one))
    second = sweep(first.last)
    return second, _close(arithmetic.log(first.last), arithmetic.log(second.last))


def filtered(trellis: Trellis) -> tuple[Array, Array]:
    """Return each step's log evidence, (L, C), and filtered probabilities, (L, K, C).

    Scaled probabilities are right if they agree with those in which whatever may have underflowed is overstated.
    """

    def read(arithmetic: Logarithms, ahead: Forward) -> tuple[Array, Array]:
        return ahead.log_evidence, arithmetic.probabilities(jnp.concatenate([ahead.before[1:], ahead.last[None]]))

    def in_logs() -> tuple[Array, Array]:
        return read(LOGARITHMS, forward(LOGARITHMS, trellis))

    if callable(trellis.table) or trellis.emissions.shape[1] < MANY_STATES:
        return in_logs()
    low, high = (read(each, only_forward(each, trellis)) for each in (SCALED, OVERSTATED))
    agree = _close(low[0], high[0]) & _close(low[1], high[1])
    return differentiated_as(shortcut(agree, lambda: low, in_logs), in_logs())


def _close(first: Array, second: Array) -> Array:
    return (jnp.abs(first - second) <= 32 * jnp.finfo(first.dtype).eps * (1 + jnp.abs(second))).all()
