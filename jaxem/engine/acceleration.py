"""Safeguarded extrapolation of EM: quasi-Newton ascent on the objective, with the EM step as its preconditioner.

The same estimate of the step to the maximum tells the stopping rule how far away that is. Being an ascent method,
it is not drawn to saddles, as methods that solve the fixed-point equation are.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem.engine import quasi_newton
from jaxem.engine.quasi_newton import Memory, Slope

# While a step gains more than this per row, EM is fast and is still choosing its maximum.
SLOW_GAIN = 1e-2
# The longest leap, in the Fisher metric and along one logarithmic coordinate.
_LONGEST = 1.0
_LOG_STRIDE = 1.5


class Pilot(NamedTuple):
    """The curvature seen so far, and how many times a plain step's gain a leap may aim at."""

    memory: Memory
    reach: Array


def start(position: Array) -> Pilot:
    """Return the state before the first step."""
    return Pilot(quasi_newton.empty(position), jnp.full((), 8, position.dtype))


def learn(pilot: Pilot, old: Slope, new: Slope, usable: Array, leapt: Array, accepted: Array) -> tuple[Pilot, Array]:
    """Record the step from `old` to `new`, and say whether the objective was concave along it."""
    memory, concave = quasi_newton.remember(pilot.memory, old, new, usable & accepted)
    aimed = old.gradient @ (new.position - old.position) / (old.gradient @ old.ascent)
    failed = leapt & ~accepted
    reach = jnp.where(failed, jnp.fmin(aimed, pilot.reach) / 4, pilot.reach)
    reach = jnp.where(leapt & accepted, jnp.fmax(reach, 4 * aimed), reach)
    # When even a short leap fails, the memory is of somewhere else.
    return Pilot(quasi_newton.forget(memory, failed & (reach < 2)), jnp.clip(reach, 4, 1e6)), concave


def leap(pilot: Pilot, slope: Slope, to_maximum: Array, inward: Array) -> tuple[Array, Array]:
    """Return the coordinates to try next, and whether they promise more than a plain step."""
    plain, extra = slope.gradient @ slope.ascent, to_maximum - slope.ascent
    reach = jnp.minimum(pilot.reach, _LONGEST / jnp.sqrt(plain))
    extra *= jnp.minimum(1, (reach - 1) * plain / jnp.abs(slope.gradient @ extra))
    extra = jnp.where(inward != 0, jnp.clip(extra, -_LOG_STRIDE, _LOG_STRIDE), extra)
    worthwhile = (plain > 0) & (plain < SLOW_GAIN) & (slope.gradient @ extra > 0.05 * plain)
    return slope.position + slope.ascent + extra, worthwhile
