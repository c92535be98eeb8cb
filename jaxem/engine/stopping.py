"""When to stop: near the maximum, or where rounding hides the rest of the way.

A small gain is not convergence. Distances here are estimates of the way still to go, in the Fisher metric per
unit of weight: a distance of 0.01 moves a mean by a hundredth of a standard deviation, whatever the units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.engine.quasi_newton import Slope, gain_between

# A slow mode shows only once the faster ones have died down. Where EM is slow, a still slower one is likely.
_CALM_STEPS, _CALM_STEPS_IF_SLOW, _SLOW = 3, 9, 8
_WINDOW = 8
_SHORT_STEP = 1e-4


class _Mark(NamedTuple):
    """A point of the run, with its objective and the gain that a plain step from it aims at."""

    slope: Slope
    objective: Array
    aim: Array


class Watch(NamedTuple):
    """The recent course of a run, which is cut into windows of steps.

    Attributes:
        distance: the last estimate of the way to go.
        slowness: the most plain steps' lengths that such an estimate has been.
        calm: for how many steps in a row it was within the tolerance.
        previous, current: the flattest point of the last window, and of this one so far.
        age: the number of steps in this window.
        idle: for how many windows in a row the run has only wandered.
    """

    distance: Array
    slowness: Array
    calm: Array
    previous: _Mark
    current: _Mark
    age: Array
    idle: Array


def start(slope: Slope) -> Watch:
    """Return the state before the first step."""
    never, count = jnp.full((), jnp.inf, slope.position.dtype), jnp.zeros((), jnp.int32)
    mark = _Mark(slope, -never, never)
    return Watch(never, jnp.zeros_like(never), count, mark, mark, count, count)


def distance_to_go(slope: Slope, to_maximum: Array) -> Array:
    """Estimate the length of the step to the maximum; exactly so if one slow mode dominates."""
    aim = jnp.abs(slope.gradient @ slope.ascent)
    return jnp.where(aim == 0, 0, jnp.maximum(jnp.abs(slope.gradient @ to_maximum), aim) / jnp.sqrt(aim))


def observe(
    watch: Watch, slope: Slope, distance: Array, objective: Array, noise: Array, tol: Array | float
) -> tuple[Watch, Array, Array]:
    """Take note of a step. Say whether the run has arrived, and whether it only wanders.

    A run that drifts, however slowly, gains at least half of what its steps aim at. One that is moved by
    rounding does not.
    """
    here = _Mark(slope, objective, jnp.abs(slope.gradient @ slope.ascent))
    length = jnp.sqrt(here.aim)
    slowness = jnp.fmax(watch.slowness, jnp.where(jnp.isfinite(distance), distance / length, 0))
    slow = slowness > _SLOW
    # While the steps are long, fast modes hide the slow ones from the estimate.
    settled = length <= jnp.maximum(0.01 * tol, _SHORT_STEP)
    calm = jnp.where((distance <= tol) & settled, watch.calm + 1, 0)
    patience = jnp.where(slow & (length > 1e-3 * tol), _CALM_STEPS_IF_SLOW, _CALM_STEPS)
    arrived = (calm >= patience) | ((distance == 0) & ~slow)

    previous, current = (
        watch.previous,
        trees.select((here.aim <= watch.current.aim) | (watch.age == 0), here, watch.current),
    )
    flat = current.objective - previous.objective <= 2 * noise
    drift = gain_between(previous.slope, current.slope) > 0.1 * _WINDOW * jnp.minimum(previous.aim, current.aim)
    full = watch.age + 1 >= _WINDOW
    idle = jnp.where(full, jnp.where(flat & ~drift, watch.idle + 1, 0), watch.idle)
    age = jnp.where(full, 0, watch.age + 1)
    watch = Watch(distance, slowness, calm, trees.select(full, current, previous), current, age, idle)
    return watch, arrived, idle >= 1 + slow
