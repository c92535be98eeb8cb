"""Linear Gaussian state space models: their data and their score."""

import functools
from dataclasses import dataclass

import numpy as np

from benchmarks import scores
from benchmarks.tasks import Params, Task


@dataclass(frozen=True)
class StateSpaceTask(Task):
    """`batch` sequences of `n` steps, from `k` states that turn and decay. The start knows nothing of them."""

    def data(self) -> np.ndarray:
        return _simulate(self)[0].astype(self.dtype, copy=False)

    def start(self) -> Params:
        return {name: value.astype(np.float32).astype(self.dtype) for name, value in _simulate(self)[1].items()}


@functools.lru_cache(maxsize=1)
def _simulate(task: StateSpaceTask) -> tuple[np.ndarray, Params]:
    rng, k, d = np.random.default_rng(0), task.k, task.d
    dynamics, states = 0.95 * np.linalg.qr(rng.normal(size=(k, k)))[0], rng.normal(size=(task.batch, task.n, k))
    for t in range(1, task.n):
        states[:, t] += states[:, t - 1] @ dynamics.T
    data = states @ rng.normal(size=(k, d)) / np.sqrt(4 * k) + rng.normal(size=(task.batch, task.n, d))
    start = {
        "initial_mean": np.zeros(k),
        "initial_covariance": np.eye(k),
        "dynamics": 0.5 * np.eye(k),
        "dynamics_bias": np.zeros(k),
        "dynamics_covariance": np.eye(k),
        "emission": rng.normal(size=(d, k)) / np.sqrt(k),
        "emission_bias": np.zeros(d),
        "emission_covariance": np.eye(d),
    }
    return data.astype(np.float32), start


@scores.score.register
def _(task: StateSpaceTask, params: Params) -> float:
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    dynamics, emission, total = params["dynamics"], params["emission"], 0.0
    means, covariance = params["initial_mean"], params["initial_covariance"]
    for y in task.data().swapaxes(0, 1):
        errors = y - means @ emission.T - params["emission_bias"]
        precision = np.linalg.inv(emission @ covariance @ emission.T + params["emission_covariance"])
        total += np.linalg.slogdet(precision / (2 * np.pi))[1] - (errors @ precision * errors).sum(1).mean()
        gain = covariance @ emission.T @ precision
        means = (means + errors @ gain.T) @ dynamics.T + params["dynamics_bias"]
        covariance = dynamics @ (covariance - gain @ emission @ covariance) @ dynamics.T
        covariance = (covariance + covariance.T) / 2 + params["dynamics_covariance"]
    return float(total / (2 * task.n))
