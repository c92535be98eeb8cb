"""The kinds of measurement. Each takes a task and a number of repeats, and returns a `Finding`."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from benchmarks.racing import median_seconds, race, take_turns
from benchmarks.report import Finding, duration, megabytes
from benchmarks.scores import agree, score
from benchmarks.tasks import Params, Task
from benchmarks.workers import Contender, Failure, Sample, Worker

# How far below jaxem's log-likelihood per row scikit-learn may stop.
LIKELIHOOD_SLACK = 1e-6


def ours(function: str) -> Contender:
    return Contender("jaxem", function if "." in function else f"ours.{function}", compiles=True)


def per_step(function: str, peers: Sequence[Contender], task: Task, repeats: int) -> Finding:
    """The fastest peer's time for the same steps, over jaxem's."""
    standings = race(task, ours(function), peers, repeats)
    (fastest, seconds), *others = sorted(standings.peers.items(), key=lambda item: item[1])
    notes = [f"{task.steps} steps end at a score of {standings.score:.5f}."]
    notes += [f"{name} took {duration(each)} a step." for name, each in others]
    against = f"{fastest}, {duration(seconds)}"
    return Finding(seconds / standings.ours, duration(standings.ours), against, notes + standings.notes)


def overhead(function: str, built_in: str, task: Task, repeats: int) -> Finding:
    """The time for a user-written model's steps, over that for the built-in model's."""
    _, samples = timed(task, [ours(function), ours(built_in)], repeats)
    own, other = (median_seconds(taken) / task.steps for taken in samples)
    scores = [score(task, taken[0].params) for taken in samples]
    note = f"{task.steps} steps end at a score of {scores[0]:.5f}, and the built-in's at {scores[1]:.5f}."
    shortfall = "" if agree(task, *scores) else "another likelihood"
    return Finding(own / other, duration(own), f"the built-in, {duration(other)}", [note], shortfall)


def whole_kmeans(task: Task, repeats: int) -> Finding:
    """scikit-learn's time for a default fit over jaxem's, with a new seed for each repeat."""
    _, samples = timed(task, [ours("default"), Contender("scikit-learn", "scikit.default_kmeans")], repeats)
    own, peer = (statistics.mean(-score(task, sample.params) for sample in taken) for taken in samples)
    note = f"Mean inertia per row: jaxem {own:.5f}, scikit-learn {peer:.5f}."
    worse = not (own <= peer or np.isclose(own, peer, rtol=1e-6))
    return speedup(samples, "scikit-learn", [note], "worse inertia" if worse else "")


def whole_gaussian(task: Task, repeats: int) -> Finding:
    """scikit-learn's time to reach the likelihood of jaxem's default fit, over the time of that fit."""
    goal = score(task, _once("default", task)) - LIKELIHOOD_SLACK
    contenders = [ours("default"), Contender("scikit-learn", "scikit.gaussian_until_goal")]
    _, samples = timed(replace(task, goal=goal), contenders, repeats)
    own = min(score(task, sample.params) for sample in samples[0])
    peer = score(task, samples[1][0].params)
    own_steps, peer_steps = (statistics.median(int(sample.params["steps"]) for sample in taken) for taken in samples)
    notes = [f"jaxem reached {own:.7f} in {own_steps:.0f} steps, and scikit-learn {peer:.7f} in {peer_steps:.0f}."]
    if peer < goal - LIKELIHOOD_SLACK:
        notes.append("scikit-learn never got there, so the ratio is a lower bound.")
    return speedup(samples, "scikit-learn", notes, "" if own >= goal else "some seeds end lower")


def first_call(function: str, task: Task, repeats: int) -> Finding:
    """The seconds that the first fit of a process takes, compilation included and imports not."""
    runs = [timed(task, [ours(function)], 1) for _ in range(repeats)]
    cold = median_seconds([firsts[0] for firsts, _ in runs])
    warm = median_seconds([samples[0][0] for _, samples in runs])
    return Finding(cold, duration(cold), "", [f"The second call takes {duration(warm)}."])


def memory(function: str, task: Task, _repeats: int) -> Finding:
    """By how much the first fit of a process, compilation included, raises its peak resident memory."""
    (first,), ((second,),) = timed(task, [ours(function)], 1)
    note = f"The data take {megabytes(4 * task.n * task.d)}. A second call needs {megabytes(second.memory)}."
    return Finding(first.memory / 1e6, megabytes(first.memory), "", [note])


def gradient_overhead(task: Task, repeats: int) -> Finding:
    """The time for a loss of the fit and its implicit gradient, over that for the fit alone."""
    _, samples = timed(task, [ours("gradient"), ours("converged")], repeats)
    if not np.isfinite(samples[0][0].params["gradient"]).all():
        raise Failure("the gradient is not finite")
    both, alone = map(median_seconds, samples)
    note = f"The fit takes {samples[1][0].params['steps']} steps."
    return Finding(both / alone, duration(both), f"the fit alone, {duration(alone)}", [note])


def backpropagation(task: Task, repeats: int) -> Finding:
    """The time to backpropagate through a plain loop to the same maximum, over that of jaxem's gradient."""
    task = replace(task, steps=int(_once("unaccelerated", task)["steps"]))
    plain = Contender("plain JAX", "plain.gradient", compiles=True)
    firsts, samples = timed(task, [ours("gradient"), plain], repeats)
    own, peer = (first.params for first in firsts)
    error = np.linalg.norm(own["gradient"] - peer["gradient"]) / np.linalg.norm(peer["gradient"])
    if not (error < 0.02 and agree(task, score(task, own), score(task, peer))):
        raise Failure(f"the plain loop ends elsewhere: the gradients differ by {error:.1e} of their length")
    notes = [f"Plain EM converges in {task.steps} steps. The gradients' relative difference is {error:.1e}."]
    notes += [
        f"Beyond the data, {name} needs {megabytes(taken[0].memory)} warm, and {megabytes(first.memory)} "
        f"in the first call, which compiles and takes {duration(first.seconds)}."
        for name, first, taken in zip(["jaxem", plain.name], firsts, samples, strict=True)
    ]
    return speedup(samples, plain.name, notes)


def _once(function: str, task: Task) -> Params:
    with Worker(ours(function)) as worker:
        worker.prepare(task)
        return worker.call().params


def timed(task: Task, contenders: Sequence[Contender], repeats: int) -> tuple[list[Sample], list[list[Sample]]]:
    """Return the first call of each contender that compiles, and the timed calls of all."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(contender)) for contender in contenders]
        firsts = [worker.warm_up(task) for worker in workers]
        return [first for first in firsts if first is not None], take_turns(workers, repeats)


def speedup(samples: list[list[Sample]], peer: str, notes: list[str], shortfall: str = "") -> Finding:
    own, other = map(median_seconds, samples)
    return Finding(other / own, duration(own), f"{peer}, {duration(other)}", notes, shortfall)
