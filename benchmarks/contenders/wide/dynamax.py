"""dynamax, with each call under one `jit`."""

from collections.abc import Callable
from typing import Any

import jax

from benchmarks.contenders import dynamax_hmm, dynamax_ssm
from benchmarks.width.cases import STEPS, Case
from benchmarks.width.timing import Call, Calls, timed, unchecked


@timed
def calls(case: Case) -> Calls:
    if case.gaps:
        return {}
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    hidden, data = case.model == "HMM", case.data()
    model, params, properties = (dynamax_hmm if hidden else dynamax_ssm).started(case.params())

    def waiting(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(params, *arguments))

    def batched(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return function if case.sequences == 1 else jax.vmap(function, (None, 0))

    def each(function: Callable[[Any, Any], Any]) -> Call:
        return Call(waiting(batched(function), data))

    def fit(params: Any, data: Any) -> Any:
        return model.fit_em(params, properties, data, num_iters=STEPS, verbose=False)[0]

    def total(params: Any, data: Any) -> Any:
        return batched(model.marginal_log_prob)(params, data).sum()

    found = {
        "fit": Call(waiting(fit, data), lambda fitted: jax.jit(total)(fitted, data) / (case.n * case.sequences)),
        "log_likelihood": Call(waiting(total, data)),
        "sample": unchecked(waiting(lambda params, key: model.sample(params, key, case.n), jax.random.key(0))),
    }
    if hidden:
        return found | {
            "posterior": each(lambda params, y: model.smoother(params, y).smoothed_probs),
            "predict": each(model.most_likely_states),
            "filtered": each(lambda params, y: model.filter(params, y).filtered_probs),
        }
    smoother, filtering = waiting(batched(model.smoother), data), waiting(batched(model.filter), data)
    return found | {
        "posterior": Call(smoother, lambda result: result.smoothed_means),
        "predict": each(lambda params, y: model.smoother(params, y).smoothed_means),
        "filtered": Call(filtering, lambda result: result.filtered_means),
    }
