"""scikit-learn. A complete start spares it its own. It computes in the precision of that start."""

import itertools

import numpy as np
import sklearn
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from benchmarks.scores import score
from benchmarks.tasks import Params, Run, Task, member, stacked

_MOST_STEPS = 2000

sklearn.set_config(assume_finite=True, skip_parameter_validation=True)


def gaussian(task: Task) -> Run:
    data, mixture = task.data(), _started(task, task.start())
    return lambda: _outcome(mixture.fit(data))


def gaussian_loop(task: Task) -> Run:
    start = task.start()
    fits = [(_started(task, member(start, index)), data) for index, data in enumerate(task.data())]
    return lambda: stacked([_outcome(mixture.fit(data)) for mixture, data in fits])


def gaussian_until_goal(task: Task) -> Run:
    """A fit from scikit-learn's own start, which an untimed search has told when to stop."""
    data, steps = task.data(), 0
    mixture = GaussianMixture(task.k, covariance_type=task.family, tol=0, random_state=0, warm_start=True)
    while steps < _MOST_STEPS:
        stride = max(1, steps // 20)
        if score(task, _outcome(mixture.set_params(max_iter=stride).fit(data))) >= task.goal:
            break
        steps += stride
    # The goal fell somewhere in the last stride. The peer gets the benefit of the doubt.
    mixture.set_params(max_iter=steps + 1, warm_start=False)
    return lambda: _outcome(mixture.fit(data))


def lloyd(task: Task, algorithm: str = "lloyd") -> Run:
    data = task.data()
    kmeans = KMeans(task.k, init=task.start()["means"], n_init=1, max_iter=task.steps, tol=0, algorithm=algorithm)

    def run() -> Params:
        if kmeans.fit(data).n_iter_ != task.steps:
            raise RuntimeError(f"it converged after only {kmeans.n_iter_} steps")
        return {"means": kmeans.cluster_centers_}

    return run


def elkan(task: Task) -> Run:
    return lloyd(task, "elkan")


def default_kmeans(task: Task) -> Run:
    data, seeds = task.data(), itertools.count()
    return lambda: {"means": KMeans(task.k, random_state=next(seeds)).fit(data).cluster_centers_}


def _started(task: Task, start: Params) -> GaussianMixture:
    covariances = start["covariances"]
    return GaussianMixture(
        task.k,
        covariance_type=task.family,
        tol=0,
        max_iter=task.steps,
        # In float64, float32 weights do not sum to 1 as closely as scikit-learn demands.
        weights_init=start["weights"] / start["weights"].sum(),
        means_init=start["means"],
        precisions_init=np.linalg.inv(covariances) if task.family == "full" else 1 / covariances,
    )


def _outcome(mixture: GaussianMixture) -> Params:
    params = {"weights": mixture.weights_, "means": mixture.means_, "covariances": mixture.covariances_}
    return {**params, "steps": mixture.n_iter_}
