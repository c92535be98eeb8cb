"""pomegranate, with its checks of the data turned off."""

import math
from functools import partial

import torch
from pomegranate.distributions import Bernoulli, Categorical, Normal, Poisson
from pomegranate.gmm import GeneralMixtureModel

from benchmarks.tasks import Params, Run, Task

# Denormal responsibilities are very slow to multiply, and XLA flushes them too.
torch.set_flush_denormal(True)
torch.set_grad_enabled(False)

# For each family: the distribution, and its names for jaxem's parameters.
_NORMAL_NAMES = {"means": "means", "covariances": "covs"}
_FAMILIES = {
    "full": (partial(Normal, covariance_type="full"), _NORMAL_NAMES),
    "diag": (partial(Normal, covariance_type="diag"), _NORMAL_NAMES),
    "poisson": (Poisson, {"rates": "lambdas"}),
    "bernoulli": (Bernoulli, {"probs": "probs"}),
    "categorical": (Categorical, {"probs": "probs"}),
}


def mixture(task: Task) -> Run:
    torch.set_default_dtype(getattr(torch, task.dtype))
    distribution, names = _FAMILIES[task.family]
    data, start = torch.from_numpy(task.data()), task.start()

    def run() -> Params:
        # A fit overwrites its start, so each call builds the model anew.
        components = [
            distribution(**{own: torch.tensor(start[name][z]) for name, own in names.items()}, check_data=False)
            for z in range(task.k)
        ]
        priors = torch.tensor(start["weights"])
        model = GeneralMixtureModel(components, priors, max_iter=task.steps, tol=-math.inf, check_data=False)
        model.fit(data)
        fitted = {name: torch.stack([getattr(each, own) for each in components]) for name, own in names.items()}
        return {"weights": model.priors, **fitted}

    return run
