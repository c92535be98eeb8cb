"""hmmlearn, with the faster of its two forward-backward implementations and no prior."""

import numpy as np
from hmmlearn.hmm import GaussianHMM

from benchmarks.tasks import Params, Run, Task


def textbook(task: Task) -> Run:
    data = _joined(task)

    def run() -> Params:
        model = started(task.start(), task.steps).fit(*data)
        variances = np.diagonal(model.covars_, axis1=1, axis2=2)
        return dict(zip(task.start(), (model.startprob_, model.transmat_, model.means_, variances), strict=True))

    return run


def decode(task: Task) -> Run:
    model, data = started(task.start(), task.steps), _joined(task)
    return lambda: {"answer": model.predict(*data)}


def smooth(task: Task) -> Run:
    model, data = started(task.start(), task.steps), _joined(task)
    return lambda: {"answer": model.predict_proba(*data)}


def _joined(task: Task) -> tuple[np.ndarray, list[int]]:
    return task.data().reshape(-1, task.d), [task.n] * task.batch


def started(start: Params, steps: int, implementation: str = "scaling") -> GaussianHMM:
    options = {"covars_prior": 0, "n_iter": steps, "tol": -np.inf, "init_params": "", "implementation": implementation}
    model = GaussianHMM(len(start["initial"]), "diag", **options)
    model.startprob_, model.transmat_, model.means_, model.covars_ = start.values()
    return model
