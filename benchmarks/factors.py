"""Factor analysis: its data, its score, and the race to scikit-learn's likelihood."""

import numpy as np

from benchmarks.racing import median_seconds, take_turns
from benchmarks.report import Finding, duration
from benchmarks.tasks import Params, Task
from benchmarks.workers import Contender, Worker

# How far below scikit-learn's log-likelihood per row jaxem may stop.
_SLACK = 1e-6


def simulate(task: Task) -> np.ndarray:
    """Return rows with standard normal loadings, and noise deviations from 0.5 to 2."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(task.n, task.k)) @ rng.normal(size=(task.k, task.d))
    noise = rng.uniform(0.5, 2, task.d) * rng.normal(size=signal.shape)
    return (signal + noise).astype(np.float32)


def score(data: np.ndarray, params: Params) -> float:
    """Return the mean log-likelihood in float64."""
    loadings, residuals = params["loadings"].astype(float), data.astype(float) - params["mean"]
    covariance = loadings @ loadings.T + np.diag(params["noise_variances"])
    distance = np.trace(np.linalg.solve(covariance, residuals.T @ residuals)) / len(data)
    return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * covariance)[1])


def whole_fit(task: Task, repeats: int) -> Finding:
    """scikit-learn's time for a default fit, over that of a default fit of jaxem's that ends at least as high."""
    contenders = Contender("jaxem", "own_factors.fit", compiles=True), Contender("scikit-learn", "scikit_factors.fit")
    with Worker(contenders[0]) as ours, Worker(contenders[1]) as peer:
        ours.warm_up(task)
        peer.warm_up(task)
        samples = take_turns([ours, peer], repeats)
    data, (own_seconds, peer_seconds) = simulate(task), map(median_seconds, samples)
    own, other = (taken[0].params for taken in samples)
    reached, goal = score(data, own), score(data, other)
    note = f"jaxem reached {reached:.7f} in {own['steps']} steps, and scikit-learn {goal:.7f} in {other['steps']}."
    shortfall = "" if reached >= goal - _SLACK else "lower likelihood"
    against = f"scikit-learn, {duration(peer_seconds)}"
    return Finding(peer_seconds / own_seconds, duration(own_seconds), against, [note], shortfall)
