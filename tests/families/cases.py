"""One case for each family: true parameters of two components, SciPy's density, and data drawn from them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxem
from jaxem import families

MOST_ROWS = 1 << 15


@dataclass(frozen=True, eq=False)
class Case:
    """A family, and what is known about it independently.

    Attributes:
        truth: its parameters, without the mixture's weights.
        density: from parameters, a component's number and data to log densities, (N,), with NaN marginalised.
        dimensions: the number of free dimensions of `truth`.
    """

    family: families.Family
    truth: dict
    density: Callable
    dimensions: int
    covariates: int = 0

    def model(self, prior=False):
        return jaxem.models.mixture(self.family, 2, prior=prior)

    def params(self, dtype=np.float32):
        """Return the true parameters of the mixture."""
        return {name: np.array(value, dtype) for name, value in {"weights": [0.4, 0.6], **self.truth}.items()}

    def data(self, size=200, dtype=np.float32, missing=0.0):
        """Return draws from the mixture, with a share of the outcomes `missing`."""
        data = jax.tree.map(lambda leaf: leaf[:size].astype(dtype), self._draws[0])
        for outcomes in [data["y"]] if self.covariates else jax.tree.leaves(data):
            outcomes[np.random.default_rng(outcomes.size).random(outcomes.shape) < missing] = np.nan
        return data

    def labels(self, size=200):
        """Return the components that `data` came from."""
        return self._draws[1][:size]

    def fit(self, data, weights=None, **arguments):
        """Fit two components. Rows of no weight pad the data to one size, so all calls share a program."""
        size = len(jax.tree.leaves(data)[0])
        weights = np.pad(np.ones(size) if weights is None else weights, (0, MOST_ROWS - size))
        data = jax.tree.map(lambda leaf: np.float32(leaf)[np.arange(MOST_ROWS) % size], data)
        return jaxem.fit(self.model(), data, weights=weights, progress=False, **arguments)

    def log_joints(self, params, data):
        """Return SciPy's log p(x, z), (N, K), in float64."""
        params, data = jax.tree.map(lambda leaf: np.asarray(leaf, float), (params, data))
        return np.stack([np.log(params["weights"][k]) + self.density(params, k, data) for k in range(2)], 1)

    @functools.cached_property
    def _draws(self):
        given = np.random.default_rng(0).normal(size=(MOST_ROWS, self.covariates)) if self.covariates else None
        return jax.device_get(jaxem.sample(self.model(), self.params(), 0, MOST_ROWS, given=given))


def by_column(log_density):
    """Sum a density of (parameters, k, x) over the observed columns."""
    return lambda p, k, x: np.where(np.isnan(x), 0, log_density(p, k, np.where(np.isnan(x), 1, x))).sum(1)


def by_pattern(log_density):
    """Apply a density of (parameters, k, observed columns, x) to the rows of each missing pattern."""

    def density(p, k, x):
        result = np.zeros(len(x))
        for seen in np.unique(~np.isnan(x), axis=0):
            rows = (np.isnan(x) != seen).all(1)
            if seen.any():
                result[rows] = log_density(p, k, seen, x[rows][:, seen])
        return result

    return density


def normal(covariance):
    return by_pattern(
        lambda p, k, seen, x: stats.multivariate_normal.logpdf(
            x, p["means"][k][seen], covariance(p["covariances"], k)[np.ix_(seen, seen)]
        )
    )


@by_pattern
def student_t(p, k, seen, x):
    return stats.multivariate_t.logpdf(x, p["means"][k][seen], p["scales"][k][np.ix_(seen, seen)], p["dof"][k])


@by_pattern
def multinomial(p, k, seen, x):
    probs = p["probs"][k][seen] / p["probs"][k][seen].sum()
    return special.gammaln(x.sum(1) + 1) - special.gammaln(x + 1).sum(1) + special.xlogy(x, probs).sum(1)


@by_column
def negative_binomial(p, k, x):
    return stats.nbinom.logpmf(x, 1 / p["dispersions"][k], 1 / (1 + p["dispersions"][k] * p["means"][k]))


def regression(log_density):
    def density(p, k, data):
        values = log_density(p, k, data["y"], data["x"] @ p["coefficients"][k] + p["intercepts"][k])
        return np.where(np.isnan(data["y"]), 0, values)

    return density


def product(p, k, x):
    size = {"means": p["size.means"], "covariances": p["size.covariances"]}
    return CASES["gaussian_full"].density(size, k, x[:, [2, 0]]) + poisson({"rates": p["visits.rates"]}, k, x[:, [1]])


def gumbel(params, x):
    standard = (x - params["locations"]) / params["scales"]
    return -standard - jnp.exp(-standard) - jnp.log(params["scales"])


