"""Timing one library's calls for one case, inside that library's process."""

import functools
import statistics
import textwrap
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tasks import Params, Run
from benchmarks.width.cases import Case

_ENTRIES_COMPARED = 4096
# Quick calls are repeated for this long, and slow ones no longer than that.
_LEAST_SECONDS, _MOST_SECONDS = 0.1, 1.0


class Call(NamedTuple):
    """What is timed, and how to turn its result into numbers that another library's can be compared with."""

    run: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda result: result


Calls = dict[str, Call]


def timed(calls_of: Callable[[Case], Calls]) -> Callable[[Case], Run]:
    """Make a contender. It returns, for each call, the first time, the median warm time, and part of the answer;
    or else the error.
    """

    @functools.wraps(calls_of)
    def contender(case: Case) -> Run:
        calls = calls_of(case)
        names = [name for name in calls if name != "default fit" or case.default_fit]

        def run() -> Params:
            found = {}
            for name in (name for name in names if name in (case.functions or names)):
                try:
                    found[name] = _time(calls[name], case.repeats)
                except Exception as error:
                    found[name] = np.array(f"{type(error).__name__} ({textwrap.shorten(str(error), 80)})")
            return found

        return run

    return contender


def _time(call: Call, repeats: int) -> np.ndarray:
    def once() -> tuple[float, Any]:
        began, result = time.perf_counter(), call.run()
        return time.perf_counter() - began, result

    (first, result), warm = once(), []
    while sum(warm) < _LEAST_SECONDS or (len(warm) < repeats and sum(warm) < _MOST_SECONDS):
        warm.append(once()[0])
    answer = np.asarray(call.answer(result), float).ravel()
    return np.r_[first, statistics.median(warm), answer[:: max(len(answer) // _ENTRIES_COMPARED, 1)]]


def unchecked(run: Callable[[], Any]) -> Call:
    """Return a call whose result is random, or has no peer."""
    return Call(run, lambda _: [])
