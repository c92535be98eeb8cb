"""Each constraint's map to free coordinates, and the linear algebra under it."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxem
from jaxem import constraints, linalg

ALL = [
    constraints.positive,
    constraints.unit_interval,
    constraints.interval(-3, 5),
    constraints.interval(2, np.inf),
    constraints.interval(-np.inf, -1),
    constraints.simplex,
    constraints.positive_definite,
    constraints.ordered,
]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.sampled_from(ALL), st.integers(0, 2**32 - 1))
def test_free_coordinates_cover_the_set_and_nothing_else(constraint, seed):
    free = np.random.default_rng(seed).normal(size=(2, 3, 3)).astype(np.float32)
    interior = np.ones_like(free)
    value = constraint.from_free(free, interior, None)
    assert constraint.violation(np.asarray(value)) is None
    np.testing.assert_allclose(constraint.from_free(constraint.to_free(value, None), value, None), value, 1e-4, 1e-5)


@pytest.mark.parametrize("constraint", ALL)
def test_dimension_is_the_rank_of_the_map(constraint, rng):
    free = rng.normal(size=(3, 3)).astype(np.float32)
    jacobian = jax.jacfwd(constraint.from_free)(free, np.ones_like(free), None).reshape(9, 9)
    assert constraint.dimension(np.ones((3, 3), bool)) == np.linalg.matrix_rank(jacobian, tol=1e-4)


def test_a_fit_respects_constraints_that_bind(rng):
    x = rng.normal([3, 2, 1, 7], 1, (400, 4))
    model = jaxem.Model(
        lambda p, x, z: jax.scipy.stats.norm.logpdf(x, jax.numpy.append(p["rising"], p["capped"])).sum(),
        jaxem.Discrete(1),
        constraints={"rising": constraints.ordered, "capped": constraints.interval(0, 5)},
    )
    result = jaxem.fit(model, x, {"rising": [0, 1, 2], "capped": 1})
    best = [x[:, :3].mean()] * 3 + [5]
    assert result.converged
    np.testing.assert_allclose(result.log_likelihood, stats.norm.logpdf(x, best).sum(), rtol=1e-5)


@pytest.mark.parametrize("size", [1, 5, 17, 50])
def test_factor_matches_lapack(size, rng):
    tall = rng.normal(size=(3, 2 * size + 2, size))
    matrices = tall.mT @ tall
    roots, inverses = jax.jit(linalg.factor)(matrices)
    np.testing.assert_allclose(roots, np.linalg.cholesky(matrices), atol=1e-5)
    np.testing.assert_allclose(inverses, np.linalg.inv(np.linalg.cholesky(matrices)), atol=1e-5)


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("constraint", [constraints.unit_interval, {}])
def test_a_closed_form_may_round_past_the_boundary(constraint):
    """Two sums of the same responsibilities need not be equal."""
    model = jaxem.Model(
        lambda probs, x, z: jax.scipy.stats.bernoulli.logpmf(x, probs).sum(),
        jaxem.Discrete(1),
        constraints=constraint,
        statistics=lambda probs, x, z: (1 - 3e-7, x),
        maximize=lambda probs, sums: sums[1][0] / sums[0][0],
    )
    probs = jaxem.step(model, np.full(2, 0.5), np.array([[1.0, 0], [1, 1]]))
    assert probs[0] == 1
    np.testing.assert_allclose(probs[1], 0.5, rtol=1e-6)
