"""Timing jaxem against peers: trials weed out the wrong and the hopeless, and the rest take turns."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from benchmarks.scores import agree, score
from benchmarks.tasks import Task
from benchmarks.workers import Contender, Failure, Sample, TooCostly, Worker

_TRIAL_STEPS = 2
_TRIAL_TIMEOUT = 20.0
_RUN_TIMEOUT = 180.0
# A peer is hopeless if its trial is this many times the best peer's, and too long for that to be noise.
_HOPELESS_RATIO = 2.0
_HOPELESS_SECONDS = 1.0


class Standings(NamedTuple):
    """Median seconds per step of jaxem and of the peers that ended at its score, and notes on the others."""

    ours: float
    peers: dict[str, float]
    score: float
    notes: list[str]


def median_seconds(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def take_turns(workers: Sequence[Worker], repeats: int) -> list[list[Sample]]:
    """Call the workers in rounds, so that a drift in the machine's speed touches all alike."""
    rounds = [[worker.call() for worker in workers] for _ in range(repeats)]
    return [list(samples) for samples in zip(*rounds, strict=True)]


def race(task: Task, ours: Contender, peers: Sequence[Contender], repeats: int) -> Standings:
    """Time the same steps from the same start."""
    trial = replace(task, steps=_TRIAL_STEPS)
    with ExitStack() as stack:
        referee = _Referee(stack, ours, [trial, task])
        entries = (referee.qualify(referee.enter(peer), trial, _TRIAL_TIMEOUT) for peer in peers)
        trials = {worker: sample.seconds for worker, sample in filter(None, entries)}

        # The first round goes fastest first: only a peer that got the whole task right may rule out another.
        samples, best_trial = {referee.own: [referee.own.call()]}, math.inf
        for worker, seconds in sorted(trials.items(), key=lambda item: item[1]):
            if seconds > max(_HOPELESS_RATIO * best_trial, _HOPELESS_SECONDS):
                referee.dismiss(worker, f"took {1e3 * seconds / trial.steps:,.0f} ms a step in its trial")
            elif entry := referee.qualify(worker, task, _RUN_TIMEOUT):
                finisher, sample = entry
                samples[finisher] = [sample]
                best_trial = min(best_trial, trials.get(finisher, math.inf))

        running = list(samples)
        for _ in range(repeats - 1):
            for worker in list(running):
                try:
                    samples[worker].append(worker.call(_RUN_TIMEOUT))
                except Failure as failure:
                    if worker is referee.own:
                        raise
                    running.remove(worker)
                    referee.dismiss(worker, f"{failure} in a later round")

    times = {worker.contender.name: median_seconds(taken) / task.steps for worker, taken in samples.items()}
    own_time = times.pop(ours.name)
    if not times:
        raise Failure(f"no peer finished at jaxem's score. {' '.join(referee.notes)}")
    return Standings(own_time, times, referee.expected[task.steps], referee.notes)


class _Referee:
    """Knows jaxem's score after each stage of a race, and holds the peers to it."""

    def __init__(self, stack: ExitStack, ours: Contender, stages: Sequence[Task]) -> None:
        self._stack = stack
        self.notes: list[str] = []
        self.expected: dict[int, float] = {}
        self.own = self.enter(ours)
        for stage in stages:
            self.own.prepare(stage)
            self.expected[stage.steps] = score(stage, self.own.call().params)

    def enter(self, contender: Contender) -> Worker:
        return self._stack.enter_context(Worker(contender))

    def dismiss(self, worker: Worker, reason: str) -> None:
        worker.close()
        self.notes.append(f"{worker.contender.name} {reason}.")

    def qualify(self, worker: Worker, stage: Task, timeout: float) -> tuple[Worker, Sample] | None:
        """Return a call that got a stage right, and who made it: a wrong peer goes again in float64."""
        peer, expected = worker.contender, self.expected[stage.steps]
        try:
            worker.warm_up(stage, timeout)
            sample = worker.call(timeout)
            if not agree(stage, reached := score(stage, sample.params), expected):
                raise Failure(f"scored {reached:.5f}, not {expected:.5f},")
            return worker, sample
        except Failure as failure:
            self.dismiss(worker, f"{failure} on {stage.steps} steps")
            if isinstance(failure, TooCostly) or peer.dtype == "float64":
                return None
        precise = peer._replace(name=f"{peer.name} in float64", dtype="float64")
        return self.qualify(self.enter(precise), stage, timeout)
