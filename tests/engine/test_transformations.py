"""`fit` under jit, vmap, scan and derivatives, against eager fits and float64 finite differences."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm

import jaxem
from jaxem import Status
from tests.helpers import (
    CLOSED_NORMALS,
    NORMAL_START,
    NORMALS,
    assert_close,
    assert_derivatives,
    assert_monotone,
    blobs,
    gaussian_start,
    normal_log_joint,
    normal_maximum,
    two_normals,
)

pytestmark = [pytest.mark.filterwarnings("ignore::jaxem.FitWarning"), pytest.mark.usefixtures("unoptimized")]

TWO = jaxem.models.gaussian_mixture(2)
X = two_normals(np.random.default_rng(0), 120)


def score(result):
    return (result.params["means"] ** 2).sum() + result.params["weights"][0] + 0.01 * result.log_likelihood


@pytest.mark.exhaustive
def test_vmap_over_data_and_keys_matches_eager_fits(rng):
    sets = np.stack([blobs(rng, 200, gap=gap)[0] for gap in (3, 6, 1e5)])
    sets[1, :20, 0] = np.nan
    keys = jax.random.split(jax.random.key(0), 3)
    batch = jax.jit(jax.vmap(lambda x, key: jaxem.fit(TWO, x, key=key)))(sets, keys)
    assert batch.converged.all()
    for i in range(3):
        assert_close(
            jax.tree.map(lambda leaf, i=i: leaf[i], batch.params),
            jaxem.fit(TWO, sets[i], key=keys[i]).params,
            atol=1e-3,
        )


def test_scan_carries_a_result_with_its_optimizer_state_over_batches(rng):
    batches, steps = np.stack([two_normals(rng, 120) for _ in range(3)]), []
    fit = functools.partial(jaxem.fit, NORMALS, optimizer=optax.adam(0.01), tol=0, max_steps=2)
    first = expected = fit(X, NORMAL_START)
    for batch in batches:
        expected = fit(batch, expected)
    scanned, _ = jax.lax.scan(lambda result, x: (fit(x, result, callback=steps.append), None), first, batches)
    assert_close(scanned.params, expected.params)
    assert [each.step for each in steps] == [1, 2] * 3


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (NORMALS, {"restarts": 2}),
        pytest.param(NORMALS, {"optimizer": optax.adam(0.05)}, marks=pytest.mark.exhaustive),
        (NORMALS, {"tol": 0, "max_steps": 3}),
        pytest.param(NORMALS, {"tol": 0, "max_steps": 3, "optimizer": optax.adam(0.01)}, marks=pytest.mark.exhaustive),
        pytest.param(CLOSED_NORMALS, {"tol": 0, "max_steps": 3, "restarts": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=["implicit", "implicit after adam", "steps", "adam steps", "closed steps"],
)
def test_derivatives_in_data_weights_start_and_held_values(model, options, rng):
    def loss(inputs):
        x, weights, means, scales = inputs
        start = {"weights": np.array([0.5, 0.5]), "means": means, "scales": scales}
        result = jaxem.fit(model, x, start, weights=weights, fixed={"scales": [True, False]}, **options)
        later = jaxem.posterior(model, result.params, x)
        return (result.params["scales"] * result.params["means"]).sum() + later.max(1).mean() + 0.01 * result.objective

    assert_derivatives(loss, (X, 0.5 + rng.random(120), np.array([0.0, 3.0]), np.array([1.0, 1.5])))


@pytest.mark.parametrize("options", [{}, {"tol": 0, "max_steps": 3}], ids=["implicit", "steps"])
@pytest.mark.exhaustive
def test_first_and_second_derivatives_in_a_value_that_the_model_closes_over(options):
    def loss(theta):
        model = dataclasses.replace(
            NORMALS,
            log_joint=lambda p, x, z: normal_log_joint(p, x + theta[0] * jnp.tanh(x), z),
            log_prior=lambda p: -theta[1] * (p["means"] ** 2).sum(),
        )
        return score(jaxem.fit(model, X.astype(theta.dtype), NORMAL_START, **options))

    theta, h = np.array([0.2, 1.0]), 1e-3
    with jax.enable_x64(True):
        compiled = jax.jit(loss)
        line = [float(compiled(theta + t * h)) for t in (-1, 0, 1)]

    def along(t):
        return loss(theta.astype(np.float32) + t)

    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(along), (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(slope, (line[2] - line[0]) / (2 * h), rtol=2e-3)
    np.testing.assert_allclose(curvature, (line[2] - 2 * line[1] + line[0]) / h**2, rtol=1e-2)


@pytest.mark.exhaustive
def test_hessian_of_a_built_in_in_the_strength_of_its_prior(rng):
    x, model = blobs(rng, 120, gap=3)[0], jaxem.models.gaussian_mixture(2, prior=True)
    start = gaussian_start([[0, 0], [3, 3]])

    def loss(strength, dtype=np.float32):
        return jaxem.fit(model, x.astype(dtype), {**start, "prior_strength": strength}).params["covariances"].sum()

    with jax.enable_x64(True):
        line = [float(loss(5 + 0.05 * t, np.float64)) for t in (-1, 0, 1)]
    np.testing.assert_allclose(jax.hessian(loss)(5.0), (line[2] - 2 * line[1] + line[0]) / 0.05**2, rtol=1e-2)


def test_a_fit_that_stopped_short_has_nan_derivatives_in_its_lane_only():
    def loss(x, means):
        result = jaxem.fit(CLOSED_NORMALS, x, {**NORMAL_START, "means": means}, max_steps=6)
        return result.params["means"].sum(), result.status

    sets, starts = np.stack([X, X + 20 * (np.arange(120) % 4 == 0)]), np.array([[-1.0, 4], [0, 23]])
    (to_data, to_start), status = jax.jit(jax.vmap(jax.grad(loss, (0, 1), has_aux=True)))(sets, starts)
    assert status.tolist() == [Status.MAX_STEPS, Status.CONVERGED]
    assert np.isnan(to_data[0]).all()
    assert np.isnan(to_start[0]).all()
    np.testing.assert_allclose(to_data[1], np.where(np.arange(120) % 4 == 0, 1 / 30, 1 / 90), rtol=1e-3)
    assert (to_start[1] == 0).all()


@pytest.mark.exhaustive
def test_an_empty_component_a_floor_and_missing_entries(rng):
    x = np.r_[blobs(rng, 100, gap=3)[0], [[20, 20], [21, 22]]]
    gaps = np.where((rng.random(x.shape) < 0.1) & (x < 10), np.nan, 0)
    start = gaussian_start([[0, 0], [3, 3], [20, 21], [1e3, 1e3]])
    model = jaxem.models.gaussian_mixture(4)
    result = jaxem.fit(model, x + gaps, start)
    assert (result.collapsed[2], result.emptied[3], result.converged) == (True, True, True)

    def loss(inputs):
        x, means = inputs
        params = jaxem.fit(model, x + gaps.astype(x.dtype), {**start, "means": means}).params
        return params["means"].sum() + params["covariances"].sum() + params["weights"][0]

    assert_derivatives(loss, (x, start["means"].astype(float)))


def test_probabilities_of_zero(rng):
    probs = np.array([[0, 0.7, 0.2, 0.9, 0.1], [0.8, 1, 0.9, 0.2, 0.7]])
    x = rng.random((120, 5)) < probs[np.arange(120) % 2]
    model = jaxem.models.mixture(jaxem.families.Bernoulli(), 2)

    def loss(weights):
        start = {"weights": [0.5, 0.5], "probs": np.where(probs == 1, 0.9, probs)}
        result = jaxem.fit(model, x.astype(weights.dtype), start, weights=weights)
        return (result.params["probs"] ** 2).sum() + 0.01 * result.log_likelihood

    assert_derivatives(loss, 0.5 + rng.random(120))


def test_an_unidentified_direction_spoils_only_the_losses_that_depend_on_it():
    model = jaxem.Model(lambda p, x, z: norm.logpdf(x, p[0] + p[1]), jaxem.Discrete(1))

    @jax.jit
    def gradient(direction):
        return jax.grad(lambda x: jaxem.fit(model, x, jnp.array([0.0, 1.0])).params @ direction)(X)

    np.testing.assert_allclose(gradient(np.array([1.0, 1.0])), 1 / 120, rtol=1e-4)
    assert np.isnan(gradient(np.array([1.0, 0.0]))).all()


@pytest.mark.exhaustive
def test_derivatives_over_many_blocks_on_the_fast_kernel(rng):
    start = gaussian_start([[0, 0], [2, 2]], "diag")
    model = jaxem.models.gaussian_mixture(2, "diag")
    assert_derivatives(lambda x: score(jaxem.fit(model, x, start)), blobs(rng, 40_001, gap=2)[0])


@pytest.mark.exhaustive
def test_the_implicit_derivative_is_matrix_free(rng):
    x = rng.normal(size=(32, 100_000)).astype(np.float32)
    model = jaxem.Model(lambda p, x, z: -0.5 * ((x - p) ** 2).sum(), jaxem.Discrete(1))
    gradient = jax.jit(jax.grad(lambda x: (jaxem.fit(model, x, jnp.zeros(100_000)).params ** 2).sum()))(x)
    # The fit and the solve both bound their error over all coordinates together.
    expected = np.tile(x.mean(0) / 16, (32, 1))
    assert np.linalg.norm(gradient - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.exhaustive
def test_memory_of_a_derivative_through_the_steps():
    n, k, steps = 200_000, 64, 100
    model = dataclasses.replace(CLOSED_NORMALS, latent=jaxem.Discrete(k))
    start = {"weights": np.full(k, 1 / k), "means": np.arange(k), "scales": np.ones(k)}
    program = jax.jit(jax.grad(lambda x: score(jaxem.fit(model, x, start, tol=0, max_steps=steps))))
    memory = program.lower(jax.ShapeDtypeStruct((n,), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < n * k * 4 / 2


def test_a_mixture_of_neural_experts(rng):
    def network(layers, x):
        return jnp.tanh(x * layers["w1"] + layers["b1"]) @ layers["w2"]

    def log_joint(params, row, z):
        expert = jax.tree.map(lambda leaf: leaf[z], params["experts"])
        return jax.nn.log_softmax(params["gate"])[z] + norm.logpdf(row["y"], network(expert, row["x"]), 0.3)

    x = rng.uniform(-2, 2, 400)
    data = {
        "x": x,
        "y": np.where(np.arange(400) % 2, np.sin(2 * x) + 2, -(x**2) / 2) + 0.3 * rng.normal(size=400),
    }
    start = {
        "gate": np.zeros(2),
        "experts": {name: 0.5 * rng.normal(size=(2, 8)) for name in ("w1", "b1", "w2")},
    }
    model = jaxem.Model(log_joint, jaxem.Discrete(2))
    result = jaxem.fit(model, data, start, optimizer=optax.adam(0.03), max_steps=150)
    assert_monotone(result)
    assert result.log_likelihood / 400 > np.log(0.5) + norm.logpdf(0.3, 0, 0.3) - 0.1


@pytest.mark.exhaustive
def test_a_symmetric_start_is_left_under_jit():
    start = {"weights": [0.5, 0.5], "means": [1.0, 1.0], "scales": [2.0, 2.0]}
    means = jax.jit(lambda x: jaxem.fit(CLOSED_NORMALS, x, start).params["means"])(X)
    np.testing.assert_allclose(np.sort(means), normal_maximum(NORMAL_START, X)["means"], atol=1e-3)
