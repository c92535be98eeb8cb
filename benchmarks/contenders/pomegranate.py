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
    data, start, names = torch.from_numpy(task.data()), task.start(), _FAMILIES[task.family][1]

    def run() -> Params:
        # A fit overwrites its start, so each call builds the model anew.
        model = started(task.family, start, task.steps).fit(data)
        parts = {name: [getattr(each, own) for each in model.distributions] for name, own in names.items()}
        return {"weights": model.priors, **{name: torch.stack(part) for name, part in parts.items()}}

    return run


def started(family: str, start: Params, steps: int) -> GeneralMixtureModel:
    distribution, names = _FAMILIES[family]
    components = [
        distribution(**{own: torch.tensor(start[name][z]) for name, own in names.items()}, check_data=False)
        for z in range(len(start["weights"]))
    ]
    priors = torch.tensor(start["weights"])
    return GeneralMixtureModel(components, priors, max_iter=steps, tol=-math.inf, check_data=False)
