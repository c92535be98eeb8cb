"""When to stop: near the maximum, or where rounding hides the rest of the way.

A small gain is not convergence. Distances here are estimates of the way still to go, in the Fisher metric per
unit of weight: a distance of 0.01 moves a mean by a hundredth of a standard deviation, whatever the units.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.engine.quasi_newton import Slope, gain_between

_CALM_STEPS = 3
_WINDOW = 8


def default_tolerance(dtype: jnp.dtype, hard: bool) -> float:
    """Return a distance far below any standard error that the dtype still resolves."""
    return 3e-4 if hard else 5e-5 if dtype == jnp.float32 else 1e-8


class Watch(NamedTuple):
    """The recent course of a run.

    Attributes:
        distance: the last estimate of the way to go.
        calm: for how many steps in a row it was within the tolerance.
        landmark, objective: where the current window of steps began.
        promised: the gain that the window's steps aimed at.
        age: the number of steps in the window.
    """

    distance: Array
    calm: Array
    landmark: Slope
    objective: Array
    promised: Array
    age: Array


def start(slope: Slope) -> Watch:
    """Return the state before the first step."""
    dtype, count = slope.position.dtype, jnp.zeros((), jnp.int32)
    never = jnp.full((), jnp.inf, dtype)
    return Watch(never, count, slope, -never, jnp.zeros((), dtype), count + _WINDOW)


def distance_to_go(slope: Slope, to_maximum: Array) -> Array:
    """Estimate the length of the step to the maximum; exactly so if one slow mode dominates."""
    plain = jnp.abs(slope.gradient @ slope.ascent)
    return jnp.where(
        plain == 0, 0, jnp.maximum(jnp.abs(slope.gradient @ to_maximum), plain) / jnp.sqrt(plain)
    )


def observe(
    watch: Watch, slope: Slope, distance: Array, objective: Array, noise: Array, tol: Array
) -> tuple[Watch, Array, Array]:
    """Take note of a step. Say whether the run has arrived, and whether it only wanders.

    A run that drifts, however slowly, gains at least half of what its steps aim at. One moved by rounding does not.
    """
    calm = jnp.where(distance <= tol, watch.calm + 1, 0)
    arrived = (calm >= _CALM_STEPS) | (distance == 0)
    full = watch.age >= _WINDOW
    flat = objective - watch.objective <= 2 * noise
    wanders = full & flat & (gain_between(watch.landmark, slope) <= 0.1 * watch.promised)
    aim = jnp.abs(slope.gradient @ slope.ascent)
    going_on = watch._replace(distance=distance, calm=calm, promised=watch.promised + aim, age=watch.age + 1)
    afresh = Watch(distance, calm, slope, objective, aim, jnp.ones_like(watch.age))
    return trees.select(full, afresh, going_on), arrived, wanders
