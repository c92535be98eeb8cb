"""A fit called outside any transformation: the device loop runs in short stretches, so that Python can
show progress, call back, and answer Ctrl-C."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxem import trees
from jaxem.engine import paths
from jaxem.engine import search as searching
from jaxem.engine.checks import refuse_start
from jaxem.engine.compiling import compiled
from jaxem.engine.driver import RUNNING, Run
from jaxem.engine.expectation import ends_on_fast_path
from jaxem.engine.inference import row_evidence, total_evidence
from jaxem.engine.problem import Problem
from jaxem.engine.result import Callback, Progress, Result, Status
from jaxem.engine.search import Outcome, Search
from jaxem.engine.steering import Settings
from jaxem.form import Params

_STRETCH_SECONDS = 0.25
_QUIET_SECONDS = 2.0


def _conclude(problem: Problem, search: Search) -> tuple[Outcome, Result]:
    best = searching.winner(problem, search)
    result = searching.describe(problem, best, search.starts)
    return best, dataclasses.replace(result, fast_path=ends_on_fast_path(problem, result.params))


def _proceed(problem: Problem, settings: Settings, search: Search, budget: int) -> tuple[Search, Array | bool]:
    """Also say whether the fast path failed. The search may not show it, since a failed run gives way to the next."""
    if not paths.can_fail(problem):
        return searching.proceed(problem, settings, search, budget), False
    failed = jax.new_ref(jnp.array(False))

    def observe(problem: Problem, run: Run) -> None:
        failed[...] |= (run.status == Status.NOT_FINITE) | trees.has_nan(run.point.successor)

    return searching.proceed(problem, settings, search, budget, observe), failed[...]


@jax.jit
def _outward(problem: Problem, params: Params) -> Params:
    return problem.outward(params)


def run(
    problem: Problem,
    settings: Settings,
    search: Search,
    key: Array,
    callback: Callback | None,
    progress: bool | None,
) -> Result:
    """Run a search to its end."""
    with _Bar(settings, search.num_runs, progress) as bar:
        for attempt in range(searching.MAX_ESCAPES + 1):
            problem, search, stopped = _finish(problem, settings, search, callback, bar)
            best, result = compiled(_conclude, outermost=True)(problem, search)
            if (
                stopped
                or attempt == searching.MAX_ESCAPES
                or not searching.may_be_saddle(
                    *jax.device_get((result.status, result.duplicated, result.objective, search.floor))
                )
            ):
                break
            search = compiled(searching.escape, outermost=True)(problem, settings, search, best, key, attempt)

    history, log_likelihood, status = jax.device_get((result.history, result.log_likelihood, result.status))
    if not np.isfinite(history[0]):
        start = jax.tree.map(lambda leaf: leaf[0], search.starts)
        refuse_start(problem, start, row_evidence(problem, start))
    changes = {"history": jax.device_put(history[: int(settings.max_steps) + 1])}
    if np.isnan(log_likelihood):
        changes["log_likelihood"] = total_evidence(problem, result.params)
    if status == RUNNING:
        changes["status"] = jax.device_put(np.int32(Status.STOPPED))
    return dataclasses.replace(result, **changes)


def _finish(
    problem: Problem, settings: Settings, search: Search, callback: Callback | None, bar: "_Bar"
) -> tuple[Problem, Search, bool]:
    """Proceed until the search ends or the callback stops it; say whether it did. The problem may gain a fallback."""
    size = sum(leaf.size for leaf in jax.tree.leaves(search.run.candidate))
    # The first stretch is a guess from the work of a step. It lets a small fit finish in one.
    budget = int(np.clip(2e7 / (problem.rows.size * size), 1, 256))
    reported = None
    while True:
        budget = 1 if callback is not None else budget
        began = time.perf_counter()
        ahead, failed = compiled(_proceed, outermost=True, hot=problem.is_large)(problem, settings, search, budget)
        if failed:
            problem, budget = paths.guarded(problem), 1
            continue
        search, run = ahead, ahead.run
        status, steps, index, objective = jax.device_get((run.status, run.steps, search.number, run.point.objective))
        seconds = time.perf_counter() - began
        bar.show(int(index), int(steps), float(objective))
        if callback is not None and steps > 0 and reported != (reported := (int(index), int(steps))):
            answer = callback(Progress(int(steps), float(objective), _outward(problem, run.point.params)))
            if status == RUNNING and np.ndim(answer) == 0 and np.asarray(answer).dtype == bool and answer:
                return problem, search, True
        if status != RUNNING:
            return problem, search, False
        budget = int(np.clip(budget * _STRETCH_SECONDS / seconds, 1, 64 * budget))


class _Bar:
    """A progress bar that appears once the steps have taken a while; compilation does not count."""

    def __init__(self, settings: Settings, num_runs: int, progress: bool | None) -> None:
        self._steps_per_run, self._wanted = int(settings.max_steps), progress is not False
        total, delay = self._steps_per_run * num_runs, 0 if progress else _QUIET_SECONDS
        self._open = functools.partial(tqdm, total=total, desc="EM", unit="step", leave=bool(progress))
        self._delay, self._first_seen = delay, np.inf
        self._bar: tqdm | None = None

    def __enter__(self) -> "_Bar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, index: int, steps: int, objective: float) -> None:
        now, done = time.perf_counter(), index * self._steps_per_run + max(steps, 0)
        self._first_seen = min(self._first_seen, now)
        if self._bar is None and self._wanted and now - self._first_seen >= self._delay:
            self._bar = self._open(initial=done)
        if self._bar is not None:
            self._bar.set_postfix(objective=f"{objective:.7g}", refresh=False)
            self._bar.update(done - self._bar.n)
