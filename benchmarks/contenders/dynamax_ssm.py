"""dynamax's linear Gaussian state space model, under one `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
from dynamax.linear_gaussian_ssm import LinearGaussianSSM

from benchmarks.tasks import Params, Run, Task


class _Mended(LinearGaussianSSM):
    """For several sequences, dynamax's initial covariance takes the square of their summed means off its sum."""

    def m_step(self, params: Any, props: Any, batch_stats: Any, m_step_state: Any) -> tuple[Any, Any]:
        params, m_step_state = super().m_step(params, props, batch_stats, m_step_state)
        covariance = batch_stats[0][1].mean(0) - jnp.outer(params.initial.mean, params.initial.mean)
        return params._replace(initial=params.initial._replace(cov=covariance)), m_step_state


def started(start: Params) -> tuple[LinearGaussianSSM, Any, Any]:
    model, start = _Mended(*start["emission"].shape[::-1]), jax.device_put(start)
    weights = {f"{name}_weights": start.pop(name) for name in ("dynamics", "emission")}
    return model, *model.initialize(**start, **weights)


def textbook(task: Task) -> Run:
    model, params, properties = started(task.start())
    data = jax.device_put(task.data() if task.batch > 1 else task.data()[0])

    @jax.jit
    def fit(params: Any, data: jax.Array) -> Params:
        initial, *others = model.fit_em(params, properties, data, num_iters=task.steps, verbose=False)[0]
        found = {"initial_mean": initial.mean, "initial_covariance": initial.cov}
        for name, part in zip(("dynamics", "emission"), others, strict=True):
            found |= {name: part.weights, f"{name}_bias": part.bias, f"{name}_covariance": part.cov}
        return found

    return lambda: fit(params, data)
