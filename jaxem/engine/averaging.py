"""Steering a run whose E-step is random: average its later half, and stop once that mean is known well enough.

The steps keep their full length, so the run forgets its start as fast as EM does (Polyak and Juditsky, 1992).
Every constraint is a convex set, so the mean is taken in the user's coordinates.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem import trees
from jaxem.engine.acceleration import SLOW_GAIN
from jaxem.engine.coordinates import Chart
from jaxem.engine.problem import Problem
from jaxem.engine.steering import Settings, Trial, slope_at
from jaxem.form import Params

_BATCHES = 128
_LEAST_STEPS = 96
_CHANCE_STREAK = 5
# With fewer independent values than this, an entry may be drifting, and its error is mistrusted by the factor.
_LEAST_INDEPENDENT, _MISTRUST = 4, 30


class Average(NamedTuple):
    """The whole run in batches of equal length, which doubles whenever they are full.

    Attributes:
        positions, moves: each batch's mean of the parameters, and of the squares of their steps.
        aims: its mean of the squared length of a step, in the Fisher metric.
        error: the standard error of the mean of the later half.
        distance: the largest such error in the Fisher metric.
        calm: for how many steps in a row that was within the tolerance.
        heading: the last move, in free coordinates.
        streak: for how many steps in a row the gradient has agreed with it.
    """

    positions: Array
    moves: Array
    aims: Array
    length: Array
    steps: Array
    error: Array
    distance: Array
    calm: Array
    heading: Array
    streak: Array

    @property
    def arrived(self) -> Array:
        """Whether the next candidate is the final mean. A short calm would favour errors that are small by chance."""
        return 6 * self.calm > self.steps

    @property
    def leaping(self) -> Array:
        """Whether the next candidate has momentum."""
        return self.streak > _CHANCE_STREAK


def start(problem: Problem, params: Params) -> Average:
    """Return the state before the first step."""
    vector, count = _flatten(problem, params)[0], jnp.zeros((), jnp.int32)
    table, never = jnp.zeros((_BATCHES, vector.size), problem.rows.dtype), jnp.full((), jnp.inf, problem.rows.dtype)
    zeros = table[0]
    return Average(table, table, table[:, :1], count + 1, count, zeros + jnp.nan, never, count, zeros, count)


def steer(
    problem: Problem, settings: Settings, average: Average, params: Params, trial: Trial, behind: Params, last: Array
) -> tuple[Average, Params]:
    """Choose the next candidate: the mean if the run is to end there. `behind` is the last step's successor."""
    chart, successor = Chart(problem.space, params, problem.rows.dtype), trial.update.params
    slope, on_edge = slope_at(problem, chart, params, trial.expectation, trial.update)
    aim, candidate = jnp.abs(slope.gradient @ slope.ascent), successor
    average, mean = _observe(problem, average, params, successor, aim, settings.tol)
    if settings.accelerate:
        # Momentum that restarts when it points downhill (O'Donoghue and Candès, 2015). Noise alone builds up none.
        velocity = chart.locate(successor) - chart.locate(behind)
        uphill = (slope.gradient @ average.heading > 0) & (aim < SLOW_GAIN) & ~on_edge
        average = average._replace(heading=velocity, streak=jnp.where(uphill, average.streak + 1, 0))
        push = velocity * (1 - _CHANCE_STREAK / jnp.maximum(average.streak, _CHANCE_STREAK))
        candidate = trees.select(average.leaping, chart.params(chart.locate(successor) + push), successor)
    return average, trees.select(average.arrived | last, mean, candidate)


