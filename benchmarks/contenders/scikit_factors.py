"""scikit-learn's factor analysis."""

from sklearn.decomposition import FactorAnalysis

from benchmarks.factors import simulate
from benchmarks.tasks import Params, Run, Task


def fit(task: Task) -> Run:
    data = simulate(task)

    def run() -> Params:
        found = FactorAnalysis(task.k).fit(data)
        params = {"mean": found.mean_, "loadings": found.components_.T, "noise_variances": found.noise_variance_}
        return {**params, "steps": found.n_iter_}

    return run
