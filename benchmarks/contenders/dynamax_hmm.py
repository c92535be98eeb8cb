"""dynamax's hidden Markov model, under one `jit`, with its priors as weak as it allows."""

from typing import Any

import jax
import jax.numpy as jnp
from dynamax.hidden_markov_model import DiagonalGaussianHMM

from benchmarks.tasks import Params, Run, Task

_FAINT = 1e-4


def started(start: Params) -> tuple[DiagonalGaussianHMM, Any, Any]:
    model = DiagonalGaussianHMM(
        *start["means"].shape,
        initial_probs_concentration=1 + _FAINT,
        transition_matrix_concentration=1 + _FAINT,
        emission_prior_scale=_FAINT,
        emission_prior_concentration=_FAINT,
    )
    start = jax.device_put(start)
    params, properties = model.initialize(
        initial_probs=start["initial"],
        transition_matrix=start["transitions"],
        emission_means=start["means"],
        emission_scale_diags=jnp.sqrt(start["covariances"]),
    )
    return model, params, properties


def textbook(task: Task) -> Run:
    model, params, properties = started(task.start())
    data = jax.device_put(task.data() if task.batch > 1 else task.data()[0])

    @jax.jit
    def fit(params: object, data: jax.Array) -> Params:
        initial, transitions, emissions = model.fit_em(params, properties, data, num_iters=task.steps, verbose=False)[0]
        chain = {"initial": initial.probs, "transitions": transitions.transition_matrix}
        return {**chain, "means": emissions.means, "covariances": emissions.scale_diags**2}

    return lambda: fit(params, data)
