"""gmmx, whose whole fit is one jitted loop. It refuses float64."""

from gmmx import EMFitter, GaussianMixtureModelJax

from benchmarks.contenders.plain import on_device
from benchmarks.tasks import Params, Run, Task


def gaussian(task: Task) -> Run:
    data, start = on_device(task)
    model = GaussianMixtureModelJax.from_squeezed(**start, covariance_type=task.family)
    fitter = EMFitter(max_iter=task.steps, tol=0)

    def run() -> Params:
        fitted = fitter.fit(data, model).gmm
        covariances = fitted.covariances.values_numpy
        return {"weights": fitted.weights_numpy, "means": fitted.means_numpy, "covariances": covariances}

    return run
