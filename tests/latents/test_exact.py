"""An E-step that the user has derived."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import optimize, stats

import jaxem
from jaxem.constraints import positive
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("unoptimized")


def unused(params, x, z):
    raise AssertionError


def one_way(params, sums):
    """A normal effect for each group, and noise of variance one."""
    size, total, squares = sums
    mean, variance = total / size, params["scale"] ** 2 + 1 / size
    within = -(squares - total * mean + (size - 1) * jnp.log(2 * jnp.pi) + jnp.log(size)) / 2
    effect = mean - (mean - params["mean"]) / (size * variance)
    return within + norm.logpdf(mean, params["mean"], jnp.sqrt(variance)), (1.0, effect)


def moments(x):
    return 1.0, x, x**2


def test_groups_with_half_a_closed_form(rng):
    groups = np.repeat(np.arange(20), rng.integers(1, 9, 20))
    x = rng.normal(3, 2, 20)[groups] + rng.normal(size=len(groups))

    def loss(p):
        return -stats.multivariate_normal.logpdf(x - p[0], cov=np.eye(len(x)) + p[1] ** 2 * (groups[:, None] == groups))

    best = optimize.minimize(loss, [3, 2])
    latent, constraints = jaxem.Exact(one_way, moments), {"scale": positive}
    model = jaxem.Model(unused, latent, constraints=constraints, maximize=lambda _, sums: {"mean": sums[1] / sums[0]})
    result = jaxem.fit(model, x, {"mean": 0.0, "scale": 1.0}, groups=groups)
    assert result.converged
    assert not result.approximate
    assert_close(result.params, {"mean": best.x[0], "scale": best.x[1]})
    assert_close(result.log_likelihood, -best.fun)
    assert_close(jaxem.posterior(model, result, x, groups=groups)[1].mean(), best.x[0])


def test_refusals():
    model = jaxem.Model(unused, jaxem.Exact(lambda params, x: params * x))
    with pytest.raises(ValueError, match="must return a pair"):
        jaxem.fit(model, [1.0, 2.0], 1.0)
    with pytest.raises(ValueError, match="groups needs"):
        jaxem.fit(model, [1.0, 2.0], 1.0, groups=[0, 0])
