"""Hidden Markov models with diagonal Gaussian emissions: their data, their score, and their queries."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import measures, scores
from benchmarks.report import Finding
from benchmarks.tasks import Params, Task
from benchmarks.workers import Contender, Failure


@dataclass(frozen=True)
class ChainTask(Task):
    """`batch` sequences of `n` steps. The state is drawn afresh at one step in ten."""

    def data(self) -> np.ndarray:
        return _simulate(self)[0].astype(self.dtype, copy=False)

    def start(self) -> Params:
        return {name: value.astype(np.float32).astype(self.dtype) for name, value in _simulate(self)[1].items()}


@functools.lru_cache(maxsize=1)
def _simulate(task: ChainTask) -> tuple[np.ndarray, Params]:
    rng, shape = np.random.default_rng(0), (task.batch, task.n)
    states = np.cumsum((rng.random(shape) < 0.1) * rng.integers(task.k, size=shape), axis=1) % task.k
    centres = rng.normal(size=(task.k, task.d)) * task.separation / np.sqrt(2 * task.d)
    start = {
        "initial": np.full(task.k, 1 / task.k),
        "transitions": 0.5 * np.eye(task.k) + 0.5 / task.k,
        "means": centres + rng.normal(size=centres.shape) / np.sqrt(task.d),
        "covariances": np.full_like(centres, 2),
    }
    return (centres[states] + rng.normal(size=(*shape, task.d))).astype(np.float32), start


@scores.score.register
def _(task: ChainTask, params: Params) -> float:
    params, data = {name: np.asarray(value, np.float64) for name, value in params.items()}, task.data()
    logs = scores.LOG_DENSITIES["diag"](data.reshape(-1, task.d).astype(np.float64), params)
    tops = logs.max(1, keepdims=True)
    predicted, totals = params["initial"], []
    for emissions in np.exp(logs - tops).reshape(task.batch, task.n, task.k).swapaxes(0, 1):
        joint = predicted * emissions
        totals.append(joint.sum(1, keepdims=True))
        predicted = joint / totals[-1] @ params["transitions"]
    return float(np.log(totals).mean() + tops.mean())


def query(function: str, task: Task, repeats: int) -> Finding:
    """hmmlearn's time for the most probable path, or for the smoothed posterior, over jaxem's."""
    contenders = measures.ours(f"own_hmm.{function}"), Contender("hmmlearn", f"hmmlearn.{function}")
    _, samples = measures.timed(replace(task, steps=0), contenders, repeats)
    own, peer = (taken[0].params["answer"].ravel() for taken in samples)
    differing = np.mean(np.abs(own - peer) > 1e-3)
    if not differing < 1e-4:
        raise Failure(f"the answers differ in {differing:.1e} of their entries")
    return measures.speedup(samples, "hmmlearn", [f"The answers differ in {differing:.1e} of their entries."])
