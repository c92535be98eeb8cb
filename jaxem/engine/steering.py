"""Steering a run that has a tolerance: whether to keep a step, whether to leap, and whether to stop."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.engine import acceleration, quasi_newton, stopping
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import Expectation
from jaxem.engine.maximization import Update
from jaxem.engine.problem import Problem
from jaxem.engine.quasi_newton import Slope
from jaxem.engine.surrogate import q_gradient
from jaxem.form import Params

# Gains a row that an approximate objective cannot be trusted with. Below this, the gradients judge a leap.
_APPROXIMATION = 1e-5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """How to iterate. A `textbook` run takes exactly `max_steps` plain steps."""

    max_steps: Array | int
    tol: Array | float
    textbook: bool = field(metadata={"static": True})
    accelerate: bool = field(metadata={"static": True})
    differentiable: bool = field(default=False, metadata={"static": True})


class Course(NamedTuple):
    """What a run with a tolerance knows of the objective around its point."""

    slope: Slope
    pilot: acceleration.Pilot
    watch: stopping.Watch
    leaping: Array

    @property
    def distance(self) -> Array:
        """The estimate of the way to the maximum."""
        return self.watch.distance


class Jumps(NamedTuple):
    """The course of a run with hard assignments. They change by jumps, so there is no curvature to learn or leap on."""

    distance: Array

    @property
    def leaping(self) -> Array:
        """Never."""
        return jnp.array(False)


class Trial(NamedTuple):
    """A candidate after its step: its gain over the run's point, the noise in that, and whether it is sound."""

    expectation: Expectation
    update: Update
    gain: Array
    noise: Array
    sound: Array


class Verdict(NamedTuple):
    """Whether the candidate is kept, and if so the next one and two reasons to stop."""

    accepted: Array
    course: Course | Jumps
    candidate: Params
    arrived: Array
    wanders: Array


def set_out(problem: Problem, position: Array) -> Course | Jumps:
    """Return the course before the first step, for coordinates like these."""
    if problem.model.latent.hard:
        return Jumps(jnp.full((), jnp.inf, position.dtype))
    zeros = jnp.zeros_like(position)
    slope = Slope(zeros, zeros, zeros)
    return Course(slope, acceleration.start(zeros), stopping.start(slope), jnp.array(False))


def steer(problem: Problem, settings: Settings, course: Course | Jumps, params: Params, trial: Trial) -> Verdict:
    """Judge the step to `params`, and choose what to try next."""
    expectation, update, gain, noise, sound = trial
    total, first = problem.survey.total, gain == jnp.inf
    chart = Chart(problem.space, params, problem.rows.dtype)
    new, on_edge = slope_at(problem, chart, params, expectation, update)
    if isinstance(course, Jumps):
        distance = jnp.sqrt(jnp.abs(new.gradient @ new.ascent) * total / (jnp.abs(expectation.objective) + noise))
        # An emptied component can move with no gradient.
        arrived = (new.ascent == 0).all() | ((distance <= settings.tol) & (expectation.stats.counts > 0).all())
        course = Jumps(jnp.where(arrived, 0, distance))
        return Verdict(sound, course, update.params, arrived & ~on_edge & ~first, jnp.array(False))

    old = course.slope
    doubt = _APPROXIMATION * total if problem.model.latent.approximate else 0
    rose = quasi_newton.improves(gain / total, (noise + doubt) / total, old, new) & ~trees.has_nan(update.params)
    # Refusing a leap is always safe, so it gets less benefit of the doubt than the noise would allow.
    rose &= gain >= -8 * problem.eps * (total + jnp.abs(expectation.objective)) - doubt
    accepted = sound & (rose | ~course.leaping)

    movable, inward = chart.movable, chart.inward
    # An entry that has reached a boundary has left the coordinates.
    old = jax.tree.map(lambda vector: jnp.where(movable, vector, 0), old)
    pilot, concave = acceleration.learn(course.pilot, old, new, ~first, course.leaping, accepted)
    to_maximum = jnp.where(movable, quasi_newton.direction(pilot.memory, new), 0)
    distance = stopping.distance_to_go(new, to_maximum)
    distance = jnp.maximum(distance, jnp.where(update.stuck, 0, jnp.sqrt(update.slack)))
    # A tiny probability that is growing weighs nothing in the metric, but the fit is on a plateau.
    escaping = (inward * new.ascent > jnp.maximum(30 * settings.tol, 8 * chart.resolution)).any()
    unsure = on_edge | escaping | first
    watch, arrived, wanders = stopping.observe(
        course.watch, new, jnp.where(unsure, jnp.inf, distance), expectation.objective, noise, settings.tol
    )
    arrived &= concave | (distance <= 0.1 * settings.tol)
    moved = (chart.locate(update.params) != new.position).any()
    # An optimizer that is still cutting its rate has not had its say.
    counted = accepted & (moved | update.stuck | (problem.optimizer is None))

    candidate, leaping = update.params, jnp.array(False)
    if settings.accelerate:
        position, worthwhile = acceleration.leap(pilot, new, to_maximum, inward)
        # The objective cannot judge a leap of a component that is only coming to life.
        reviving = (inward * new.ascent > 0.1).any()
        leaping = accepted & worthwhile & moved & ~on_edge & ~reviving
        if problem.optimizer is not None:
            leaping &= ~course.leaping
        candidate = trees.select(leaping, chart.params(position), candidate)
    course = Course(
        trees.select(accepted, new, course.slope), pilot, trees.select(counted, watch, course.watch), leaping
    )
    return Verdict(accepted, course, candidate, accepted & arrived, counted & wanders & ~escaping)


def slope_at(
    problem: Problem, chart: Chart, params: Params, expectation: Expectation, update: Update
) -> tuple[Slope, Array]:
    """Return the objective's slope with the EM step as its ascent, and whether that step reaches a boundary."""
    gradient = update.gradient
    if gradient is None:
        gradient = chart.pull_back(chart.origin, q_gradient(problem, params, expectation))
    ascent = chart.locate(update.params) - chart.origin + update.correction
    # A closed form needs no derivative of log_joint. Where there is none, relative changes stand in for it.
    resolution = chart.resolution
    sizes = resolution / problem.eps + jnp.abs(ascent)
    unknown = ~jnp.isfinite(gradient) | (gradient == 0).all()
    gradient = jnp.where(unknown, ascent / jnp.where(sizes > 0, sizes**2, 1), gradient)
    interior = chart.interior(update.params)
    resolved = interior & jnp.isfinite(ascent + gradient) & (jnp.abs(ascent) > resolution)
    on_edge = (interior != chart.movable).any() | trees.has_nan(update.params)
    return Slope(chart.origin, jnp.where(resolved, gradient, 0), jnp.where(resolved, ascent, 0)), on_edge
