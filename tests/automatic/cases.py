"""Log densities as people write them, each with parameters for K components and a maker of N rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, special, stats

K, D, C, N = 3, 4, 5, 40
_rng = np.random.default_rng(0)
_factors = _rng.normal(size=(K, D, D))
PARAMS = {
    "weights": np.array([0.2, 0.3, 0.5]),
    "means": _rng.normal(size=(K, D)),
    "scales": _rng.uniform(0.7, 2, (K, D)),
    "shapes": _rng.uniform(1.5, 4, (K, D)),
    "covariances": _factors @ _factors.mT / D + np.eye(D),
    "loadings": _rng.normal(size=(K, D, 2)),
    "probs": _rng.uniform(0.1, 0.9, (K, D)),
    "table": _rng.dirichlet(np.full(C, 3), (K, D)),
}
_real = _rng.normal(size=(N, D))
DATA = {
    "real": _real,
    "gappy": np.where(_rng.random((N, D)) < 0.3, np.nan, _real),
    "positive": _rng.gamma(3, size=(N, D)),
    "unit": _rng.uniform(0.05, 0.95, (N, D)),
    "counts": _rng.poisson(2, (N, D)),
    "flags": _rng.random((N, D)) < 0.4,
    "codes": _rng.integers(C, size=(N, D)),
    "y": _rng.normal(size=N),
}


class Case(NamedTuple):
    """A function of (params, x, z), and the most features that it should need."""

    function: Callable
    features: int


def normal(p, x, z):
    return stats.norm.logpdf(x, p["means"][z], p["scales"][z])


def multivariate(covariance):
    return Case(lambda p, x, z: stats.multivariate_normal.logpdf(x["real"], p["means"][z], covariance(p, z)), DENSE)


def mahalanobis(solve):
    def function(p, x, z):
        offsets, covariance = x["real"] - p["means"][z], p["covariances"][z]
        return -0.5 * (offsets @ solve(covariance, offsets) + jnp.linalg.slogdet(covariance)[1])

    return Case(function, DENSE)


def autoregression(p, x, z):
    offsets = x["real"] - p["means"][z]
    return stats.norm.logpdf(offsets[1:], p["probs"][z, 0] * offsets[:-1], p["scales"][z, 0]).sum()


def masked(p, x, z):
    missing = jnp.isnan(x["gappy"])
    return jnp.where(missing, 0, normal(p, jnp.where(missing, 0, x["gappy"]), z)).sum()


def masked_residuals(p, x, z):
    seen = ~jnp.isnan(x["gappy"])
    residuals = jnp.where(seen, x["gappy"] - p["means"][z], 0) / p["scales"][z]
    return -(0.5 * residuals**2 + seen * jnp.log(p["scales"][z])).sum()


def regression(p, x, z):
    return stats.norm.logpdf(x["y"], x["real"] @ p["means"][z] + p["probs"][z, 0], p["scales"][z, 0])


def zero_inflated(p, x, z):
    count = x["counts"][0]
    return jnp.where(z == 0, jnp.where(count == 0, 0, -jnp.inf), stats.poisson.logpmf(count, p["scales"][z, 0]))


def log_rates(p, x, z):
    return stats.poisson.logpmf(x["counts"], jnp.exp(p["means"][z] + jnp.log(x["positive"]))).sum()


def summed(function):
    return lambda p, x, z: function(p, x, z).sum()


def sum_of_kinds(p, x, z):
    parts = (CASES[name].function(p, x, z) for name in ("normal", "poisson", "categorical", "gamma"))
    return jnp.log(p["weights"][z]) + sum(parts)


DENSE = (D + 1) * (D + 2) // 2
LAGS = np.abs(np.arange(D)[:, None] - np.arange(D))
CASES = {
    "normal": Case(summed(lambda p, x, z: normal(p, x["real"], z)), 2 * D + 1),
    "lognormal": Case(summed(lambda p, x, z: normal(p, jnp.log(x["positive"]), z) - jnp.log(x["positive"])), 2 * D + 1),
    "known errors": Case(
        summed(lambda p, x, z: stats.norm.logpdf(x["real"], p["means"][z], p["scales"][z] * x["positive"])), 3 * D + 1
    ),
    "all components, then one": Case(
        lambda p, x, z: stats.norm.logpdf(x["real"][None], p["means"], p["scales"]).sum(1)[z], 2 * D + 1
    ),
    "full": multivariate(lambda p, z: p["covariances"][z]),
    "shared": multivariate(lambda p, z: p["covariances"][0]),
    "low rank": multivariate(lambda p, z: p["loadings"][z] @ p["loadings"][z].T + jnp.diag(p["scales"][z])),
    "AR(1) covariance": multivariate(lambda p, z: p["scales"][z, 0] * p["probs"][z, 0] ** LAGS),
    "solve": mahalanobis(jnp.linalg.solve),
    "inverse": mahalanobis(lambda matrix, vector: jnp.linalg.inv(matrix) @ vector),
    "cho_solve": mahalanobis(lambda matrix, vector: linalg.cho_solve(linalg.cho_factor(matrix), vector)),
    "squared norm": Case(lambda p, x, z: -(jnp.linalg.norm(x["real"] - p["means"][z]) ** 2), 2 * D + 1),
    "von Mises": Case(
        summed(lambda p, x, z: stats.vonmises.logpdf(x["real"] - p["means"][z], p["scales"][z])), 2 * D + 1
    ),
    "Cholesky factor": mahalanobis(
        lambda matrix, vector: linalg.solve_triangular(matrix, vector, trans=1, unit_diagonal=True)
    ),
    "autoregression": Case(autoregression, 3 * D),
    "masked": Case(masked, 3 * D + 1),
    "masked residuals": Case(masked_residuals, 4 * D + 1),
    "regression": Case(regression, (D + 2) * (D + 3) // 2),
    "means by group": Case(
        lambda p, x, z: stats.norm.logpdf(x["y"], p["table"][z, 0, x["codes"][0]], p["table"][z, 1, x["codes"][0]]),
        3 * C + 1,
    ),
    "poisson": Case(summed(lambda p, x, z: stats.poisson.logpmf(x["counts"], p["scales"][z])), D + 1),
    "exposure": Case(
        summed(lambda p, x, z: stats.poisson.logpmf(x["counts"], x["positive"][0] * p["scales"][z])), D + 2
    ),
    "log rates": Case(log_rates, 2 * D + 1),
    "zero-inflated": Case(zero_inflated, 4),
    "bernoulli": Case(summed(lambda p, x, z: stats.bernoulli.logpmf(x["flags"], p["probs"][z])), 2 * D + 1),
    "bernoulli by where": Case(
        summed(lambda p, x, z: jnp.log(jnp.where(x["flags"], p["probs"][z], 1 - p["probs"][z]) + 1e-9)), 2 * D + 1
    ),
    "bernoulli by logits": Case(
        summed(lambda p, x, z: x["flags"] * p["means"][z] - jax.nn.softplus(p["means"][z])), D + 1
    ),
    "binomial": Case(
        summed(lambda p, x, z: stats.binom.logpmf(x["counts"], x["counts"] + x["codes"], p["probs"][z])), 3 * D + 1
    ),
    "geometric": Case(summed(lambda p, x, z: stats.geom.logpmf(x["counts"] + 1, p["probs"][z])), D + 1),
    "exponential": Case(summed(lambda p, x, z: stats.expon.logpdf(x["positive"], scale=p["scales"][z])), D + 1),
    "gamma": Case(
        summed(lambda p, x, z: stats.gamma.logpdf(x["positive"], p["shapes"][z], scale=p["scales"][z])), 3 * D + 1
    ),
    "beta": Case(summed(lambda p, x, z: stats.beta.logpdf(x["unit"], p["shapes"][z], p["scales"][z])), 2 * D + 1),
    "dirichlet": Case(lambda p, x, z: stats.dirichlet.logpdf(x["unit"] / x["unit"].sum(), p["shapes"][z]), D + 1),
    "multinomial": Case(
        lambda p, x, z: stats.multinomial.logpmf(x["counts"], x["counts"].sum(), special.softmax(p["means"][z])), D + 1
    ),
    "categorical": Case(summed(lambda p, x, z: jnp.log(p["table"][z, jnp.arange(D), x["codes"]])), C * D + 1),
    "one category": Case(lambda p, x, z: jnp.log(p["table"][z, 0, x["codes"][0]]), C + 1),
    "take_along_axis": Case(
        summed(lambda p, x, z: jnp.take_along_axis(jnp.log(p["table"][z]), x["codes"][:, None], 1)), C * D + 1
    ),
    "switch": Case(
        lambda p, x, z: jax.lax.cond(z == 0, lambda: -(x["y"] ** 2), lambda: normal(p, x["real"], z).sum()), 2 * D + 2
    ),
    "sum of kinds": Case(sum_of_kinds, (6 + C) * D + 1),
}
