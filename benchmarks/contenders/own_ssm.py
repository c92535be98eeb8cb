"""jaxem's state space model, on NumPy data."""

import jaxem
from benchmarks.tasks import Run, Task


def textbook(task: Task) -> Run:
    model, data, start = jaxem.models.linear_gaussian_ssm(task.k), task.data(), task.start()
    return lambda: jaxem.fit(model, data, start, tol=0, max_steps=task.steps, progress=False).params
