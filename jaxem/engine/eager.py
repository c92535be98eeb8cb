"""A fit called outside any transformation: the device loop runs in short stretches, so that Python can
show progress, call back, and answer Ctrl-C."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from jaxem.archive import FilePath
from jaxem.engine import paths
from jaxem.engine import search as searching
from jaxem.engine.checkpoints import Checkpoints
from jaxem.engine.checks import refuse_start
from jaxem.engine.compiling import compiled
from jaxem.engine.driver import RUNNING
from jaxem.engine.inference import row_evidence, total_evidence
from jaxem.engine.problem import Problem
from jaxem.engine.result import Callback, Progress, Result, Status
from jaxem.engine.search import Search
from jaxem.engine.starts import nth
from jaxem.engine.steering import Settings
from jaxem.form import Params

_STRETCH_SECONDS = 0.25
_QUIET_SECONDS = 2.0
_FIRST_STEPS = 256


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
    job = _Job(problem, settings, search, key, stepwise=callback is not None)
    checkpoints = None if checkpoint is None else job.resume(checkpoint)
    stops = _asker(callback)
    with _Bar(settings, search.num_runs, progress) as bar:
        while True:
            job.stretch()
            bar.show(job.search)
            # A restart that has not taken its first step has no result.
            if checkpoints is not None and int(job.search.run.steps) >= 0:
                checkpoints.offer(job.search, job.escapes, job.result)
            if stops(job) or not (job.running or job.escape()):
                break
    result = job.result()
    if checkpoints is not None:
        checkpoints.offer(job.search, job.escapes, lambda: result, last=True)
    return result


def trace(problem: Problem, settings: Settings, search: Search) -> Iterator[jax.stages.Traced]:
    """Trace the programs that every run needs, from the shapes of a search."""
    yield _proceeding(problem).trace(problem, settings, search, 1)
    yield _concluding(problem).trace(problem, search, _is_first(search, 0))


class _Conclusion(NamedTuple):
    """A result with all pages of its history, and whether it may be a saddle."""

    result: Result
    doubtful: Array


class _Job:
    """A search in progress. Its problem may gain a fallback."""

    def __init__(self, problem: Problem, settings: Settings, search: Search, key: Array, *, stepwise: bool) -> None:
        self.problem, self.search, self.escapes = problem, search, 0
        self._settings, self._key, self._stepwise = settings, key, stepwise
        self._conclusion: _Conclusion | None = None
        self.running = True
        size = sum(leaf.size for leaf in jax.tree.leaves(search.run.candidate))
        # The first stretch is a guess from the work of a step. It lets a small fit finish in one.
        self._budget = 1 if stepwise else max(min(int(2e7 / (problem.rows.size * size)), _FIRST_STEPS), 1)

    def stretch(self) -> None:
        """Take some steps, and choose how many to take next."""
        began = time.perf_counter()
        budget = self._advance(self._budget)
        if budget == _FIRST_STEPS:
            # The fit is small and likely over, so the device need not wait to be asked for its result.
            self._conclude()
        self.running = int(self.search.run.status) == RUNNING
        # Processes that share the rows must stop at the same steps, which their clocks would not agree on.
        if self.running and not self._stepwise and jax.process_count() == 1:
            self._budget = int(np.clip(budget * _STRETCH_SECONDS / (time.perf_counter() - began), 1, 64 * budget))

    def resume(self, path: FilePath) -> Checkpoints:
        """Go on from the file, if there is one."""
        self._advance(1)
        point = self.search.run.point
        signature = point.objective, point.successor, self.search.starts, self._settings, self._key
        checkpoints = Checkpoints(path, signature)
        self.search, self.escapes = checkpoints.resume(self.search)
        return checkpoints

    def escape(self) -> bool:
        """Reopen the search if it may have ended at a saddle, and say whether it did."""
        if self.escapes == searching.MAX_ESCAPES or not self._conclude().doubtful:
            return False
        reopen = compiled(_escape, outermost=True, level=_level(self.problem, 0))
        self.search = reopen(self.problem, self._settings, self.search, self._key, self.escapes)
        self.escapes, self._conclusion = self.escapes + 1, None
        return True

    def result(self) -> Result:
        """Return the result so far, or say why there is none."""
        result = self._conclude().result
        if int(result.status) == Status.NOT_FINITE and not np.isfinite(np.asarray(result.history)[0]):
            start = nth(self.search.starts, 0)
            refuse_start(self.problem, start, row_evidence(self.problem, start))
        changes, length = {}, int(self._settings.max_steps) + 1
        if length != len(result.history):
            changes["history"] = jax.device_put(np.asarray(result.history)[:length])
        if math.isnan(result.log_likelihood):
            changes["log_likelihood"] = total_evidence(self.problem, result.params)
        if int(result.status) == RUNNING:
            changes["status"] = jax.device_put(np.int32(Status.STOPPED))
        return dataclasses.replace(result, **changes)

    def _advance(self, budget: int) -> int:
        """Take up to `budget` steps, or one if the fast path fails in them, and return the budget that held."""
        ahead, failed = _proceeding(self.problem)(self.problem, self._settings, self.search, budget)
        if failed:
            self.problem = paths.guarded(self.problem)
            return self._advance(1)
        self.search, self._conclusion = ahead, None
        return budget

    def _conclude(self) -> _Conclusion:
        if self._conclusion is None:
            first = _is_first(self.search, self.escapes)
            self._conclusion = _concluding(self.problem)(self.problem, self.search, first)
        return self._conclusion


def _asker(callback: Callback | None) -> Callable[[_Job], bool]:
    """Return a function that tells the callback of each step once, and says whether it stops the fit."""
    reported = None

    def stops(job: _Job) -> bool:
        nonlocal reported
        run = job.search.run
        if callback is None or int(run.steps) <= 0 or reported == (int(job.search.number), int(run.steps)):
            return False
        reported = int(job.search.number), int(run.steps)
        answer = callback(Progress(int(run.steps), float(run.point.objective), _outward(job.problem, run.point.params)))
        return job.running and np.ndim(answer) == 0 and np.asarray(answer).dtype == bool and bool(answer)

    return stops


def _level(problem: Problem, if_small: int) -> int | None:
    return None if problem.is_large else if_small


def _is_first(search: Search, escapes: int) -> bool:
    return search.num_runs == 1 and not escapes


def _proceeding(problem: Problem) -> Any:
    return compiled(_proceed, outermost=True, hot=problem.is_large, level=_level(problem, 1))


def _concluding(problem: Problem) -> Any:
    return compiled(_conclude, 2, outermost=True, level=_level(problem, 0))


def _proceed(problem: Problem, settings: Settings, search: Search, budget: int) -> tuple[Search, Array | None]:
    """Also say whether the fast path failed, if it can."""
    search = searching.proceed(problem, settings, search, budget)
    return search, searching.is_spoiled(problem, search.run) if paths.can_fail(problem) else None


def _conclude(problem: Problem, search: Search, first: bool) -> _Conclusion:
    """The `first` run has no other to be compared with."""
    best = searching.outcome(search.run, search.history, search.number) if first else searching.winner(problem, search)
    result = searching.describe(problem, best, search.starts)
    return _Conclusion(result, searching.may_be_saddle(result, search.floor))


def _escape(problem: Problem, settings: Settings, search: Search, key: Array, attempt: int) -> Search:
    return searching.escape(problem, settings, search, searching.winner(problem, search), key, attempt)


@jax.jit
def _outward(problem: Problem, params: Params) -> Params:
    return problem.outward(params)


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

    def show(self, search: Search) -> None:
        now = time.perf_counter()
        self._first_seen = min(self._first_seen, now)
        if not self._wanted or now - self._first_seen < self._delay:
            return
        done = int(search.number) * self._steps_per_run + max(int(search.run.steps), 0)
        if self._bar is None:
            self._bar = self._open(initial=done)
        self._bar.set_postfix(objective=f"{float(search.run.point.objective):.7g}", refresh=False)
        self._bar.update(done - self._bar.n)
