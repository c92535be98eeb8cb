"""The two-parameter logistic item response model: its data, its score, and the race to girth's likelihood."""

import numpy as np
from scipy import special

from benchmarks.racing import median_seconds
from benchmarks.report import Finding, duration
from benchmarks.tasks import Params, Task
from benchmarks.workers import Contender, Worker

# How far below girth's log-likelihood per person jaxem may stop.
_SLACK = 1e-6


def simulate(task: Task) -> np.ndarray:
    """Return right and wrong answers, with discriminations from 0.5 to 2 and standard normal difficulties."""
    rng = np.random.default_rng(0)
    logits = rng.uniform(0.5, 2, task.d) * (rng.normal(size=(task.n, 1)) - rng.normal(size=task.d))
    return rng.random(logits.shape) < special.expit(logits)


def score(answers: np.ndarray, params: Params) -> float:
    """Return the mean log-likelihood in float64, on a fine grid."""
    grid, spacing = np.linspace(-8, 8, 161, retstep=True)
    logits = params["discrimination"] * (grid[:, None] - params["difficulty"])
    joint = answers @ logits.T - np.logaddexp(0, logits).sum(1) - grid**2 / 2
    return special.logsumexp(joint, axis=1).mean() + np.log(spacing / np.sqrt(2 * np.pi))


def whole_fit(task: Task, repeats: int) -> Finding:
    """girth's time for a default fit, over that of a default fit of jaxem's that ends at least as high."""
    with Worker(Contender("jaxem", "own_items.fit", compiles=True)) as ours:
        ours.warm_up(task)
        own = [ours.call() for _ in range(repeats)]
    # It takes so long that once is enough.
    with Worker(Contender("girth", "girth.fit")) as worker:
        worker.warm_up(task)
        peer = worker.call()
    answers, seconds = simulate(task), median_seconds(own)
    reached, goal = score(answers, own[0].params), score(answers, peer.params)
    note = f"jaxem reached {reached:.7f} in {own[0].params['steps']} steps, and girth {goal:.7f}."
    shortfall = "" if reached >= goal - _SLACK else "lower likelihood"
    return Finding(peer.seconds / seconds, duration(seconds), f"girth, {duration(peer.seconds)}", [note], shortfall)
