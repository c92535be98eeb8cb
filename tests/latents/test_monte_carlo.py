"""Simulation against closed forms, on densities that no rule could integrate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import laplace, norm
from scipy import optimize, special, stats

import jaxem
from jaxem.constraints import positive
from tests.latents import real_models as real

pytestmark = pytest.mark.usefixtures("unoptimized")


def test_groups_with_the_peak_on_an_edge(rng):
    """Each group's rows are normal about its z, which is half normal, in small units."""
    groups = np.repeat(np.arange(12), np.arange(1, 13))
    x = 1e-3 * (rng.normal(-0.3, 0.5, 12)[groups] + rng.normal(size=len(groups)))
    latent = jaxem.MonteCarlo((), lambda unit, z: jnp.where(z > 0, norm.logpdf(z, 0, unit), -jnp.inf))
    found = jaxem.posterior(jaxem.Model(lambda unit, x, z: norm.logpdf(x, z, unit), latent), 1e-3, x, groups=groups)
    mean, scale = np.bincount(groups, x) / np.arange(2, 14), 1e-3 / np.sqrt(np.arange(2, 14))
    expected = stats.truncnorm(-mean / scale, np.inf, mean, scale)
    np.testing.assert_allclose(found.mean, expected.mean(), rtol=0.01)
    np.testing.assert_allclose(found.covariance, expected.var(), rtol=0.03)


def test_errors_are_honest_for_a_long_z_with_kinks(rng):
    def log_joint(params, x, z):
        return (laplace.logpdf(z, 0, params["scale"]) + norm.logpdf(x, z)).sum()

    def loss(scale):
        tails = (special.log_ndtr(sign * x - 1 / scale) - sign * x / scale for sign in (1, -1))
        return -(np.logaddexp(*tails) + 0.5 / scale**2 - np.log(2 * scale)).sum()

    x = rng.laplace(size=(10, 10)) + rng.normal(size=(10, 10))
    best = optimize.minimize_scalar(loss, bounds=(0.1, 5))
    model = jaxem.Model(
        log_joint,
        jaxem.MonteCarlo(10, num_draws=32),
        constraints=positive,
        statistics=lambda params, x, z: (1, jnp.abs(z).mean()),
        maximize=lambda params, stats: {"scale": stats[1] / stats[0]},
    )
    results = [jaxem.fit(model, x, {"scale": 30.0}, key=key, tol=0.02) for key in range(6)]
    results = jax.tree.map(lambda *leaves: np.array(leaves), *results)
    assert results.converged.all()
    scores = (results.params["scale"] - best.x) / results.monte_carlo_error["scale"]
    assert 0.3 < np.sqrt(np.mean(scores**2)) < 1.6
    np.testing.assert_allclose(results.log_likelihood, -best.fun, atol=0.5)


COUNTS = real.counts_model(jaxem.MonteCarlo((), real.counts_prior, num_draws=16))


def test_groups_under_jit_and_vmap(rng):
    x, groups = real.simulate_counts(rng, (2, 60)), rng.integers(20, size=(2, 60))

    def total(x, groups):
        return jaxem.log_likelihood(COUNTS, real.COUNTS_START, x, groups=groups).sum()

    expected = [real.counts_on_grid(0, 1, *pair)[0].sum() for pair in zip(x, groups, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(total))(x, groups), expected, atol=0.01)


@pytest.mark.exhaustive
def test_fits_under_jit_and_vmap(rng):
    x, keys = real.simulate_counts(rng, (2, 60)), jax.random.split(jax.random.key(0))
    results = jax.jit(jax.vmap(lambda x, key: jaxem.fit(COUNTS, x, real.COUNTS_START, key=key)))(x, keys)
    assert results.converged.all()
    for i, counts in enumerate(x):
        best = optimize.minimize(lambda p, x: -real.counts_on_grid(*p, x)[0].sum(), [1, 0.8], args=(counts,))
        np.testing.assert_allclose([results.params["mean"][i], results.params["scale"][i]], best.x, atol=1e-3)
        np.testing.assert_allclose(results.log_likelihood[i], -best.fun, atol=0.01)


def test_refusal():
    with pytest.raises(ValueError, match="num_draws must be"):
        jaxem.MonteCarlo(num_draws=0)
