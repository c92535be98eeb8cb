"""The M-step: closed form where the model has one, and gradient ascent on Q for the rest."""

import dataclasses
import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.constraints import Constraint, Undeclared
from jaxem.engine import ascent, linear
from jaxem.engine.ascent import Hill, OptimizerState
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import Expectation, expect
from jaxem.engine.general import GeneralForm
from jaxem.engine.information import expanded_information
from jaxem.engine.paths import on_best_path
from jaxem.engine.problem import Problem
from jaxem.engine.remainder import with_baseline
from jaxem.engine.surrogate import q_gain, q_gain_and_gradient, q_gradient, squared_scores
from jaxem.form import Params
from jaxem.tracing import differentiated_as, without_derivatives


class Update(NamedTuple):
    """The outcome of an M-step. Vectors are in free coordinates.

    Attributes:
        gradient: that of the objective per unit of weight at the old parameters, if the step came across it.
        correction: added to the step taken, it gives a preconditioned gradient, which an optimizer's step is not.
        slack: the squared length of the gradient that the ascent began with, in the Fisher metric.
        stuck: whether the ascent could not move and never will.
    """

    params: Params
    optimizer_state: OptimizerState | None
    gradient: Array | None = None
    correction: Array | float = 0.0
    slack: Array | float = 0.0
    stuck: Array | bool = False


class ClosedForm(NamedTuple):
    """The parameters after the closed form; for each leaf, whether it was replaced and whether it is to be ascended."""

    params: Params
    replaced: tuple[bool, ...]
    ascended: tuple[bool, ...]


def maximize(
    problem: Problem,
    params: Params,
    expectation: Expectation,
    optimizer_state: OptimizerState | None,
    *,
    rough: bool,
    differentiable: bool,
) -> Update:
    """Raise Q. A `rough` default ascent stops a hundredth short of the maximum, which extrapolation forgives."""
    closed = closed_form(problem, params, expectation)
    if not any(closed.ascended):
        base = closed.params
        hastened = problem.form.hasten(base, expectation.stats, problem.space.touched_names) if rough else base
        return Update(hastened, optimizer_state)
    return on_best_path(
        problem,
        lambda problem: _ascend(problem, params, expectation, closed, optimizer_state, rough, differentiable),
        lambda update: ~trees.has_nan(update.params),
    )


def _ascend(
    problem: Problem,
    params: Params,
    expectation: Expectation,
    closed: ClosedForm,
    optimizer_state: OptimizerState | None,
    rough: bool,
    differentiable: bool,
) -> Update:
    (base, replaced, ascended), expanded = closed, problem.expanded
    expectation = with_baseline(problem, params, expectation)
    noise = expectation.noise / problem.survey.total
    if any(a and b for a, b in zip(replaced, ascended, strict=True)):
        base = trees.select(q_gain(problem, params, expectation, base) >= -noise, base, params)
    chart = Chart(problem.space, base, problem.rows.dtype, ascended)

    def evaluate(position: Array) -> tuple[Array, Array]:
        gain, gradient = q_gain_and_gradient(problem, params, expectation, chart.params(position))
        return gain, chart.pull_back(position, gradient)

    def information(position: Array) -> Array:
        estimate = squared_scores if expanded is None else expanded_information
        pull_back = functools.partial(chart.pull_back, position)
        return without_derivatives(
            lambda: estimate(problem, params, chart.params(position), pull_back, expectation), differentiable
        )

    hill = Hill(
        evaluate,
        lambda position: q_gain(problem, params, expectation, chart.params(position)),
        lambda position: chart.pull_back(position, q_gradient(problem, params, expectation, chart.params(position))),
        chart,
        information,
        noise,
    )
    if problem.optimizer is None:
        precision = 1e-2 if rough else problem.eps**0.55
        climb = without_derivatives(lambda: ascent.climb(hill, precision), differentiable)
        position = _as_maximum(hill, climb.information, climb.position) if differentiable else climb.position
    else:
        assert optimizer_state is not None
        climb, optimizer_state = ascent.follow(
            hill, problem.optimizer, optimizer_state, problem.optimizer_steps, at_anchor=not any(replaced)
        )
        position = climb.position

    # The way into coordinates and back would round parameters that have not moved.
    reached = chart.params(position)
    reached = differentiated_as(trees.select((position == chart.origin).all(), base, reached), reached)
    # A gradient that is not finite, or a run to infinity where its square underflows, must not pass for flat.
    huge = jnp.abs(chart.origin) > 0.01 * jnp.finfo(position.dtype).max ** 0.5
    runaway = huge & (jnp.abs(climb.first_gradient * chart.origin) > 1e-3)
    defined = (jnp.isfinite(climb.first_gradient) & ~runaway).all()
    if expanded is not None:
        # The sums may be too coarse for what they lead to: a tight cluster, far from the centre, found in one step.
        defined &= expanded.is_accurate(expanded.natural(reached), expectation.sums)
    reached = trees.select(defined, reached, chart.params(jnp.full_like(position, jnp.nan)))
    slope = hill.slope(climb.information, chart.origin, climb.first_gradient)
    correction = jnp.where(climb.stuck, 0, slope.ascent) - (position - chart.origin)
    return Update(
        params=reached,
        optimizer_state=optimizer_state,
        gradient=None if any(replaced) else climb.first_gradient,
        correction=0.0 if problem.optimizer is None else correction,
        slack=jnp.minimum(slope.gradient @ slope.ascent, climb.headroom),
        stuck=climb.stuck,
    )


