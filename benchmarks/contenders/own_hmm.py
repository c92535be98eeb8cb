"""jaxem's hidden Markov model, on NumPy data."""

import jaxem
from benchmarks.tasks import Run, Task


def textbook(task: Task) -> Run:
    model, data, start = _model(task), task.data(), task.start()
    return lambda: jaxem.fit(model, data, start, tol=0, max_steps=task.steps, progress=False).params


def decode(task: Task) -> Run:
    model, data, start = _model(task), task.data(), task.start()
    return lambda: {"answer": jaxem.predict(model, start, data)}


def smooth(task: Task) -> Run:
    model, data, start = _model(task), task.data(), task.start()
    return lambda: {"answer": jaxem.posterior(model, start, data)}


def _model(task: Task) -> jaxem.Model:
    return jaxem.models.hmm(jaxem.families.Gaussian("diag"), task.k)