poisson = by_column(lambda p, k, x: stats.poisson.logpmf(x, p["rates"][k]))
MEANS = [[0, 1], [5, -3]]
MATRICES = [[[1, 0.5], [0.5, 2]], [[2, -0.6], [-0.6, 1]]]

CASES = {
    "gaussian_full": Case(
        families.Gaussian("full"), {"means": MEANS, "covariances": MATRICES}, normal(lambda c, k: c[k]), 10
    ),
    "gaussian_tied": Case(
        families.Gaussian("tied"), {"means": MEANS, "covariances": MATRICES[0]}, normal(lambda c, k: c), 7
    ),
    "gaussian_diag": Case(
        families.Gaussian("diag"),
        {"means": MEANS, "covariances": [[1, 2], [2, 0.5]]},
        normal(lambda c, k: np.diag(c[k])),
        8,
    ),
    "gaussian_spherical": Case(
        families.Gaussian("spherical"),
        {"means": MEANS, "covariances": [1, 2]},
        normal(lambda c, k: c[k] * np.eye(2)),
        6,
    ),
    "student_t": Case(families.StudentT(), {"means": MEANS, "scales": MATRICES, "dof": [3, 6]}, student_t, 12),
    "poisson": Case(families.Poisson(), {"rates": [[1, 12], [6, 4]]}, poisson, 4),
    "negative_binomial": Case(
        families.NegativeBinomial(),
        {"means": [[2, 40], [25, 4]], "dispersions": [[0.5, 0.2], [0.3, 1]]},
        negative_binomial,
        8,
    ),
    "bernoulli": Case(
        families.Bernoulli(),
        {"probs": [[0.1, 0.8, 0.2, 0.9, 0.3], [0.8, 0.3, 0.9, 0.2, 0.7]]},
        by_column(lambda p, k, x: stats.bernoulli.logpmf(x, p["probs"][k])),
        10,
    ),
    "binomial": Case(
        families.Binomial([10, 30]),
        {"probs": [[0.2, 0.7], [0.6, 0.4]]},
        by_column(lambda p, k, x: stats.binom.logpmf(x, [10, 30], p["probs"][k])),
        4,
    ),
    "categorical": Case(
        families.Categorical(3),
        {"probs": [[[0.7, 0.2, 0.1], [0.1, 0.8, 0.1]] * 2, [[0.1, 0.3, 0.6], [0.5, 0.1, 0.4]] * 2]},
        by_column(lambda p, k, x: np.log(p["probs"][k][np.arange(4), x.astype(int)])),
        16,
    ),
    "multinomial": Case(families.Multinomial(12), {"probs": [[0.6, 0.3, 0.1], [0.15, 0.35, 0.5]]}, multinomial, 4),
    "exponential": Case(
        families.Exponential(),
        {"rates": [[4, 0.1], [0.2, 2]]},
        by_column(lambda p, k, x: stats.expon.logpdf(x, scale=1 / p["rates"][k])),
        4,
    ),
    "gamma": Case(
        families.Gamma(),
        {"shapes": [[0.7, 9], [6, 2]], "rates": [[2, 0.5], [1, 1]]},
        by_column(lambda p, k, x: stats.gamma.logpdf(x, p["shapes"][k], scale=1 / p["rates"][k])),
        8,
    ),
    "linear_regression": Case(
        families.LinearRegression(),
        {"coefficients": [[2, -1], [-1.5, 0.5]], "intercepts": [1, 2], "variances": [0.3, 1]},
        regression(lambda p, k, y, mean: stats.norm.logpdf(y, mean, np.sqrt(p["variances"][k]))),
        8,
        covariates=2,
    ),
    "logistic_regression": Case(
        families.LogisticRegression(),
        {"coefficients": [[4, 0.5], [-0.5, 3]], "intercepts": [1, -1]},
        regression(lambda p, k, y, logit: special.log_expit((2 * y - 1) * logit)),
        6,
        covariates=2,
    ),
    "product": Case(
        families.Product({"size": (families.Gaussian(), [2, 0]), "visits": (families.Poisson(), [1])}),
        {"size.means": MEANS, "size.covariances": MATRICES, "visits.rates": [[2], [7]]},
        product,
        12,
    ),
    "custom": Case(
        families.from_log_density(
            gumbel,
            {"locations": [0, 0], "scales": [1, 1]},
            constraints={"scales": jaxem.constraints.positive},
            sample=lambda p, key: p["locations"] + p["scales"] * jax.random.gumbel(key, (2,), p["scales"].dtype),
            mean=lambda p: p["locations"] + np.euler_gamma * p["scales"],
        ),
        {"locations": [[0, 9], [7, 2]], "scales": [[1, 2], [1.5, 0.7]]},
        by_column(lambda p, k, x: stats.gumbel_r.logpdf(x, p["locations"][k], p["scales"][k])),
        8,
    ),
}
