"""What is fitted. A task is a recipe, from which every process makes the same data and the same start."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.spatial import distance

Params = dict[str, Any]
Run = Callable[[], Params]

NUM_CATEGORIES = 8
# The gradient M-step of the user-written models. At this rate every update raises Q, so none is refused.
LEARNING_RATE = 0.003
UPDATES = 10


@dataclass(frozen=True)
class Task:
    """A fit of K components to N rows of D columns.

    Attributes:
        family: a key of `_SIMULATORS`. "norm" and "cauchy" are user-written location-scale mixtures.
        steps: how many textbook steps to take, for contenders that do not stop by themselves.
        separation: the typical distance between two centres, in standard deviations of a cluster.
        batch: if not zero, the number of independent data sets, on a new leading axis.
        dtype: the precision in which the contender computes. The data are float32 numbers either way.
        goal: the score to reach, for contenders that run until they do.
    """

    family: str
    n: int
    d: int
    k: int
    steps: int = field(default=20, compare=False)
    separation: float = 5.0
    batch: int = 0
    dtype: str = field(default="float32", compare=False)
    goal: float = field(default=np.inf, compare=False)

    def __str__(self) -> str:
        return f"{f'{self.batch} × ' if self.batch else ''}{self.family}, {self.n:,}, {self.d}, {self.k}"

    def tiny(self) -> "Task":
        """Return a task of the same kind that takes no time."""
        n, d, k = min(self.n, 4000), min(self.d, 3), min(self.k, 4)
        return replace(self, n=n, d=d, k=k, steps=min(self.steps, 4), batch=min(self.batch, 4))

    def data(self) -> np.ndarray:
        """Return the rows: floats of the task's dtype, or integer categories."""
        data = _simulate(self)[0]
        return data.astype(self.dtype, copy=False) if data.dtype.kind == "f" else data

    def start(self) -> Params:
        """Return a fresh copy of the starting parameters."""
        return {name: value.astype(np.float32).astype(self.dtype) for name, value in _simulate(self)[1].items()}


def member(params: Params, index: int) -> Params:
    """Return the parameters of one data set of a batch."""
    return {name: value[index] for name, value in params.items()}


def stacked(members: list[Params]) -> Params:
    """Return the parameters of a batch."""
    return {name: np.stack([params[name] for params in members]) for name in members[0]}


@functools.lru_cache(maxsize=1)
def _simulate(task: Task) -> tuple[np.ndarray, Params]:
    rng = np.random.default_rng(0)

    def draw() -> tuple[np.ndarray, Params]:
        data, start = _SIMULATORS[task.family](task, rng, rng.integers(task.k, size=task.n))
        return data, start if task.family == "kmeans" else {"weights": np.full(task.k, 1 / task.k), **start}

    if not task.batch:
        return draw()
    data, starts = zip(*(draw() for _ in range(task.batch)), strict=True)
    return np.stack(data), stacked(list(starts))


def _clusters(task: Task, rng: np.random.Generator, z: np.ndarray) -> tuple[np.ndarray, Params]:
    centres = rng.normal(size=(task.k, task.d))
    centres *= task.separation / distance.pdist(centres).mean()
    data = rng.standard_normal((task.n, task.d), np.float32)
    for component, centre in enumerate(centres):
        root = np.diag(rng.uniform(0.8, 1.2, task.d))
        if task.family == "full":
            root += rng.normal(size=root.shape) * 0.2 / np.sqrt(task.d)
        rows = np.flatnonzero(z == component)
        data[rows] = centre + data[rows] @ root

    if task.family == "kmeans":
        return data, {"means": data[: task.k]}
    # Near enough to the truth that no component collapses, which each library would handle in its own way.
    means = centres + rng.normal(size=centres.shape) / np.sqrt(task.d)
    if task.family == "full":
        return data, {"means": means, "covariances": np.tile(2 * np.eye(task.d), (task.k, 1, 1))}
    return data, {
        "means": means,
        "covariances" if task.family == "diag" else "scales": np.full_like(means, 2),
    }


def _poisson(task: Task, rng: np.random.Generator, z: np.ndarray) -> tuple[np.ndarray, Params]:
    truth, start = rng.uniform(2, 8, (2, task.k, task.d))
    return rng.poisson(truth[z]).astype(np.float32), {"rates": start}


def _bernoulli(task: Task, rng: np.random.Generator, z: np.ndarray) -> tuple[np.ndarray, Params]:
    truth, start = rng.uniform(0.1, 0.9, (2, task.k, task.d))
    return rng.binomial(1, truth[z]).astype(np.float32), {"probs": start}


def _categorical(task: Task, rng: np.random.Generator, z: np.ndarray) -> tuple[np.ndarray, Params]:
    truth, start = rng.dirichlet(np.full(NUM_CATEGORIES, 3.0), (2, task.k, task.d))
    thresholds = truth.cumsum(2)[z, :, :-1]
    return (rng.random((task.n, task.d, 1)) > thresholds).sum(2, dtype=np.int32), {"probs": start}


_SIMULATORS = {
    **dict.fromkeys(["full", "diag", "kmeans", "norm", "cauchy"], _clusters),
    "poisson": _poisson,
    "bernoulli": _bernoulli,
    "categorical": _categorical,
}
