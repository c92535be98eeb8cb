"""Less common ways to call the engine, and mistakes that must not pass silently."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm

import jaxem
from jaxem import Status
from tests.helpers import (
    NORMAL_START,
    NORMALS,
    assert_close,
    gaussian_start,
    normal_log_joint,
    normal_maximum,
    two_normals,
)

X = two_normals(np.random.default_rng(0))
pytestmark = pytest.mark.usefixtures("unoptimized")


def test_an_optimizer_that_settled_moves_again_on_a_new_batch():
    optimizer = optax.adam(0.05)
    settled = jaxem.fit(NORMALS, X, NORMAL_START, optimizer=optimizer, tol=0, max_steps=150)
    moved = jaxem.fit(NORMALS, X + 1, settled, optimizer=optimizer, tol=0, max_steps=150)
    np.testing.assert_allclose(moved.params["means"], settled.params["means"] + 1, atol=0.01)


def test_vmap_over_learning_rates():
    def gain(rate):
        history = jaxem.fit(NORMALS, X, NORMAL_START, optimizer=optax.sgd(rate), tol=0, max_steps=1).history
        return history[1] - history[0]

    small, large = jax.vmap(gain)(jnp.array([1e-3, 1e-2]))
    assert 0 < 5 * small < large


def test_a_forgotten_constraint_is_not_convergence():
    with pytest.warns(jaxem.FitWarning, match="constraint"):
        result = jaxem.fit(jaxem.Model(normal_log_joint, jaxem.Discrete(2)), X, NORMAL_START)
    assert result.status == Status.NOT_FINITE


def test_a_short_parameter_that_log_joint_completes_and_a_nested_name():
    def log_joint(params, x, z):
        weights = jnp.append(params["first"], 1 - params["first"].sum())
        return jnp.log(weights[z]) + norm.logpdf(x, params["normal"]["means"][z], params["normal"]["scale"])

    model = jaxem.Model(log_joint, jaxem.Discrete(2), constraints={"first": jaxem.constraints.unit_interval})
    result = jaxem.fit(model, X, {"first": [0.5], "normal": {"means": [0, 3], "scale": 1}}, fixed="normal/scale")
    best = normal_maximum({**NORMAL_START, "scales": np.ones(2)}, X, fixed=["scales"])
    np.testing.assert_allclose(result.params["first"], best["weights"][:1], atol=1e-4)


def test_sequences_of_arrays_stand_for_one_array():
    model, x = jaxem.models.gaussian_mixture(2), X.reshape(-1, 2)
    loose = {"weights": (0.5, 0.5), "means": [[0.0, 0.0], [3.0, 3.0]], "covariances": [np.eye(2)] * 2}
    expected = jaxem.log_likelihood(model, gaussian_start(loose["means"]), x)
    assert_close(jax.jit(lambda params: jaxem.log_likelihood(model, params, x))(loose), expected)


@pytest.mark.parametrize("held", [True, [[True], [False]]], ids=["all", "one"])
def test_a_held_narrow_spike_has_no_floor(held):
    x, start = np.r_[np.zeros(100), X[:200]], {"means": [0, 0], "covariances": [1e-8, 2], "weights": [0.5, 0.5]}
    result = jaxem.fit(jaxem.models.gaussian_mixture(2, "diag"), x, start, fixed={"covariances": held, "means": True})
    np.testing.assert_allclose(result.params["weights"], [1 / 3, 2 / 3], atol=1e-3)


@pytest.mark.parametrize(
    "model", [jaxem.models.kmeans(2), jaxem.models.kmeans(2, soft=True), jaxem.models.gaussian_mixture(2)]
)
def test_built_in_models_pickle(model):
    assert pickle.loads(pickle.dumps(model)) == model != jaxem.models.kmeans(3)
