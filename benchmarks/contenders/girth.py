"""girth's marginal maximum likelihood, which wants items on axis 0."""

import girth
import numpy as np

from benchmarks.items import simulate
from benchmarks.tasks import Params, Run, Task


def fit(task: Task) -> Run:
    answers = np.ascontiguousarray(simulate(task).T, int)

    def run() -> Params:
        fitted = girth.twopl_mml(answers)
        return {"discrimination": fitted["Discrimination"], "difficulty": fitted["Difficulty"]}

    return run
