"""jaxem's own functions, on NumPy arrays."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxem
from benchmarks.accelerator.catalogue import catalogue
from benchmarks.tasks import NUM_CATEGORIES, Params
from benchmarks.width.cases import GAUSSIANS, STEPS, Case
from benchmarks.width.timing import Call, Calls, timed, unchecked
from jaxem import families, models

_MODELS = {
    **{kind: functools.partial(models.gaussian_mixture, covariance=kind) for kind in GAUSSIANS},
    "Poisson": functools.partial(models.mixture, families.Poisson()),
    "Bernoulli": functools.partial(models.mixture, families.Bernoulli()),
    "categorical": functools.partial(models.mixture, families.Categorical(NUM_CATEGORIES)),
    "k-means": models.kmeans,
    "factors": models.factor_analysis,
    "HMM": functools.partial(models.hmm, families.Gaussian("diag")),
    "state space": models.linear_gaussian_ssm,
}


@timed
def calls(case: Case) -> Calls:
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    if case.model in _MODELS:
        model, data, params = _MODELS[case.model](case.k), case.data(), case.params()
        return _common(case, model, data, params) | (_others(case, model, data, params) if case.everything else {})
    model, data = catalogue(case.n)[case.model]
    params: Params = {}

    def default_fit() -> None:
        params.update(jax.device_get(jaxem.fit(model, data, progress=False).params))

    # The default fit comes first, since the other calls need its parameters.
    common = _common(case, model, data, params)
    return {"default fit": unchecked(default_fit)} | {name: common[name] for name in common if "fit" not in name}


def _waiting(function: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    return lambda: jax.block_until_ready(function(*arguments, **options))


def _common(case: Case, model: jaxem.Model, data: Any, params: Params) -> Calls:
    """Return the calls that some peer has."""
    size = case.n * max(case.sequences, 1)

    def ask(function: Callable[..., Any], answer: Callable[[Any], Any] = lambda result: result) -> Call:
        return Call(_waiting(function, model, params, data), answer)

    def per_row(result: jaxem.Result) -> float:
        return result.log_likelihood / size

    def mean(posterior: Any) -> Any:
        return posterior.mean if isinstance(posterior, jaxem.Normal) else posterior

    found = {
        "fit": Call(_waiting(jaxem.fit, model, data, params, tol=0, max_steps=STEPS, progress=False), per_row),
        "default fit": Call(_waiting(jaxem.fit, model, data, progress=False), per_row),
        "log_likelihood": ask(jaxem.log_likelihood, np.sum if case.sequences or case.model == "k-means" else np.array),
        "posterior": ask(jaxem.posterior, mean),
        "predict": ask(jaxem.predict),
    }
    if case.sequences:
        found["filtered"] = ask(jaxem.filtered, mean)
    if model.sample is not None or case.sequences:
        given = data["x"] if isinstance(data, dict) else data.sum(1) if case.model == "multinomial" else None
        found["sample"] = unchecked(_waiting(jaxem.sample, model, params, 0, case.n, given=given))
    return found


def _others(case: Case, model: jaxem.Model, data: Any, params: Params) -> Calls:
    """Return the rest, at the parameters that a few steps lead to."""

    @functools.cache
    def posterior() -> Any:
        return jaxem.e_step(model, params, data)

    def ask(function: Callable[..., Any], *more: Any) -> Callable[[], Any]:
        return _waiting(function, model, params, data, *more)

    def given_posterior(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: ask(function, posterior())()

    def store() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            jaxem.save(Path(folder) / "params.jaxem", params)
            return jaxem.load(Path(folder) / "params.jaxem")

    names = "step", "e_step", "impute", "aic", "bic", "standard_errors", "parameter_covariance", "check_model"
    found = {name: ask(getattr(jaxem, name)) for name in names + ("icl",) * (case.model in (*GAUSSIANS, "HMM"))}
    found |= {name: given_posterior(getattr(jaxem, name)) for name in ("m_step", "q_function", "lower_bound")}
    found["num_parameters"] = _waiting(jaxem.num_parameters, model, params)
    found["select"] = _waiting(jaxem.select, [model], data, init=[params], max_steps=50, progress=False)
    found["bootstrap"] = _waiting(jaxem.bootstrap, model, params, data, 4, max_steps=50)
    found["save, load"] = store
    if case.sequences:
        found["pair_posterior"], found["forecast"] = ask(jaxem.pair_posterior), ask(jaxem.forecast, 100)
        found["sample_posterior"] = ask(jaxem.sample_posterior, 0)
    else:
        found["online_em"] = _waiting(jaxem.online_em, model, data, params)
    return {name: unchecked(run) for name, run in found.items()}
