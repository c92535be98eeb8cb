"""The judge: how good fitted parameters are, in float64 NumPy and SciPy, whichever library found them."""

import functools
import math

import numpy as np
from scipy import special, stats

from benchmarks.tasks import Params, Task, member

_BLOCK = 16384


@functools.singledispatch
def score(task: Task, params: Params) -> float:
    """Return the log-likelihood per row, or minus the inertia per row. Invalid parameters get NaN."""
    params = {name: np.asarray(value, np.float64) for name, value in params.items()}
    try:
        with np.errstate(all="ignore"):
            if not task.batch:
                return _mean_score(task.family, task.data(), params)
            members = enumerate(task.data())
            return float(np.mean([_mean_score(task.family, x, member(params, i)) for i, x in members]))
    except (np.linalg.LinAlgError, ValueError):
        return math.nan


def agree(task: Task, first: float, second: float) -> bool:
    """Tell whether float32 rounding and the libraries' variance floors can explain the gap between scores."""
    # One near-tie broken the other way sets k-means on another path, even between scikit-learn's own algorithms.
    diverging = task.family == "kmeans" and task.steps > 2
    return math.isclose(first, second, rel_tol=1e-3 if diverging else 2e-5, abs_tol=2e-4)


def _mean_score(family: str, data: np.ndarray, params: Params) -> float:
    total = 0.0
    for first in range(0, len(data), _BLOCK):
        x = data[first : first + _BLOCK].astype(np.float64)
        if family == "kmeans":
            total -= _squared_distances(x, params["means"], np.ones_like(params["means"])).min(1).sum()
        else:
            joint = np.log(params["weights"]) + LOG_DENSITIES[family](x, params)
            total += special.logsumexp(joint, axis=1).sum()
    return float(total / len(data))


def _squared_distances(x: np.ndarray, means: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    return x**2 @ precisions.T - 2 * x @ (means * precisions).T + (means**2 * precisions).sum(1)


def _full(x: np.ndarray, params: Params) -> np.ndarray:
    components = zip(params["means"], params["covariances"], strict=True)
    return np.column_stack([stats.multivariate_normal.logpdf(x, *component) for component in components])


def _diag(x: np.ndarray, params: Params) -> np.ndarray:
    variances = params["covariances"]
    return -0.5 * (_squared_distances(x, params["means"], 1 / variances) + np.log(2 * np.pi * variances).sum(1))


def _location_scale(distribution: stats.rv_continuous, x: np.ndarray, params: Params) -> np.ndarray:
    return distribution.logpdf(x[:, None], params["means"], params["scales"]).sum(2)


def _poisson(x: np.ndarray, params: Params) -> np.ndarray:
    return x @ np.log(params["rates"]).T - params["rates"].sum(1) - special.gammaln(x + 1).sum(1, keepdims=True)


def _bernoulli(x: np.ndarray, params: Params) -> np.ndarray:
    return _categorical(x, {"probs": np.stack([1 - params["probs"], params["probs"]], axis=2)})


def _categorical(x: np.ndarray, params: Params) -> np.ndarray:
    return np.log(params["probs"])[:, np.arange(x.shape[1]), x.astype(int)].sum(2).T


LOG_DENSITIES = {
    "full": _full,
    "diag": _diag,
    "norm": functools.partial(_location_scale, stats.norm),
    "cauchy": functools.partial(_location_scale, stats.cauchy),
    "poisson": _poisson,
    "bernoulli": _bernoulli,
    "categorical": _categorical,
}
