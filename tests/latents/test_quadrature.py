"""Quadrature and Laplace against grids, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, gamma, norm, poisson
from scipy import optimize, stats

import jaxem
from tests.helpers import assert_close, quiet_fit
from tests.latents import real_models as real

pytestmark = pytest.mark.usefixtures("unoptimized")

FINE = jaxem.Quadrature(25, log_latent=real.counts_prior)
LAPLACE = jaxem.Laplace((), real.counts_prior)
CLOSED_FORM = {"statistics": real.counts_statistics, "maximize": real.counts_maximize}


def maximum(log_likelihood):
    options = {"xatol": 1e-7, "fatol": 1e-10}
    found = optimize.minimize(lambda p: -log_likelihood(*p), [1.0, 1.0], method="Nelder-Mead", options=options)
    return dict(zip(["mean", "scale"], found.x, strict=True)), -found.fun


def laplace_by_hand(mean, scale, x):
    z = np.log(x + 0.5)
    for _ in range(30):
        z += (x - np.exp(z) - (z - mean) / scale**2) / (np.exp(z) + scale**-2)
    joint = stats.poisson.logpmf(x, np.exp(z)) + stats.norm.logpdf(z, mean, scale)
    return (joint + np.log(2 * np.pi / (np.exp(z) + scale**-2)) / 2).sum()


def test_normal_posteriors_at_any_place_and_scale(rng):
    def log_joint(params, x, z):
        return norm.logpdf(z, 0, x[2]) + norm.logpdf(x[0], z, x[1]) + 0 * params

    noise = 10 ** rng.uniform(-6, 6, 300)
    spread = noise * 10 ** rng.uniform(-2, 4.5, 300)
    x = np.c_[rng.normal(size=300) * np.hypot(noise, spread), noise, spread].astype("f4").astype(float)
    variance = 1 / (x[:, 1] ** -2 + x[:, 2] ** -2)
    for latent in (jaxem.Quadrature(15), jaxem.Laplace(())):
        model = jaxem.Model(log_joint, latent)
        expected = stats.norm.logpdf(x[:, 0], 0, np.hypot(x[:, 1], x[:, 2]))
        np.testing.assert_allclose(jaxem.log_likelihood(model, 0.0, x), expected, atol=1e-4)
        found = jaxem.posterior(model, 0.0, x)
        assert (abs(found.mean - x[:, 0] * variance / x[:, 1] ** 2) < 0.01 * np.sqrt(variance)).all()
        np.testing.assert_allclose(found.covariance, variance, rtol=1e-2)


def test_awkward_posteriors():
    def log_joint(params, x, z):
        kinds = [
            lambda: cauchy.logpdf(z, x[1], 30) + norm.logpdf(z, x[1], 1000) + 20 * cauchy.logpdf(z, x[1] + 5, 20),
            lambda: gamma.logpdf(z, 3) + poisson.logpmf(x[1], z),
            lambda: norm.logpdf(z, 0, 30) + x[1] * z - jnp.exp(z),
            lambda: norm.logpdf(z, 0, 30) + z * 30 - x[1] * jnp.exp(z),
            lambda: jnp.where(z < -40, norm.logpdf(z, x[1], 2), -jnp.inf),
            lambda: -jnp.inf * jnp.ones_like(z),
        ]
        return params + jax.lax.switch(x[0].astype(int), kinds)

    x = np.array([[0, 5e3], [1, 40], [2, 2e3], [3, 1e12], [4, -70], [5, 0]])
    grids = np.linspace([4.9e3, 1, 7, -27, -90], [5.1e3, 60, 8, -22, -50], 20001).T
    evaluate = jax.jit(jax.vmap(log_joint, (None, None, 0)))
    with jax.enable_x64(True):
        expected = np.array([real.on_grid(np.array(evaluate(0.0, x[i], z)), z) for i, z in enumerate(grids)]).T
    model = jaxem.Model(log_joint, jaxem.Quadrature(15))
    evidence, found = jaxem.log_likelihood(model, 0.0, x), jaxem.posterior(model, 0.0, x)
    assert_close(evidence, np.r_[expected[0], -np.inf], rtol=1e-6, atol=1e-4)
    assert_close(found.mean[:5], expected[1])
    assert_close(found.covariance[:5], expected[2], rtol=3e-3)
    assert np.isnan(found.mean[5])


def test_mode_leaves_a_saddle_at_the_origin():
    model = jaxem.Model(lambda params, x, z: norm.logpdf(x, z**2, params), jaxem.Laplace(()))
    assert_close(abs(jaxem.predict(model, 0.1, [4.0, 900.0])), np.array([2.0, 30.0]))


def test_fit_with_weights_matches_a_grid(rng):
    values, weights = np.unique(real.simulate_counts(rng), return_counts=True)
    params, best = maximum(lambda *p: weights @ real.counts_on_grid(*p, values)[0])
    # The last row is impossible, and has no weight.
    result = jaxem.fit(real.counts_model(FINE), np.r_[values, -1], real.COUNTS_START, weights=np.r_[weights, 0])
    assert result.converged
    assert result.approximate
    assert_close(result.params, params, atol=2e-4)
    assert_close(result.log_likelihood, best, rtol=1e-6)


@pytest.mark.exhaustive
def test_unequal_groups_match_a_grid(rng):
    groups = rng.permutation(np.repeat(np.arange(40), [3000, 200, *rng.integers(1, 5, 38)]))
    x = rng.poisson(np.exp(rng.normal(1, 0.8, 40))[groups]).astype(float)
    weights = rng.integers(0, 3, len(x)).astype(float)
    sums, sizes = np.bincount(groups, weights * x), np.bincount(groups, weights)
    grid = np.linspace(-6, 8, 3501)
    likelihood = np.outer(sums, grid) - np.outer(sizes, np.exp(grid))

    def integrals(mean, scale):
        return real.on_grid(likelihood + stats.norm.logpdf(grid, mean, scale), grid)

    params, best = maximum(lambda *p: integrals(*p)[0].sum())
    result = jaxem.fit(real.counts_model(FINE), x, real.COUNTS_START, groups=groups, weights=weights)
    assert result.converged
    assert_close(result.params, params, atol=2e-4)
    assert_close(result.log_likelihood, best + weights @ stats.poisson.logpmf(x, 1) + weights.sum(), rtol=1e-6)

    def posterior(groups):
        return jaxem.posterior(real.counts_model(FINE), params, x, groups=groups)

    _, mean, variance = real.counts_on_grid(params["mean"], params["scale"], x, groups)
    found = jax.jit(posterior)(groups)
    assert_close((found.mean[:40], found.covariance[:40]), (mean, variance), atol=1e-5, rtol=1e-3)


def test_laplace_maximizes_its_own_objective(rng):
    x = real.simulate_counts(rng)
    params, best = maximum(lambda *p: laplace_by_hand(*p, x))
    result = jaxem.fit(real.counts_model(LAPLACE, **CLOSED_FORM), x, real.COUNTS_START)
    assert result.converged
    assert_close(result.params, params, atol=2e-4)
    assert_close(result.log_likelihood, best, rtol=1e-6)


def test_a_wrong_closed_form_is_still_caught(rng):
    def maximize(params, stats):
        return {"mean": params["mean"] - 0.3, "scale": params["scale"]}

    model = real.counts_model(LAPLACE, statistics=real.counts_statistics, maximize=maximize)
    result = quiet_fit(model, real.simulate_counts(rng), real.COUNTS_START, tol=0, max_steps=5)
    assert result.status == jaxem.Status.DECREASED


def test_gradient_of_q_is_that_of_a_short_rule(rng, x64):
    def log_joint(params, x, z):
        rates = params @ z
        return x @ rates - jnp.exp(rates).sum() - z @ z / 2

    model = jaxem.Model(log_joint, jaxem.Quadrature(2, (2,)))
    x, params, direction = rng.poisson(2, (6, 3)).astype(float), rng.normal(size=(3, 2)), rng.normal(size=(3, 2))
    posterior = jaxem.e_step(model, params, x)

    def slope(function):
        return (function(params + 1e-5 * direction) - function(params - 1e-5 * direction)) / 2e-5

    expected = slope(lambda at: jaxem.log_likelihood(model, at, x).sum())
    np.testing.assert_allclose(slope(lambda at: jaxem.q_function(model, at, x, posterior)), expected, rtol=1e-7)


def test_second_derivatives_follow_the_mode(rng, x64):
    x = real.simulate_counts(rng, 20)

    def total(scale):
        return jaxem.log_likelihood(real.counts_model(LAPLACE), {"mean": 0.5, "scale": scale}, x).sum()

    values = [laplace_by_hand(0.5, 0.7 + step, x) for step in (-1e-4, 0, 1e-4)]
    found = jax.jit(lambda at: jax.jvp(jax.grad(total), (at,), (1.0,)))(0.7)
    np.testing.assert_allclose(found, [(values[2] - values[0]) / 2e-4, np.diff(values, 2)[0] / 1e-8], rtol=1e-5)


@pytest.mark.exhaustive
def test_derivative_of_a_fit(rng):
    x, tilt = real.simulate_counts(rng, 50), rng.normal(size=50)

    def scale(step):
        model = real.counts_model(LAPLACE, **CLOSED_FORM)
        return jaxem.fit(model, x, real.COUNTS_START, weights=1 + step * tilt).params["scale"]

    def by_hand(step):
        shares = 1 + step * tilt
        values = np.unique(x)
        weights = shares @ (x[:, None] == values)
        return maximum(lambda *p: weights @ [laplace_by_hand(*p, value) for value in values])[0]

    expected = (by_hand(0.01)["scale"] - by_hand(-0.01)["scale"]) / 0.02
    np.testing.assert_allclose(jax.grad(scale)(0.0), expected, rtol=5e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxem.Quadrature(0), "num_points must be"),
        (lambda: jaxem.Quadrature(20, (10,)), "too many nodes"),
        (lambda: jaxem.Laplace((0,)), "shape must be"),
        (lambda: jaxem.Laplace((), 3), "log_latent must be"),
        (lambda: jaxem.predict(real.counts_model(jaxem.Laplace(2)), real.COUNTS_START, [1.0]), "must return a scalar"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_probability_that_rounds_to_one_has_a_derivative():
    def log_joint(slope, x, z):
        return jax.scipy.stats.bernoulli.logpmf(x, jax.nn.sigmoid(slope * z + 20)) + norm.logpdf(z, slope)

    model = jaxem.Model(log_joint, jaxem.Quadrature(11))
    value, gradient = jax.value_and_grad(lambda slope: jaxem.log_likelihood(model, slope, np.ones(1))[0])(1.0)
    np.testing.assert_allclose([value, gradient], 0, atol=1e-5)
