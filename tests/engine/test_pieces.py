"""The pieces of a step, and the functions of single rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jaxem
from tests.helpers import (
    CLOSED_NORMALS,
    NORMAL_START,
    NORMALS,
    assert_close,
    blobs,
    gaussian_scores,
    gaussian_start,
    normal_step,
    two_normals,
)

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def random_params(rng):
    return {
        "weights": rng.dirichlet([2, 2]),
        "means": rng.normal(1, 2, 2),
        "scales": np.exp(rng.normal(0, 0.5, 2)),
    }


@seeded
@given(st.integers(0, 2**32 - 1))
def test_the_bound_touches_the_likelihood_and_lies_below_it_elsewhere(seed):
    rng = np.random.default_rng(seed)
    x, weights, here, there = two_normals(rng), rng.random(400), random_params(rng), random_params(rng)
    posterior = jaxem.e_step(NORMALS, here, x)

    def scores(p):
        return np.log(p["weights"]) + stats.norm.logpdf(x[:, None], p["means"], p["scales"])

    def bound(p):
        return jaxem.lower_bound(NORMALS, p, x, posterior, weights=weights)

    np.testing.assert_allclose(bound(here), weights @ special.logsumexp(scores(here), axis=1), rtol=1e-5)
    assert bound(there) < weights @ special.logsumexp(scores(there), axis=1)
    q = weights @ (np.asarray(posterior) * scores(there)).sum(1)
    np.testing.assert_allclose(jaxem.q_function(NORMALS, there, x, posterior, weights=weights), q, rtol=1e-5)
    np.testing.assert_allclose(bound(there), q + weights @ special.entr(np.asarray(posterior)).sum(1), rtol=1e-5)


@seeded
@given(st.integers(0, 2**32 - 1), st.sampled_from([NORMALS, CLOSED_NORMALS]))
def test_the_two_halves_make_a_textbook_step(seed, model):
    rng = np.random.default_rng(seed)
    x, params = two_normals(rng), random_params(rng)
    expected = normal_step(params, x)
    assert_close(jaxem.step(model, params, x), expected, rtol=2e-3, atol=2e-3)
    assert_close(jaxem.m_step(model, params, x, jaxem.e_step(model, params, x)), expected, rtol=2e-3, atol=2e-3)


def test_row_functions_over_several_blocks(rng):
    x, model = blobs(rng, 40_001, gap=2)[0], jaxem.models.gaussian_mixture(2)
    params = gaussian_start([[0, 0], [2, 2]])
    scores = gaussian_scores(params, x)
    np.testing.assert_allclose(jaxem.log_likelihood(model, params, x), special.logsumexp(scores, axis=1), rtol=1e-5)
    np.testing.assert_allclose(jaxem.posterior(model, params, x), special.softmax(scores, axis=1), atol=1e-5)
    np.testing.assert_array_equal(jaxem.predict(model, params, x), scores.argmax(1))


def test_an_impossible_row_is_marked():
    model = jaxem.Model(lambda p, x, z: jnp.log(p[z, x]), jaxem.Discrete(2))
    table = [[0.25, 0.25, 0], [0.25, 0.25, 0]]
    assert jaxem.log_likelihood(model, table, [0, 2]).tolist() == [np.log(np.float32(0.5)), -np.inf]
    assert jaxem.predict(model, table, [0, 2]).tolist() == [0, -1]


def test_derivatives_are_finite_at_a_probability_of_zero(rng):
    x, params = two_normals(rng), {**NORMAL_START, "weights": np.array([1.0, 0.0])}
    gradient = jax.grad(lambda p: jaxem.log_likelihood(NORMALS, p, x).sum())(params)
    assert_close(gradient["means"], np.array([(x + 1).sum() / 4, 0]))
    assert np.isfinite(gradient["weights"]).all()


def test_sampling_a_users_model():
    def draw(params, key, given):
        z_key, x_key = jax.random.split(key)
        z = jax.random.choice(z_key, 2, p=params["weights"])
        return given + params["means"][z] + params["scales"][z] * jax.random.normal(x_key), z

    shifts = np.arange(20_000.0) % 50
    x, z = jax.device_get(jaxem.sample(dataclasses.replace(NORMALS, sample=draw), NORMAL_START, 0, given=shifts))
    assert stats.kstest((x - shifts - NORMAL_START["means"][z]) / 2, "norm").pvalue > 0.01
    with pytest.raises(ValueError, match="sample hook"):
        jaxem.sample(NORMALS, NORMAL_START, 0, 3)
