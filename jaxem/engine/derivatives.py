"""A fit inside JAX's transformations: one program, with the derivatives that `tol` asks for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.engine import driver, linear
from jaxem.engine import search as searching
from jaxem.engine.driver import RUNNING, Run
from jaxem.engine.expectation import expect
from jaxem.engine.implicit import at_maximum
from jaxem.engine.inference import total_evidence
from jaxem.engine.problem import Problem
from jaxem.engine.result import Callback, Progress, Result, Status
from jaxem.engine.search import Observer, Outcome, Search
from jaxem.engine.starts import nth
from jaxem.engine.steering import Settings
from jaxem.tracing import differentiated_as, full_precision, shortcut, without_derivatives

# Farther than this from the maximum, its derivative is not that of the parameters returned.
_NEAR = 1e-2


@functools.partial(jax.jit, static_argnames="callback")
@full_precision
def run(problem: Problem, settings: Settings, search: Search, key: Array, callback: Callback | None) -> Result:
    """Run a search to its end."""
    observe = None if callback is None else functools.partial(_report, callback)
    if settings.textbook:
        result = _through_steps(problem, settings, search, observe)
    else:
        result = _at_the_maximum(problem, settings, search, key, observe)
    # Only a pass of its own takes the floor's penalty out of the derivative.
    exact = functools.partial(total_evidence, problem, result.params)
    known = lax.stop_gradient(result.log_likelihood)
    value = shortcut(~jnp.isnan(known), lambda: known, lambda: without_derivatives(exact))
    return dataclasses.replace(result, log_likelihood=differentiated_as(value, exact()))


def _through_steps(problem: Problem, settings: Settings, search: Search, observe: Observer | None) -> Result:
    """Scan over the steps. Each is recomputed on the way back, so only the parameters are stored."""
    run, index = search.run, search.number
    if search.num_runs > 1:
        index = without_derivatives(lambda: _finish(problem, settings, search, observe)[1].number)
        start = nth(search.starts, index)
        run = trees.select(index == 0, run, driver.begin(problem, settings, problem.inward(start), None))
        observe = None
    settings = dataclasses.replace(settings, differentiable=True)

    def step(run: Run, _: None) -> tuple[Run, Array]:
        advanced = jax.checkpoint(driver.advance, prevent_cse=False)(problem, settings, run)
        run = trees.select(run.status == RUNNING, advanced, run)
        if observe is not None:
            observe(problem, run)
        return run, run.point.objective

    run, history = lax.scan(step, run, length=len(search.history))
    history = jnp.where(jnp.arange(len(history)) <= run.steps, history, jnp.nan)
    return searching.describe(problem, searching.outcome(run, history, index), search.starts)


def _at_the_maximum(
    problem: Problem, settings: Settings, search: Search, key: Array, observe: Observer | None
) -> Result:
    """Find the maximum with no derivatives, then give it those of the equation that it solves."""
    best, result = without_derivatives(lambda: _find_maximum(problem, settings, search, key, observe))
    start = nth(search.starts, best.number)
    valid = (best.status == Status.CONVERGED) & (best.distance < _NEAR)
    params = at_maximum(problem, best.point.params, problem.inward(start), valid)
    objective = differentiated_as(result.objective, expect(problem, params, settled=True).objective)
    last = jnp.arange(len(result.history)) == best.steps
    source = sum((leaf.sum().astype(objective.dtype) for leaf in jax.tree.leaves(start)), objective)
    history = jnp.where(last, objective, linear.without_derivative(result.history, source))
    return dataclasses.replace(
        result,
        params=differentiated_as(result.params, problem.outward(params)),
        objective=objective,
        history=history,
    )


def _find_maximum(
    problem: Problem, settings: Settings, search: Search, key: Array, observe: Observer | None
) -> tuple[Outcome, Result]:
    def attempt(
        carry: tuple[Search, Outcome, Result, Array, Array],
    ) -> tuple[Search, Outcome, Result, Array, Array]:
        search, _, _, count, _ = carry
        search, best = _finish(problem, settings, search, observe)
        result = searching.describe(problem, best, search.starts)
        again = searching.may_be_saddle(result, search.floor)
        again &= count < searching.MAX_ESCAPES
        reopened = functools.partial(searching.escape, problem, settings, search, best, key, count)
        return shortcut(~again, lambda: search, reopened), best, result, count + 1, again

    blank = trees.zeros_like(searching.describe.eval_shape(problem, search.best, search.starts))
    carry = (search, search.best, blank, jnp.zeros((), jnp.int32), jnp.array(True))
    return lax.while_loop(lambda carry: carry[4], attempt, carry)[1:3]


def _finish(problem: Problem, settings: Settings, search: Search, observe: Observer | None) -> tuple[Search, Outcome]:
    search = searching.proceed(problem, settings, search, jnp.iinfo(jnp.int32).max, observe)
    return search, searching.winner(problem, search)


def _report(callback: Callback, problem: Problem, run: Run) -> None:
    def tell(step: Array, objective: Array, params: object) -> None:
        if step > 0:
            callback(Progress(int(step), float(objective), params))

    jax.debug.callback(tell, *lax.stop_gradient((run.steps, run.point.objective, problem.outward(run.point.params))))
