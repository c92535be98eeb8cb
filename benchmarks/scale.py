"""Streams, two devices, online EM, and growth with the number of rows."""

import functools
from dataclasses import replace

import numpy as np

from benchmarks import measures
from benchmarks.racing import median_seconds
from benchmarks.report import Finding, duration, megabytes
from benchmarks.scores import score
from benchmarks.tasks import Task
from benchmarks.workers import Contender, Failure, Sample, Worker


def _own(entry: str) -> Contender:
    return Contender("jaxem", entry, compiles=True)


@functools.cache
def _stream_and_memory(task: Task) -> tuple[Sample, Sample, Sample]:
    """Return the stream's first call and its second, and a second call in memory. Each is long enough by itself."""
    (first, _), ((streamed,), (held,)) = measures.timed(
        task, [_own("own_scale.from_file"), _own("own_scale.from_memory")], 1
    )
    _require_agreement(streamed, held)
    return first, streamed, held


def stream_rate(task: Task, _repeats: int) -> Finding:
    """The time of a fit in memory over that of the same fit of a file."""
    _, streamed, held = _stream_and_memory(task)
    note = f"Whole fits of {task.steps} steps, the survey of the data included. The system may have cached the file."
    return Finding(
        held.seconds / streamed.seconds, duration(streamed.seconds), f"in memory, {duration(held.seconds)}", [note]
    )


def stream_memory(task: Task, _repeats: int) -> Finding:
    """The peak resident memory of the whole process, compilation included."""
    peak = max(float(sample.params["resident"]) + sample.memory for sample in _stream_and_memory(task)[:2])
    return Finding(peak / 1e6, megabytes(peak), "", [f"The data take {megabytes(4 * task.n * task.d)}."])


def two_devices(task: Task, repeats: int) -> Finding:
    """The time of a fit on one CPU device over that on two."""
    _, samples = measures.timed(task, [_own("own_scale.two_devices"), _own("ours.textbook")], repeats)
    _require_agreement(samples[0][0], samples[1][0])
    return measures.speedup(samples, "one device", [])


def online(task: Task, _repeats: int) -> Finding:
    """By how many thousandths of a nat a row two passes of online EM end below a full fit from the same start."""
    calls = []
    for entry in ("own_scale.online", "ours.from_start"):
        with Worker(_own(entry)) as worker:
            worker.prepare(task)
            calls.append(worker.call())
    own, full = (score(task, call.params) for call in calls)
    note = f"The scores are {own:.6f} and {full:.6f}. The times include compilation."
    return Finding(1e3 * (full - own), duration(calls[0].seconds), f"a full fit, {duration(calls[1].seconds)}", [note])


def growth(entry: str, task: Task, repeats: int) -> Finding:
    """The time of a fit of ten times the rows over that of this one. A note gives the memory."""
    (small, (few,)), (large, (many,)) = (
        measures.timed(each, [_own(entry)], repeats) for each in (task, replace(task, n=10 * task.n))
    )
    before, after = small[0].memory, large[0].memory
    note = f"Beyond the data, the first call needs {megabytes(before)}, and with ten times the rows {megabytes(after)}."
    ratio, against = median_seconds(many) / median_seconds(few), f"a tenth of the rows, {duration(median_seconds(few))}"
    return Finding(ratio, duration(median_seconds(many)), against, [note], "memory" if after > 12 * before else "")


def _require_agreement(own: Sample, other: Sample) -> None:
    if not np.allclose(own.params["means"], other.params["means"], atol=1e-3):
        raise Failure("the two fits end at different means")
