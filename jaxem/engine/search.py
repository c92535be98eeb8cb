"""The loop over steps and restarts, and the escape from a symmetric saddle."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import trees
from jaxem.engine import averaging, driver
from jaxem.engine.arguments import typed_key
from jaxem.engine.ascent import OptimizerState
from jaxem.engine.averaging import Average
from jaxem.engine.driver import RUNNING, Point, Run
from jaxem.engine.expectation import ends_on_fast_path
from jaxem.engine.paths import can_fail
from jaxem.engine.problem import Problem
from jaxem.engine.result import Result, Status
from jaxem.engine.scoring import scores_of
from jaxem.engine.starts import nth, perturb
from jaxem.engine.steering import Settings
from jaxem.form import Params, smallest_count
from jaxem.latents.monte_carlo import MonteCarlo
from jaxem.tracing import without_derivatives, written_out

Observer = Callable[[Problem, Run], None]

MAX_ESCAPES = 2


class Outcome(NamedTuple):
    """A finished run: the start that it came from, the estimated distance to the maximum, and any Monte Carlo error."""

    point: Point
    steps: Array
    status: Array
    history: Array
    number: Array
    distance: Array
    error: Array | None = None


class Search(NamedTuple):
    """The run in progress with its history, the best finished one, and the starts.

    `floor` is the objective of a saddle that the run is escaping from; its history does not go below that.
    """

    run: Run
    history: Array
    floor: Array
    number: Array
    best: Outcome
    starts: Params

    @property
    def num_runs(self) -> int:
        """The number of starts."""
        return len(jax.tree.leaves(self.starts)[0])


def begin(
    problem: Problem,
    settings: Settings,
    stacked: Params,
    optimizer_state: OptimizerState | None,
    capacity: int,
) -> Search:
    """Return a search from starts stacked on axis 0, with room for `capacity` entries of history."""
    run = driver.begin(problem, settings, problem.inward(nth(stacked, 0)), optimizer_state)
    history, index = jnp.full(capacity, jnp.nan, problem.rows.dtype), jnp.zeros((), jnp.int32)
    return Search(run, history, run.point.objective, index, outcome(run, history, index), stacked)


def proceed(
    problem: Problem, settings: Settings, search: Search, budget: Array | int, observe: Observer | None = None
) -> Search:
    """Take up to `budget` steps. The search is over when its run is no longer `RUNNING`, or `is_spoiled`."""

    def going(carry: tuple[Search, Array]) -> Array:
        search, budget = carry
        return (search.run.status == RUNNING) & (budget > 0) & ~is_spoiled(problem, search.run)

    def step(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        search, budget = carry
        run = driver.advance(problem, settings, search.run)
        if observe is not None:
            observe(problem, run)
        history = search.history.at[run.steps].set(jnp.maximum(run.point.objective, search.floor))
        return search._replace(run=run, history=history), budget - 1

    def finish_run(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        search, budget = lax.while_loop(going, step, carry)
        more = (search.run.status != RUNNING) & (search.number + 1 < search.num_runs) & ~is_spoiled(problem, search.run)
        return trees.select(more, _next_run(problem, settings, search), search), budget

    carry = (search, jnp.asarray(budget, jnp.int32))
    return lax.while_loop(going, step if search.num_runs == 1 else finish_run, carry)[0]


def is_spoiled(problem: Problem, run: Run) -> Array:
    """Tell whether the fast path has failed with no fallback, so that the last steps must be taken again."""
    if not can_fail(problem):
        return jnp.array(False)
    return (run.status == Status.NOT_FINITE) | trees.has_nan(run.point.successor)


def outcome(run: Run, history: Array, index: Array) -> Outcome:
    """Keep what matters of a finished run."""
    distance = jnp.zeros_like(run.point.objective) if run.course is None else run.course.distance
    error = run.course.error if isinstance(run.course, Average) else None
    return Outcome(run.point, run.steps, run.status, history, index, distance, error)


def winner(problem: Problem, search: Search) -> Outcome:
    """Return the better of the last run and the best before it. A tie goes to the earlier."""
    old, new = search.best, outcome(search.run, search.history, search.number)
    old_rank, new_rank = _rank(problem, old), _rank(problem, new)
    higher = new.point.objective > old.point.objective + 4 * jnp.maximum(old.point.noise, new.point.noise)
    escaping = jnp.isfinite(search.floor)
    better = jnp.where(escaping, higher & (new_rank >= 2), (new_rank > old_rank) | ((new_rank == old_rank) & higher))
    # An escape that ran out of steps leaves it open whether there is a way up.
    undecided = escaping & (new.status == Status.MAX_STEPS)
    return trees.select(better, new, old._replace(status=jnp.where(undecided, jnp.int32(Status.STALLED), old.status)))


def may_be_saddle(result: Result, floor: Array) -> Array:
    """Tell whether a search converged with identical components, at a point that it has not yet tried to leave."""
    return result.converged & result.duplicated.any() & (result.objective > floor)


def escape(
    problem: Problem, settings: Settings, search: Search, best: Outcome, key: Array, attempt: Array | int
) -> Search:
    """Reopen a search that converged with identical components, from a point nearby.

    EM never separates them, so only a run from a perturbed point can tell a saddle from a maximum.
    """
    nearby = perturb(problem, best.point.params, jax.random.fold_in(typed_key(key), attempt)[None])
    run = driver.begin(problem, settings, nth(nearby, 0), None)._replace(steps=best.steps)
    run = run._replace(status=jnp.where(best.steps < settings.max_steps, RUNNING, Status.MAX_STEPS).astype(jnp.int32))
    return Search(run, best.history, best.point.objective, search.number, best, search.starts)


@jax.jit
def describe(problem: Problem, best: Outcome, stacked: Params) -> Result:
    """Return the result of a search. Its log-likelihood is NaN if that takes another pass."""
    point = best.point
    emptied = point.counts <= jnp.maximum(smallest_count(point.counts.dtype), 1e-10 * point.counts.sum())
    moved = jnp.array([(leaf != 0).any() for leaf in jax.tree.leaves(problem.rows.origin)], bool).any()
    random = isinstance(problem.model.latent, MonteCarlo)
    params = problem.restore(point.params, nth(stacked, best.number))
    return Result(
        params=params,
        log_likelihood=jnp.where(moved | random, jnp.nan, point.log_likelihood),
        objective=point.objective,
        history=best.history,
        num_steps=best.steps,
        status=best.status,
        emptied=emptied & jnp.isfinite(point.objective),
        collapsed=_collapsed(problem, point) & ~emptied,
        duplicated=_duplicated(problem, point.params, ~emptied),
        fast_path=without_derivatives(lambda: ends_on_fast_path(problem, params), problem.guarded),
        approximate=jnp.asarray(problem.model.latent.approximate),
        optimizer_state=point.optimizer_state,
        monte_carlo_error=averaging.error_of(problem, best.error, point.params) if random else None,
    )


def _next_run(problem: Problem, settings: Settings, search: Search) -> Search:
    run = driver.begin(problem, settings, problem.inward(nth(search.starts, search.number + 1)), None)
    history = jnp.full_like(search.history, jnp.nan)
    return search._replace(run=run, history=history, number=search.number + 1, best=winner(problem, search))


def _collapsed(problem: Problem, point: Point) -> Array:
    collapsed = jnp.broadcast_to(problem.form.collapsed(point.params, problem.summary), point.counts.shape)
    return collapsed if problem.floored is None else collapsed & problem.floored


def _rank(problem: Problem, run: Outcome) -> Array:
    """Order runs by soundness: not begun, failed, collapsed or stalled, sound."""
    failed = (run.status == Status.NOT_FINITE) | (run.status == Status.DECREASED)
    flawed = (run.status == Status.STALLED) | (_collapsed(problem, run.point) & (run.point.counts > 0)).any()
    return jnp.where(
        jnp.isfinite(run.point.objective),
        jnp.where(failed, 1, jnp.where(flawed, 2, 3)),
        -(run.steps < 0).astype(int),
    )


def _duplicated(problem: Problem, params: Params, occupied: Array) -> Array:
    """Mark the components whose scores differ from another's by a constant, over a sample of the rows."""
    if problem.model.latent.hard or not problem.is_enumerated:
        return jnp.zeros_like(occupied)
    scores = scores_of(problem, params, problem.sample(512))
    # An impossible row gets a score of its own, so that it matches only where the other is impossible too.
    varied = -1e3 - jnp.arange(scores.shape[1], dtype=scores.dtype)[None]
    scores = jnp.where(scores > -1e20, scores, varied)
    # Sixteen sums stand for the rows. Regular signs would cancel the repeats in a sample of little data.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], scores.dtype), (1, scores.shape[1]))
    groups = ((scores - scores.mean(1, keepdims=True)) * signs).reshape(len(scores), 16, -1)
    # Fused into the next line, they would be summed anew for every pair.
    signatures = written_out(groups.sum(-1) / jnp.sqrt(scores.shape[1]))
    twins = ((signatures[:, None] - signatures[None]) ** 2).sum(-1) < 0.03**2
    return (twins & occupied[None] & ~jnp.eye(len(scores), dtype=bool)).any(1) & occupied
