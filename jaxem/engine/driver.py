"""One run of EM as a state machine: each call of `advance` is one E-step and one M-step.

The EM map appears once in the program, whether a step is plain or extrapolated. That keeps compilation short, and
lets a caller stop between any two steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.engine import averaging, phases
from jaxem.engine.ascent import OptimizerState, start_optimizer
from jaxem.engine.averaging import Average
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import Expectation, expect
from jaxem.engine.maximization import Update, maximize
from jaxem.engine.problem import Problem
from jaxem.engine.result import Status
from jaxem.engine.steering import Course, Jumps, Settings, Trial, set_out, steer
from jaxem.engine.surrogate import q_gain
from jaxem.form import Params
from jaxem.latents.monte_carlo import MonteCarlo
from jaxem.latents.sampler import Sampler
from jaxem.tracing import shortcut, without_derivatives

RUNNING = -1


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


class Run(NamedTuple):
    """The best point so far, and the parameters to try next. `steps` is -1 until the start has had its E-step.

    A random E-step has no best point, only a latest, and carries its `sampler` from step to step.
    """

    point: Point
    candidate: Params
    steps: Array
    status: Array
    course: Course | Jumps | Average | None
    sampler: Sampler | None
    phase: phases.Phase


def begin(problem: Problem, settings: Settings, params: Params, optimizer_state: OptimizerState | None) -> Run:
    """Return a run that is about to evaluate `params`."""
    dtype = problem.rows.dtype
    chart = Chart(problem.space, params, dtype)
    if problem.optimizer is not None and optimizer_state is None:
        optimizer_state = start_optimizer(problem.optimizer, chart)
    lowest, counts = jnp.full((), -jnp.inf, dtype), jnp.zeros(problem.model.latent.num_values, dtype)
    point = Point(params, lowest, lowest, jnp.zeros((), dtype), counts, optimizer_state, params, optimizer_state)
    latent = problem.model.latent
    sampler = latent.first_state(problem.rows) if isinstance(latent, MonteCarlo) else None
    course = set_out(problem, chart.origin) if sampler is None else averaging.start(problem, params)
    return Run(
        point,
        params,
        jnp.int32(-1),
        jnp.int32(RUNNING),
        None if settings.textbook else course,
        sampler,
        phases.start(),
    )


def advance(problem: Problem, settings: Settings, run: Run) -> Run:
    """Evaluate the candidate, keep it if it is sound, and choose the next."""
    old, params, total = run.point, run.candidate, problem.survey.total
    problem = phases.on_the_likelihood(problem, params) if settings.accelerate else problem
    expectation = expect(problem, params, previous=run.sampler)
    leaping = jnp.array(False) if run.course is None else run.course.leaping
    gain = expectation.objective - old.objective
    stage, expectation, phase = phases.enter(problem, run.phase, params, expectation, gain, leaping)
    update = maximize(
        stage,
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
    noise = jnp.maximum(noise, old.noise)
    finite = jnp.isfinite(objective) & ~trees.has_nan(params) & (first | ~_runs_away(old.params, params))
    fell = gain < -(8 * noise + 0.1 * problem.eps**0.5 * (total + jnp.abs(objective)))
    if problem.model.latent.approximate:
        fell = _lowers_q(problem, params, expectation, update, fell)
    failure = jnp.where(finite, jnp.where(fell, Status.DECREASED, RUNNING), Status.NOT_FINITE)
    # A step that leaves some parameters out says as little about the end as a first step does.
    gain = jnp.where(phase.placing, jnp.inf, gain)
    steep = update.slack > jnp.maximum(problem.eps**0.85, settings.tol**2)
    if problem.model.latent.approximate:
        steep &= update.slack * total > noise
    stalled = update.stuck & steep & (gain <= noise)

    trial = Trial(expectation, update, gain, noise, sound=finite & ~fell)
    course: Course | Jumps | Average | None
    if run.course is None:
        accepted, course, candidate = failure == RUNNING, None, update.params
        ending = jnp.where(stalled & (run.steps + 1 >= settings.max_steps), Status.STALLED, RUNNING)
    elif isinstance(run.course, Average):
        accepted, last = failure == RUNNING, run.steps + 2 >= settings.max_steps
        failure = jnp.where(run.course.leaping & ~run.course.arrived, RUNNING, failure)
        average, candidate = averaging.steer(problem, settings, run.course, params, trial, old.successor, last)
        course = trees.select(accepted & ~run.course.arrived, average, run.course._replace(streak=0 * run.steps))
        candidate = trees.select(accepted, candidate, old.successor)
        ending = jnp.where(stalled, Status.STALLED, jnp.where(run.course.arrived, Status.CONVERGED, RUNNING))
    else:
        failure = jnp.where(run.course.leaping, RUNNING, failure)
        accepted, course, candidate, arrived, wanders = steer(problem, settings, run.course, params, trial)
        candidate = trees.select(accepted, candidate, old.successor)
        short = steep | phases.is_frozen(problem, params, expectation)
        ending = jnp.where(arrived | wanders, jnp.where(short, Status.STALLED, Status.CONVERGED), RUNNING)
        ending = jnp.where(accepted & stalled, Status.STALLED, ending)

    failed = failure != RUNNING
    steps = run.steps + (~failed | (run.steps < 0))
    status = jnp.where(failed, failure, ending)
    status = jnp.where((status == RUNNING) & (steps >= settings.max_steps), Status.MAX_STEPS, status)
    point = trees.select(accepted | first, new, old)
    sampler = None if run.sampler is None else trees.select(accepted, expectation.belief.state, run.sampler)
    return Run(
        point, trees.select(failed, point.params, candidate), steps, status.astype(jnp.int32), course, sampler, phase
    )


def _lowers_q(problem: Problem, params: Params, expectation: Expectation, update: Update, fell: Array) -> Array:
    """After an approximate E-step, a fall of the objective is a fault only if the user's closed form lowers Q."""
    if problem.model.maximize is None:
        return jnp.array(False)

    def check() -> Array:
        gain = q_gain(problem, params, expectation, update.params)
        return fell & (gain < -(8 * expectation.noise / problem.survey.total + 0.1 * problem.eps**0.5))

    return without_derivatives(lambda: shortcut(~fell, lambda: fell, check))


def _runs_away(old: Params, new: Params) -> Array:
    """Tell whether an entry has moved so near to overflow that only this would end an unbounded climb."""
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    floats = [(a, b) for a, b in pairs if jnp.issubdtype(b.dtype, jnp.floating)]
    return jnp.array([((jnp.abs(b) > jnp.finfo(b.dtype).max / 1e3) & (a != b)).any() for a, b in floats], bool).any()
