"""An item response model as a user would write it for jaxem. Like its peer, it is handed a NumPy array."""

import jax
import numpy as np
from jax import Array
from jax.scipy.stats import norm

import jaxem
from benchmarks.items import simulate
from benchmarks.tasks import Params, Run, Task


def log_joint(params: Params, x: Array, ability: Array) -> Array:
    logits = params["discrimination"] * (ability - params["difficulty"])
    return norm.logpdf(ability) + (x * logits - jax.nn.softplus(logits)).sum()


def fit(task: Task) -> Run:
    answers, model = simulate(task).astype(np.float32), jaxem.Model(log_joint, jaxem.Quadrature(21))

    def run() -> Params:
        result = jaxem.fit(model, answers, {"discrimination": np.ones(task.d), "difficulty": np.zeros(task.d)})
        return {**result.params, "steps": result.num_steps}

    return run
