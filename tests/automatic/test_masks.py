"""Derivatives of functions that mask NaN after their arithmetic, against those of the observed entries alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxem
from jaxem.automatic.masks import masked_early
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("unoptimized")

X = np.array([0.3, np.nan, 0.8], np.float32)
DENSITIES = {
    "student": lambda p, x: stats.t.logpdf(x, p[0], p[1], p[2]),
    "weibull": lambda p, x: (p[0] - 1) * jnp.log(x / p[1]) - (x / p[1]) ** p[0],
}
MASKS = {
    "where": lambda x, terms: jnp.where(jnp.isnan(x), 0, terms).sum(),
    "nansum": lambda x, terms: jnp.nansum(terms),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("density", DENSITIES.values(), ids=DENSITIES)
def test_value_and_gradient(density, mask):
    params, function = np.array([2.0, 0.5, 1.5]), masked_early(lambda p, x, z: mask(x, density(p, x)))
    expected = jax.jit(jax.value_and_grad(lambda p: density(p, X[::2]).sum()))(params)
    assert_close(jax.jit(jax.value_and_grad(function))(params, X, 0), expected)


def test_nan_that_is_not_masked_stays():
    assert np.isnan(masked_early(lambda p, x, z: jnp.where(x[0] > 0, p * x, 0).sum())(1.0, X, 0))


def test_a_real_latent():
    def log_joint(scale, x, z):
        return stats.norm.logpdf(z) + jnp.nansum(stats.norm.logpdf(x, z, scale))

    found = jaxem.log_likelihood(jaxem.Model(log_joint, jaxem.Laplace(())), 1.0, X[None])
    assert_close(found[0], stats.multivariate_normal.logpdf(X[::2], np.zeros(2), np.eye(2) + 1))
