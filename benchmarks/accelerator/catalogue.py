"""Every built-in model, with data of two regimes that it can fit."""

from typing import Any

import numpy as np
from jax.scipy.stats import logistic

import jaxem
from benchmarks.accelerator.works import Work
from jaxem import families, models


def catalogue(size: int) -> dict[str, tuple[jaxem.Model, Any]]:
    """Return the models by name, each with `size` rows in float32. The reals lie far from zero, which TF32 fails on."""
    rng = np.random.default_rng(0)
    switches = rng.random((size, 1)) < 0.05
    z = np.cumsum(switches, axis=0) % 2
    noise = rng.normal(size=(size, 4))
    reals, x = 300 + 2 * z + noise + 0.5 * noise[:, :1], rng.normal(size=(size, 2))
    lines = x[:, 0] * (3 * z[:, 0] - 1) + x[:, 1]
    counts = rng.poisson((2 + 6 * z) * rng.gamma(4, 0.25, (size, 3)))
    successes, waits = rng.binomial(4, 0.2 + 0.6 * z, (size, 3)), rng.gamma(3, 1 + 4 * z, (size, 3))
    # Coefficients of covariates that drive nothing would be zero, and have no relative error to speak of.
    driven = {"x": x + switches, "y": reals}
    mixtures = {
        **{kind: (families.Gaussian(kind), reals) for kind in ("full", "tied", "diag", "spherical")},
        "Student t": (families.StudentT(), 4 * z + rng.standard_t(5, (size, 3))),
        "Poisson": (families.Poisson(), counts),
        "negative binomial": (families.NegativeBinomial(), counts),
        "multinomial": (families.Multinomial(), np.c_[counts, successes]),
        "Bernoulli": (families.Bernoulli(), successes > 1),
        "binomial": (families.Binomial(4), successes),
        "categorical": (families.Categorical(5), successes),
        "exponential": (families.Exponential(), waits),
        "gamma": (families.Gamma(), waits),
        "linear regression": (families.LinearRegression(), {"x": x, "y": lines + 0.5 * noise[:, 0]}),
        "logistic regression": (families.LogisticRegression(), {"x": x, "y": lines > rng.logistic(size=size)}),
        "logistic": (families.from_log_density(_logistic, {"locations": 0.0}), 6 * z + noise),
        "product": (families.Product({"x": families.Gaussian(), "y": families.Poisson()}), {"x": reals, "y": counts}),
    }
    entries = {name: (models.mixture(family, 2), data) for name, (family, data) in mixtures.items()} | {
        "k-means": (models.kmeans(2), reals),
        "soft k-means": (models.kmeans(2, soft=True), reals),
        "HMM": (models.hmm(families.Gaussian("diag"), 2), reals),
        "HMM of mixtures": (models.hmm(families.Poisson(), 2, mixture=2), counts),
        "driven autoregression": (models.hmm(families.Autoregressive(), 2, covariates=True), driven),
        "state space": (models.linear_gaussian_ssm(2), reals),
        "own state space": (models.state_space(_decaying, init=lambda key, data: {"slope": 0.5}), 2 * z + noise[:, :1]),
        "factor analysis": (models.factor_analysis(1), reals),
        "probabilistic PCA": (models.probabilistic_pca(1), reals),
    }
    return {name: (model, as_dtype(data, np.float32)) for name, (model, data) in entries.items()}


def wide(size: int) -> dict[str, tuple[jaxem.Model, Any]]:
    """Return models with enough components and columns for an accelerator's own ways. The data lie far from zero."""
    works = [Work(kind, size, 20, 40) for kind in ("full", "diag", "spherical", "k-means", "HMM")]
    return {f"{work.kind}, K = 40": (work.model(), work.simulate()[0] + np.float32(300)) for work in works}


def _logistic(params: Any, x: Any) -> Any:
    return logistic.logpdf(x, params["locations"])


def _decaying(params: Any) -> dict[str, Any]:
    units = ("initial_covariance", "dynamics_covariance", "emission", "emission_covariance")
    return {"dynamics": params["slope"], **dict.fromkeys(units, 1)}


def as_dtype(data: Any, dtype: type) -> Any:
    """Cast an array, or a dict of them."""
    return (
        {name: as_dtype(part, dtype) for name, part in data.items()}
        if isinstance(data, dict)
        else np.asarray(data, dtype)
    )
