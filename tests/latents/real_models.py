"""Models with a real z, their data, and their likelihoods in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal, norm
from scipy import special

import jaxem
from jaxem.constraints import positive, positive_definite


def standard_normal(params, z):
    return norm.logpdf(z).sum()


def two_parameter_logistic(params, x, z):
    logits = params["discrimination"] * (z - params["difficulty"])
    return norm.logpdf(z) + (x * logits - jax.nn.softplus(logits)).sum()


def item_start(num_items):
    return {"discrimination": np.ones(num_items), "difficulty": np.zeros(num_items)}


def growth(params, row, z):
    intercept, slope = params["fixed"] + z
    return norm.logpdf(row["y"], intercept + slope * row["t"], jnp.sqrt(params["variance"]))


def growth_prior(params, z):
    return multivariate_normal.logpdf(z, jnp.zeros(2), params["covariance"])


def growth_model(latent, **hooks):
    return jaxem.Model(growth, latent, constraints={"variance": positive, "covariance": positive_definite}, **hooks)


GROWTH_START = {"fixed": np.zeros(2), "covariance": np.eye(2), "variance": 1.0}


def counts(params, x, z):
    return x * z - jnp.exp(z) - jax.lax.lgamma(x + 1)


def counts_prior(params, z):
    return norm.logpdf(z, params["mean"], params["scale"])


def counts_statistics(params, x, z):
    return 1.0, z, z**2


def counts_maximize(params, stats):
    total, first, second = stats
    return {"mean": first / total, "scale": jnp.sqrt(second / total - (first / total) ** 2)}


def counts_model(latent, **hooks):
    """A Poisson count whose log rate is normal."""
    return jaxem.Model(counts, latent, constraints={"scale": positive}, **hooks)


COUNTS_START = {"mean": 0.0, "scale": 1.0}


def simulate_counts(rng, size=200):
    return rng.poisson(np.exp(rng.normal(1, 0.8, size))).astype(float)


def on_grid(log_density, grid):
    """Return the log integral, the mean and the variance of exp(log_density), whose last axis follows the grid."""
    shares = special.softmax(log_density, axis=-1)
    mean = shares @ grid
    variance = (shares * (grid - mean[..., None]) ** 2).sum(-1)
    return special.logsumexp(log_density, axis=-1) + np.log(grid[1] - grid[0]), mean, variance


def counts_on_grid(mean, scale, x, groups=None, weights=None):
    grid = np.linspace(-8, 8, 4001)
    rows = x[:, None] * grid - np.exp(grid) - special.gammaln(x + 1)[:, None]
    if groups is not None:
        rows = (np.unique(groups)[:, None] == groups) * (1 if weights is None else weights) @ rows
    return on_grid(rows - ((grid - mean) / scale) ** 2 / 2 - np.log(scale * np.sqrt(2 * np.pi)), grid)