def _observe(
    problem: Problem, average: Average, params: Params, successor: Params, aim: Array, tol: Array | float
) -> tuple[Average, Params]:
    """Take note of a step, and return the mean so far: the `successor`, until there are steps enough."""
    position, unflatten = _flatten(problem, successor)
    noted = _record(average, (position, (position - _flatten(problem, params)[0]) ** 2, aim[None]))
    count = noted.steps // noted.length
    window = ((jnp.arange(_BATCHES) >= count // 2) & (jnp.arange(_BATCHES) < count)).astype(position.dtype)
    shares = window / window.sum()
    offsets = noted.positions - position[None]
    error, independent = _error_of_mean(window[:, None] * (offsets - (shares @ offsets)[None]), window)

    # Random steps have about the shape of the metric, so an error is measured in steps.
    moves = shares @ noted.moves
    unit = jnp.sqrt(
        (shares @ noted.aims).sum() / jnp.maximum((moves > 0).sum(), 1) / jnp.where(moves > 0, moves, jnp.inf)
    )
    distance = (error * unit * jnp.where(independent < _LEAST_INDEPENDENT, _MISTRUST, 1)).max(initial=0)
    enough = noted.steps >= _LEAST_STEPS
    calm = jnp.where(enough & (distance <= tol), average.calm + 1, 0)
    noted = noted._replace(error=jnp.where(enough, error, jnp.nan), distance=distance, calm=calm)
    return noted, unflatten(jnp.where(enough, position + shares @ offsets, position))


def error_of(problem: Problem, error: Array | None, params: Params) -> Params:
    """Return the Monte Carlo error, like the parameters: zero where they are held, and NaN if nothing was averaged."""
    vector, unflatten = _flatten(problem, jax.tree.map(jnp.zeros_like, params))
    return unflatten(vector + (jnp.nan if error is None else error))


def _flatten(problem: Problem, params: Params) -> tuple[Array, Callable[[Array], Params]]:
    """Return the leaves that are not held as one vector, and the way back."""
    leaves, structure = jax.tree.flatten(params)
    vector, split = ravel_pytree({i: leaf for i, leaf in enumerate(leaves) if not problem.space.held[i]})

    def unflatten(vector: Array) -> Params:
        moving = split(vector)
        return jax.tree.unflatten(structure, [moving.get(i, leaf) for i, leaf in enumerate(leaves)])

    return vector.astype(problem.rows.dtype), unflatten


def _record(average: Average, values: tuple[Array, Array, Array]) -> Average:
    full = average.steps == _BATCHES * average.length
    length = jnp.where(full, 2 * average.length, average.length)
    slot, earlier = jnp.divmod(average.steps, length)

    def add(table: Array, value: Array) -> Array:
        table = jnp.where(full, jnp.tile((table[::2] + table[1::2]) / 2, (2, 1)), table)
        mean = jnp.where(earlier == 0, value, table[slot] + (value - table[slot]) / (earlier + 1))
        return table.at[slot].set(mean.astype(table.dtype))

    positions, moves, aims = map(add, average[:3], values)
    return average._replace(positions=positions, moves=moves, aims=aims, length=length, steps=average.steps + 1)


def _error_of_mean(deviations: Array, window: Array) -> tuple[Array, Array]:
    """Return the standard error of a mean of correlated batches, and how many independent ones they are worth."""
    count, scale = window.sum(), jnp.abs(deviations).max(0)
    deviations /= jnp.where(scale > 0, scale, 1)[None]
    squares = (deviations**2).sum(0)
    correlation = (deviations[1:] * deviations[:-1]).sum(0) / jnp.maximum(squares, 1)
    # This removes the estimate's bias, and takes a straight trend to one.
    correlation = jnp.clip((count * correlation + 1) / (count - 3), 0, 0.999)
    independent = count * (1 - correlation) / (1 + correlation)
    # A slow mode under fast noise hardly shows between neighbours, but it does between quarters.
    quarters = window[None] * ((jnp.cumsum(window) - 1)[None] * 4 // count == jnp.arange(4)[:, None])
    between = ((quarters @ deviations / quarters.sum(1, keepdims=True)) ** 2).sum(0) / 12
    # A short window sees only a part of the spread of a slow series.
    within = squares / (count - 1) / independent * (1 + _LEAST_INDEPENDENT / jnp.maximum(independent, 1))
    return scale * jnp.sqrt(jnp.maximum(within, between)), independent