def closed_form(problem: Problem, params: Params, expectation: Expectation) -> ClosedForm:
    """Apply the closed form to the leaves that are wholly free.

    It need not be the maximum if it ignores held entries or the model's `log_prior`. It is then only the start of
    an ascent on all parameters.
    """
    space, form = problem.space, problem.form
    touched, names = space.touched, space.touched_names
    # The latent's own parameters do not depend on the others, and a user's `maximize` may pass them through.
    own = trees.by_path(problem.model.latent.maximize(params, expectation.belief))
    returned = trees.by_path(form.maximize(params, expectation.stats, problem.summary, names))
    previous = trees.by_path(params)
    returned |= {path: new for path, new in own.items() if returned.get(path, previous[path]) is previous[path]}
    trees.spread(returned, params, "maximize")
    heeds_held = not isinstance(form, GeneralForm) or form.heeds_held

    leaves, replaced, doubtful = [], [], problem.model.log_prior is not None
    for (path, old), held, is_touched in zip(trees.by_path(params).items(), space.held, touched, strict=True):
        new = returned.get(path)
        if new is not None and jnp.size(new) != old.size:
            raise ValueError(
                f"maximize returned shape {jnp.shape(new)} for {trees.name('params', path)}, not its {old.shape}."
            )
        ignored = (
            new is not None
            and new is not old
            and is_touched
            and not ((heeds_held or path in own) and path[:1] and path[0] in names)
        )
        doubtful |= ignored or (is_touched and not held)
        replaced.append(new is not None and not is_touched)
        leaves.append(jnp.asarray(new, old.dtype).reshape(old.shape) if replaced[-1] else old)
    if problem.model.maximize is not None:
        leaves = [
            c.snap(leaf) if done else leaf for c, leaf, done in zip(space.constraints, leaves, replaced, strict=True)
        ]
    ascended = tuple(not held and (doubtful or not done) for held, done in zip(space.held, replaced, strict=True))
    return ClosedForm(jax.tree.unflatten(jax.tree.structure(params), leaves), tuple(replaced), ascended)


def plan(problem: Problem, params: Params) -> ClosedForm:
    """Return which leaves the closed form replaces and which are ascended, without computing anything."""
    sampled, plans = problem.on_sample(), []
    jax.eval_shape(lambda: plans.append(closed_form(sampled, params, expect(sampled, params, settled=True))[1:]))
    return ClosedForm(params, *plans[0])


def adapted(problem: Problem, params: Params) -> Problem:
    """Complete a problem with what only parameters can show."""
    return _with_implied_constraints(_without_idle_floors(problem, params), params)


def _without_idle_floors(problem: Problem, params: Params) -> Problem:
    """Lift the penalty from the components in which only held entries decide it, such as a held narrow spike."""
    space, (leaves, structure) = problem.space, jax.tree.flatten(params)
    penalty = problem.form.penalty(params, problem.summary) if any(space.touched) else None
    if penalty is None:
        return problem
    halved = [
        leaf if held else jnp.where(False if mask is None else mask, leaf, leaf / 2)
        for leaf, held, mask in zip(leaves, space.held, space.masks, strict=True)
    ]
    moved = problem.form.penalty(jax.tree.unflatten(structure, halved), problem.summary)
    return dataclasses.replace(problem, floored=~jnp.isclose(cast(Array, moved), penalty, atol=0))


def _with_implied_constraints(problem: Problem, params: Params) -> Problem:
    """Mark the results of a user's closed form that have no declared constraint."""
    space = problem.space
    if problem.model.maximize is None or Constraint() not in space.constraints:
        return problem
    pairs = zip(space.constraints, plan(problem, params).replaced, strict=True)
    constraints = tuple(Undeclared() if replaced and each == Constraint() else each for each, replaced in pairs)
    return dataclasses.replace(problem, space=dataclasses.replace(space, constraints=constraints))


def _as_maximum(hill: Hill, information: Array, position: Array) -> Array:
    """Give the end of an ascent the derivatives of the maximum of Q."""
    informed = information > jnp.finfo(position.dtype).tiny ** 0.4
    curvature = jnp.where(informed, information, 1)

    def residual(position: Array) -> Array:
        return jnp.where(informed, hill.gradient(position) / curvature, hill.chart.origin - position)

    def is_maximum() -> Array:
        slope = hill.slope(information, position, hill.gradient(position))
        return slope.gradient @ slope.ascent < 1e-4

    return linear.at_root(residual, position, jnp.sqrt(curvature), without_derivatives(is_maximum, True))
