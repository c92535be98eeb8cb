"""One run of EM as a state machine: each call of `advance` is one E-step and one M-step.

The EM map appears once in the program, whether a step is plain or extrapolated. That keeps compilation short, and
lets a caller stop between any two steps.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.engine import acceleration, quasi_newton, stopping
from jaxem.engine.ascent import OptimizerState, start_optimizer
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import Expectation, expect, q_gradient
from jaxem.engine.maximization import Update, maximize
from jaxem.engine.problem import Problem
from jaxem.engine.quasi_newton import Slope
from jaxem.engine.result import Status
from jaxem.form import Params

RUNNING = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """How to iterate. A `textbook` run takes exactly `max_steps` plain steps."""

    max_steps: Array | int
    tol: Array | float
    textbook: bool = field(metadata={"static": True})
    accelerate: bool = field(metadata={"static": True})
    differentiable: bool = field(default=False, metadata={"static": True})


class Point(NamedTuple):
    """Parameters that have had their E-step, and the M-step's answer to them."""

    params: Params
    objective: Array
    log_likelihood: Array
    noise: Array
    counts: Array
    optimizer_state: OptimizerState | None
    successor: Params
    next_optimizer_state: OptimizerState | None


class Course(NamedTuple):
    """What a run with a tolerance knows of the objective around its point."""

    slope: Slope
    pilot: acceleration.Pilot
    watch: stopping.Watch
    leaping: Array


class Run(NamedTuple):
    """The best point so far, and the parameters to try next. `steps` is -1 until the start has had its E-step."""

    point: Point
    candidate: Params
    steps: Array
    status: Array
    course: Course | None


def begin(problem: Problem, settings: Settings, params: Params, optimizer_state: OptimizerState | None) -> Run:
    """Return a run that is about to evaluate `params`."""
    dtype = problem.rows.dtype
    chart = Chart(problem.space, params, dtype)
    if problem.optimizer is not None and optimizer_state is None:
        optimizer_state = start_optimizer(problem.optimizer, chart)
    lowest, counts = jnp.full((), -jnp.inf, dtype), jnp.zeros(problem.model.latent.num_values, dtype)
    point = Point(params, lowest, lowest, jnp.zeros((), dtype), counts, optimizer_state, params, optimizer_state)
    zeros = jnp.zeros_like(chart.origin)
    slope = Slope(zeros, zeros, zeros)
    course = Course(slope, acceleration.start(zeros), stopping.start(slope), jnp.array(False))
    return Run(point, params, jnp.int32(-1), jnp.int32(RUNNING), None if settings.textbook else course)


def advance(problem: Problem, settings: Settings, run: Run) -> Run:
    """Evaluate the candidate, keep it if it is sound, and choose the next."""
    old, params, total = run.point, run.candidate, problem.survey.total
    expectation = expect(problem, params)
    update = maximize(
        problem,
        params,
        expectation,
        old.next_optimizer_state,
        rough=settings.accelerate,
        differentiable=settings.differentiable,
    )
    objective, noise = expectation.objective, expectation.noise
    new = Point(
        params,
        objective,
        expectation.log_likelihood,
        noise,
        expectation.stats.counts,
        old.next_optimizer_state,
        update.params,
        update.optimizer_state,
    )

    first = ~jnp.isfinite(old.objective)
    gain, noise = objective - old.objective, jnp.maximum(noise, old.noise)
    finite = jnp.isfinite(objective) & _is_defined(params)
    fell = gain < -(8 * noise + 0.1 * problem.eps**0.5 * (total + jnp.abs(objective)))
    failure = jnp.where(finite, jnp.where(fell, Status.DECREASED, RUNNING), Status.NOT_FINITE)
    steep = update.slack > problem.eps**0.85
    stalled = update.stuck & steep & (gain <= noise)

    if run.course is None:
        accepted, course, candidate = failure == RUNNING, None, update.params
        ending = jnp.where(stalled & (run.steps + 1 >= settings.max_steps), Status.STALLED, RUNNING)
    else:
        failure = jnp.where(run.course.leaping, RUNNING, failure)
        accepted, course, candidate, arrived, wanders = _steer(
            problem, settings, run, expectation, update, sound=finite & ~fell, noise=noise
        )
        ending = jnp.where(arrived | wanders, jnp.where(steep, Status.STALLED, Status.CONVERGED), RUNNING)
        ending = jnp.where(accepted & stalled, Status.STALLED, ending)

    failed = failure != RUNNING
    steps = run.steps + (~failed | (run.steps < 0))
    status = jnp.where(failed, failure, ending)
    status = jnp.where((status == RUNNING) & (steps >= settings.max_steps), Status.MAX_STEPS, status)
    point = trees.select(accepted | first, new, old)
    return Run(point, trees.select(failed, point.params, candidate), steps, status.astype(jnp.int32), course)


