"""The inputs: odd sizes, one column or hundreds, two components or thousands, float64, and gaps."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks import factors
from benchmarks.chains import ChainTask
from benchmarks.state_space import StateSpaceTask
from benchmarks.tasks import Params, Task

# Those of a fit from a given start.
STEPS = 5
GAUSSIANS = ("full", "tied", "diag", "spherical")


@dataclass(frozen=True)
class Case:
    """A model with N rows, or with `sequences` of N steps, D columns and K components, states or factors.

    Attributes:
        gaps: whether half the entries are missing.
        default_fit: whether to time a fit with no arguments too. Not every peer finishes one.
        everything: whether to time the functions that no peer has.
        functions: if any are named, only these are timed.
    """

    model: str
    n: int
    d: int
    k: int
    sequences: int = 0
    dtype: str = "float32"
    gaps: bool = False
    default_fit: bool = False
    everything: bool = False
    functions: tuple[str, ...] = ()
    repeats: int = 3

    def __str__(self) -> str:
        sizes = f"{self.model}, {f'{self.sequences} × ' * bool(self.sequences)}{self.n:,}"
        sizes += f", {self.d}, {self.k}" * bool(self.d)
        return sizes + ", float64" * (self.dtype == "float64") + ", half missing" * self.gaps

    def tiny(self) -> "Case":
        """Return a case of the same kind that takes no time."""
        return replace(self, n=min(self.n, 400), d=min(self.d, 4), k=min(self.k, 2), sequences=min(self.sequences, 3))

    def data(self) -> Any:
        """Return the rows, or a batch of sequences."""
        data = factors.simulate(self._task).astype(self.dtype) if self.model == "factors" else self._task.data()
        if self.gaps:
            data = np.where(np.random.default_rng(1).random(data.shape) < 0.5, np.nan, data).astype(self.dtype)
        return data[0] if self.sequences == 1 else data

    def params(self) -> Params:
        """Return the parameters that fits start from, and that the other functions are asked at."""
        if self.model == "factors":
            loadings = np.random.default_rng(2).normal(size=(self.d, self.k))
            params = {"mean": np.zeros(self.d), "loadings": loadings, "noise_variances": np.linspace(1, 2, self.d)}
            return {name: value.astype(self.dtype) for name, value in params.items()}
        params = self._task.start()
        if self.model in ("tied", "spherical"):
            params["covariances"] = params["covariances"][0] if self.model == "tied" else params["covariances"][:, 0]
        return params

    @property
    def _task(self) -> Task:
        kind = {"HMM": ChainTask, "state space": StateSpaceTask}.get(self.model, Task)
        family = {"tied": "full", "spherical": "diag", "k-means": "kmeans"}.get(self.model, self.model.lower())
        return kind(family, self.n, self.d, self.k, separation=8, batch=self.sequences, dtype=self.dtype)


_UNMATCHED = [
    *("Student t", "negative binomial", "multinomial", "binomial", "exponential", "gamma", "linear regression"),
    *("logistic regression", "soft k-means", "HMM of mixtures", "driven autoregression", "probabilistic PCA"),
]

TABLES = {
    "gaussian": [
        Case("full", 307, 4, 3, default_fit=True),
        Case("full", 30_011, 10, 7, default_fit=True, everything=True),
        Case("full", 200_003, 1, 3, default_fit=True),
        Case("full", 300_007, 5, 2, default_fit=True),
        Case("full", 5_003, 500, 3),
        Case("tied", 30_011, 24, 12, default_fit=True),
        Case("diag", 5_003, 500, 10, default_fit=True),
        Case("spherical", 10_007, 2, 4096),
        Case("full", 30_011, 21, 9, dtype="float64", default_fit=True),
        Case("diag", 30_011, 10, 7, gaps=True, default_fit=True),
        Case("full", 30_011, 10, 7, gaps=True),
    ],
    "kmeans": [
        Case("k-means", 307, 4, 3, default_fit=True),
        Case("k-means", 100_003, 13, 37, default_fit=True),
        Case("k-means", 1_000_003, 1, 5, default_fit=True),
        Case("k-means", 500_009, 11, 2, default_fit=True),
        Case("k-means", 20_011, 500, 10, default_fit=True),
        Case("k-means", 50_021, 12, 4096),
        Case("k-means", 50_021, 50, 100, dtype="float64", default_fit=True),
        Case("k-means", 100_003, 13, 37, gaps=True, default_fit=True),
    ],
    "counts": [Case(family, 50_021, 23, 11) for family in ("Poisson", "Bernoulli", "categorical")],
    "factors": [
        Case("factors", 307, 9, 2, default_fit=True),
        Case("factors", 50_021, 37, 5, default_fit=True, everything=True),
        Case("factors", 5_003, 500, 20, default_fit=True),
        Case("factors", 50_021, 37, 5, dtype="float64", default_fit=True),
        Case("factors", 50_021, 37, 5, gaps=True, default_fit=True),
    ],
    "hmm": [
        Case("HMM", 307, 2, 3, sequences=1),
        Case("HMM", 1_501, 7, 11, sequences=37, default_fit=True, everything=True),
        Case("HMM", 300_007, 1, 2, sequences=1),
        Case("HMM", 30_011, 3, 23, sequences=1),
        Case("HMM", 3_001, 500, 5, sequences=3),
        Case("HMM", 1_009, 4, 512, sequences=1),
        Case("HMM", 1_501, 7, 11, sequences=37, dtype="float64"),
        Case("HMM", 1_501, 7, 11, sequences=37, gaps=True),
    ],
    "state-space": [
        Case("state space", 307, 3, 2, sequences=1),
        Case("state space", 501, 7, 3, sequences=37, everything=True),
        Case("state space", 20_011, 1, 2, sequences=1),
        Case("state space", 1_009, 500, 5, sequences=1),
        Case("state space", 503, 50, 40, sequences=3),
        Case("state space", 501, 7, 3, sequences=37, dtype="float64"),
        Case("state space", 20_011, 7, 3, sequences=1, gaps=True),
    ],
    # These take their data from the catalogue, and their parameters from a default fit.
    "unmatched": [Case(model, 20_011, 0, 0, default_fit=True) for model in _UNMATCHED],
}
