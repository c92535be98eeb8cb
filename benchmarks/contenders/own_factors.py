"""jaxem's factor analysis. Like its peer, it is handed a NumPy array."""

import jaxem
from benchmarks.factors import simulate
from benchmarks.tasks import Params, Run, Task


def fit(task: Task) -> Run:
    data, model = simulate(task), jaxem.models.factor_analysis(task.k)

    def run() -> Params:
        result = jaxem.fit(model, data)
        return {**result.params, "steps": result.num_steps}

    return run
