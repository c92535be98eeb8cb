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
from jaxem.archive import FilePath
from jaxem.engine import paths
from jaxem.engine import search as searching
from jaxem.engine.checkpoints import Checkpoints
from jaxem.engine.checks import refuse_start
from jaxem.engine.compiling import compiled
from jaxem.engine.driver import RUNNING, Run
from jaxem.engine.expectation import ends_on_fast_path
from jaxem.engine.inference import row_evidence, total_evidence
from jaxem.engine.problem import Problem
from jaxem.engine.result import Callback, Progress, Result, Status
from jaxem.engine.search import Search
from jaxem.engine.steering import Settings
from jaxem.form import Params

_STRETCH_SECONDS = 0.25
_QUIET_SECONDS = 2.0


def _conclude(problem: Problem, search: Search) -> Result:
    result = searching.describe(problem, searching.winner(problem, search), search.starts)
    return dataclasses.replace(result, fast_path=ends_on_fast_path(problem, result.params))


def _escape(problem: Problem, settings: Settings, search: Search, key: Array, attempt: int) -> Search:
    return searching.escape(problem, settings, search, searching.winner(problem, search), key, attempt)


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
    checkpoint: FilePath | None,
) -> Result:
    """Run a search to its end."""
    escapes, checkpoints, reported = 0, None, None
    if checkpoint is not None:
        problem, search, _ = _stretch(problem, settings, search, 1)
        point = search.run.point
        checkpoints = Checkpoints(checkpoint, (point.objective, point.successor, search.starts, settings, key))
        search, escapes = checkpoints.resume(search)
    size = sum(leaf.size for leaf in jax.tree.leaves(search.run.candidate))
    # The first stretch is a guess from the work of a step. It lets a small fit finish in one.
    budget = int(np.clip(2e7 / (problem.rows.size * size), 1, 256))

    with _Bar(settings, search.num_runs, progress) as bar:
        while True:
            problem, search, budget = _stretch(problem, settings, search, budget if callback is None else 1)
            run = search.run
            status, steps, index, objective = jax.device_get(
                (run.status, run.steps, search.number, run.point.objective)
            )
            bar.show(int(index), int(steps), float(objective))
            # A restart that has not taken its first step has no result.
            if checkpoints is not None and steps >= 0:
                checkpoints.offer(search, escapes, functools.partial(_result, problem, settings, search))
            if callback is not None and steps > 0 and reported != (reported := (int(index), int(steps))):
                answer = callback(Progress(int(steps), float(objective), _outward(problem, run.point.params)))
                if status == RUNNING and np.ndim(answer) == 0 and np.asarray(answer).dtype == bool and answer:
                    result = _result(problem, settings, search)
                    break
            if status == RUNNING:
                continue
            result = _result(problem, settings, search)
            ending = jax.device_get((result.status, result.duplicated, result.objective, search.floor))
            if escapes == searching.MAX_ESCAPES or not searching.may_be_saddle(*ending):
                break
            search, escapes = compiled(_escape, outermost=True)(problem, settings, search, key, escapes), escapes + 1

    if checkpoints is not None:
        checkpoints.offer(search, escapes, lambda: result, last=True)
    return result


def _stretch(problem: Problem, settings: Settings, search: Search, budget: int) -> tuple[Problem, Search, int]:
    """Take up to `budget` steps, and choose the next budget. The problem may gain a fallback."""
    began = time.perf_counter()
    ahead, failed = compiled(_proceed, outermost=True, hot=problem.is_large)(problem, settings, search, budget)
    if failed:
        return _stretch(paths.guarded(problem), settings, search, 1)
    # Processes that share the rows must stop at the same steps, which their clocks would not agree on.
    seconds = _STRETCH_SECONDS if jax.process_count() > 1 else time.perf_counter() - began
    return problem, ahead, int(np.clip(budget * _STRETCH_SECONDS / seconds, 1, 64 * budget))


def _result(problem: Problem, settings: Settings, search: Search) -> Result:
    """Return the result so far, or say why there is none."""
    result = compiled(_conclude, outermost=True)(problem, search)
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
