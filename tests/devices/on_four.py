"""Tests that need four devices. `test_devices.py` runs them in a process of their own."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxem
from tests import chains, helpers
from tests.helpers import assert_close, gaussian_start

pytestmark = pytest.mark.usefixtures("unoptimized")

MODEL = jaxem.models.gaussian_mixture(2, "diag")
START = gaussian_start([[0.0, 1.0], [3.0, 3.0]], "diag")
X = helpers.blobs(np.random.default_rng(0), 40_000, gap=4)[0].astype(np.float32)


def spread(array, kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(("a", "b"))))


def stepped(data, start=START, model=MODEL, **options):
    return jaxem.fit(model, data, start, tol=0, max_steps=1, **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_data_matches_the_textbook(kind):
    data = spread(X, kind)
    result, expected = stepped(data), helpers.gaussian_step(START, X, "diag")
    assert_close(result.params, expected)
    with jax.set_mesh(data.sharding.mesh):
        values = jaxem.log_likelihood(MODEL, result.params, data)
        assert_close(values + 0 * data[:, 0], np.logaddexp(*helpers.gaussian_scores(expected, X, "diag").T))
    assert values.sharding.is_equivalent_to(data.sharding, 1)


def test_uneven_rows_have_the_same_start_and_fit(rng):
    x, weights = X[::4][:-1].copy(), rng.uniform(0.5, 2, 9999)
    x[:3000], weights[:3000] = np.inf, 0
    for steps in (0, 3):
        expected, result = (jaxem.fit(MODEL, x, weights=weights, tol=0, max_steps=steps, devices=n) for n in (None, 4))
        assert_close(result.params, expected.params, rtol=1e-5)
        assert_close(result.log_likelihood, expected.log_likelihood, rtol=1e-5)
    assert len(result.params["means"].devices()) == 4


def test_only_statistics_and_samples_cross():
    def means(data, weights):
        return stepped(data, None, weights=weights).params["means"]

    text = jax.jit(means).lower(spread(X), spread(np.ones(len(X), np.float32))).compile().as_text()
    crossing = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", text)
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", " ".join(crossing))]
    assert 0 < max(sizes) <= 4096 * 2


def test_derivative_in_the_data_under_jit():
    def loss(x):
        return jaxem.step(MODEL, START, x)["means"][0].sum()

    x = spread(X[::100], AxisType.Explicit)
    with jax.set_mesh(x.sharding.mesh):
        gradient = jax.jit(jax.grad(loss))(x)
    assert_close(gradient, jax.grad(loss)(X[::100]), rtol=1e-3, atol=1e-6)


def test_gradient_m_step_on_fewer_rows_than_fill_the_shards():
    x = np.array([-1.0, 0.5, 3.0, 4.5, 6.0])
    result = stepped(x, helpers.NORMAL_START, helpers.NORMALS, devices=jax.devices())
    assert_close(result.params, helpers.normal_step(helpers.NORMAL_START, x), rtol=2e-3)


def test_sequences(rng):
    model = jaxem.models.hmm(jaxem.families.Gaussian("diag"), 2)
    start = {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.2, 0.8]], "means": [[0.0], [2.0]]}
    start["covariances"] = np.ones((2, 1))
    data = [rng.normal(size=(n, 1)) + 3 * chains.sticky(rng, n)[:, None] for n in (1, 70, 37, 150, 9)]
    assert_close(stepped(data, start, model, devices=3).params, jaxem.step(model, start, data))


def test_groups(rng):
    x, groups = X[::400], rng.integers(20, size=100)
    assert_close(jaxem.step(MODEL, START, spread(x), groups=groups), jaxem.step(MODEL, START, x, groups=groups))


def test_kmeans():
    means = np.array([[0.0, 1.0], [3.0, 3.0]])
    nearest = ((X[:, None] - means) ** 2).sum(2).argmin(1)
    result = jaxem.step(jaxem.models.kmeans(2), {"means": means}, spread(X))
    assert_close(result["means"], np.stack([X[nearest == k].mean(0, np.float64) for k in range(2)]))


def test_a_bad_row_is_named():
    with pytest.raises(ValueError, match=r"infinite value.* row 39999, column 1"):
        stepped(spread(jnp.asarray(X).at[-1, 1].set(jnp.inf)))


@pytest.mark.parametrize("devices", [0, 5, [], "cpu", True])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="devices must"):
        stepped(X, devices=devices)