def _steer(
    problem: Problem,
    settings: Settings,
    run: Run,
    expectation: Expectation,
    update: Update,
    sound: Array,
    noise: Array,
) -> tuple[Array, Course, Params, Array, Array]:
    """Judge the step to the candidate; return that, the new course, the next candidate, and two reasons to stop."""
    assert run.course is not None
    course, old, total = run.course, run.course.slope, problem.survey.total
    chart = Chart(problem.space, run.candidate, problem.rows.dtype)
    new, on_edge = _slope(problem, chart, run.candidate, expectation, update)
    first = ~jnp.isfinite(run.point.objective)
    gain = (expectation.objective - run.point.objective) / total
    rose = quasi_newton.improves(gain, noise / total, old, new) & _is_defined(update.params)
    # Refusing a leap is always safe, so it gets less benefit of the doubt than the noise would allow.
    rose &= gain >= -8 * problem.eps * (1 + jnp.abs(expectation.objective) / total)
    accepted = sound & (rose | ~course.leaping)

    if problem.model.latent.hard:
        # Assignments change by jumps, so there is no curvature to learn: compare the step with the objective.
        distance = jnp.sqrt(jnp.abs(new.gradient @ new.ascent) * total / (jnp.abs(expectation.objective) + noise))
        # An emptied component can move with no gradient.
        arrived = (new.ascent == 0).all() | ((distance <= settings.tol) & (expectation.stats.counts > 0).all())
        course = course._replace(slope=new, watch=course.watch._replace(distance=jnp.where(arrived, 0, distance)))
        return accepted, course, update.params, arrived & ~on_edge & ~first, jnp.array(False)

    # An entry that has reached a boundary has left the coordinates.
    old = jax.tree.map(lambda vector: jnp.where(chart.movable, vector, 0), old)
    pilot, concave = acceleration.learn(course.pilot, old, new, ~first, course.leaping, accepted)
    to_maximum = jnp.where(chart.movable, quasi_newton.direction(pilot.memory, new), 0)
    distance = stopping.distance_to_go(new, to_maximum)
    distance = jnp.maximum(distance, jnp.where(update.stuck, 0, jnp.sqrt(update.slack)))
    # A tiny probability that is growing weighs nothing in the metric, but the fit is on a plateau.
    escaping = (chart.inward * new.ascent > jnp.maximum(30 * settings.tol, 8 * chart.resolution)).any()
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
        position, worthwhile = acceleration.leap(pilot, new, to_maximum, chart.inward)
        # The objective cannot judge a leap of a component that is only coming to life.
        reviving = (chart.inward * new.ascent > 0.1).any()
        leaping = accepted & worthwhile & moved & ~on_edge & ~reviving
        if problem.optimizer is not None:
            leaping &= ~course.leaping
        candidate = trees.select(leaping, chart.params(position), candidate)
    course = Course(
        trees.select(accepted, new, course.slope), pilot, trees.select(counted, watch, course.watch), leaping
    )
    candidate = trees.select(accepted, candidate, run.point.successor)
    return accepted, course, candidate, accepted & arrived, counted & wanders & ~escaping


def _slope(
    problem: Problem, chart: Chart, params: Params, expectation: Expectation, update: Update
) -> tuple[Slope, Array]:
    """Return the objective's slope with the EM step as its ascent, and whether that step reaches a boundary."""
    gradient = update.gradient
    if gradient is None:
        gradient = chart.pull_back(chart.origin, q_gradient(problem, params, expectation.stats))
    ascent = chart.locate(update.params) - chart.origin + update.correction
    interior = chart.interior(update.params)
    resolved = interior & jnp.isfinite(ascent + gradient) & (jnp.abs(ascent) > chart.resolution)
    on_edge = (interior != chart.movable).any() | ~_is_defined(update.params)
    return Slope(chart.origin, jnp.where(resolved, gradient, 0), jnp.where(resolved, ascent, 0)), on_edge


def _is_defined(params: Params) -> Array:
    return ~jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(params)], bool).any()
