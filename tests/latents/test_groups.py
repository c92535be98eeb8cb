"""Rows that share a discrete z, against enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import poisson
from scipy import special, stats

import jaxem
from jaxem.constraints import positive, simplex
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("unoptimized")

START = {"weights": np.array([0.2, 0.3, 0.5]), "rates": np.array([[1.0], [3.0], [6.0]])}
WRITTEN = jaxem.Model(
    lambda params, x, z: poisson.logpmf(x, params["rates"][z]).sum(),
    jaxem.Discrete(3, log_latent=lambda params, z: jnp.log(params["weights"][z])),
    constraints={"weights": simplex, "rates": positive},
)
BUILT_IN = jaxem.models.mixture(jaxem.families.Poisson(), 3)


@pytest.fixture
def grouped(rng):
    groups = rng.permutation(np.repeat(np.arange(30), [500, *rng.integers(1, 6, 29)]))
    return rng.poisson(rng.choice([0.5, 4, 9], 30)[groups])[:, None].astype(float), groups


def enumerate_groups(x, members):
    scores = members @ stats.poisson.logpmf(x, START["rates"].T) + np.log(START["weights"])
    return special.logsumexp(scores, axis=1), special.softmax(scores, axis=1)


@pytest.mark.parametrize("model", [WRITTEN, BUILT_IN], ids=["written", "built-in"])
def test_against_enumeration(model, grouped, rng):
    x, groups = grouped
    members = np.arange(30)[:, None] == groups
    evidence, probabilities = enumerate_groups(x, members)
    assert_close(jaxem.log_likelihood(model, START, x, groups=groups), evidence)
    assert_close(jaxem.posterior(model, START, x, groups=groups), probabilities)
    np.testing.assert_array_equal(jaxem.predict(model, START, x, groups=groups), probabilities.argmax(1))

    weights = rng.integers(1, 4, len(x))
    probabilities = enumerate_groups(x, members * weights)[1]
    shares = probabilities[groups] * weights[:, None]
    expected = {"weights": probabilities.mean(0), "rates": shares.T @ x / shares.sum(0)[:, None]}
    assert_close(jaxem.step(model, START, x, groups=groups, weights=weights), expected, rtol=1e-3)


def test_traced_groups_leave_no_empty_ones(grouped):
    x, groups = grouped
    traced = jax.jit(lambda groups: jaxem.step(BUILT_IN, START, x, groups=groups))(groups)
    assert_close(traced, jaxem.step(BUILT_IN, START, x, groups=groups))
