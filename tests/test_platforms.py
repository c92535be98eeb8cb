"""Every built-in's fit lowers for accelerators, through the code that is chosen for them, and stays on the device."""

import jax
import numpy as np
import pykalman
import pytest

import jaxem
from benchmarks.accelerator.catalogue import catalogue
from benchmarks.accelerator.works import WORKS, Work
from jaxem.latents.grouping import group_sums
from jaxem.latents.latent import Sequential
from tests.chains import potentials, recursion
from tests.helpers import assert_close, gaussian_start, gaussian_step

MODELS = catalogue(40_000)


@pytest.fixture(scope="module")
def as_accelerator():
    with pytest.MonkeyPatch.context() as patch:
        jax.clear_caches()
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield


@pytest.mark.parametrize("work", [WORKS[1], WORKS[2], WORKS[4], WORKS[6]], ids=str)
def test_memory_at_full_size(work, unoptimized):
    start = work._replace(n=1).simulate()[1]
    shape = (work.sequences, work.n, work.d) if work.sequences else (work.n, work.d)
    step = jax.jit(lambda x, start: jaxem.step(work.model(), start, x))
    used = step.lower(jax.ShapeDtypeStruct(shape, np.float32), start).compile().memory_analysis().temp_size_in_bytes
    # A chain keeps a few tables of T × K. A mixture keeps nothing that grows with the rows.
    assert used < (8 * 4 * work.sequences * work.n * work.k if work.sequences else 200e6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_memory_of_a_whole_fit(name, unoptimized):
    """Even with two components and four columns, a fit holds only some dozens of numbers a row."""
    (model, data), size = MODELS[name], 4_000_000
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), data)
    fit = jax.jit(lambda data: jaxem.fit(model, data, tol=0, max_steps=2).params)
    numbers = fit.lower(shapes).compile().memory_analysis().temp_size_in_bytes / (4 * size)
    assert numbers < (128 if isinstance(model.latent, Sequential) else 24)


@pytest.mark.exhaustive
def test_complete_data_does_not_pay_much_for_the_gaps_it_might_have_had(unoptimized):
    work = Work("full", 100_000, 64, 64)
    fit, start = jax.jit(lambda x, start: jaxem.fit(work.model(), x, start).params), work._replace(n=1).simulate()[1]
    program = fit.lower(jax.ShapeDtypeStruct((work.n, work.d), np.float32), start).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize("name", MODELS)
def test_lowering(name, as_accelerator):
    model, data = MODELS[name]
    options = {} if name in ("full", "HMM") else {"tol": 0, "max_steps": 2}
    traced = jax.jit(lambda data: jaxem.fit(model, data, **options).params).trace(data)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "callback" not in text
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


def test_the_accelerators_way_gives_the_same_step(as_accelerator, unoptimized):
    (model, x), means = MODELS["k-means"], np.array([[299.0] * 4, [303.0] * 4])
    nearest = ((x[:, None] - means) ** 2).sum(2).argmin(1)
    expected = np.array([x[nearest == k].mean(0, dtype=np.float64) for k in range(2)])
    assert_close(jaxem.step(model, {"means": means}, x)["means"], expected, rtol=1e-6)


@pytest.mark.parametrize("concentration", [0.01, 10])
def test_sums_of_many_groups(concentration, as_accelerator, rng):
    groups = (rng.choice(201, 13_001, p=rng.dirichlet(np.full(201, concentration))) - 1).astype(np.int32)
    groups[:70], values = -1, rng.normal(size=(13_001, 3)).astype(np.float32)
    expected = (groups == np.arange(200)[:, None]) @ values.astype(float)
    assert_close(jax.jit(group_sums, static_argnums=2)(groups, values, 200), expected, atol=1e-4)


def test_sums_over_long_blocks_do_not_drift(as_accelerator, rng):
    x = rng.normal(100, 1, (2_000_000, 1)).astype(np.float32)
    start = gaussian_start([[100.0]])
    assert_close(jaxem.step(jaxem.models.gaussian_mixture(1), start, x), gaussian_step(start, x), rtol=5e-6, atol=0)


def test_a_chain_counts_its_pairs_after_the_scan(as_accelerator, unoptimized):
    work = Work("HMM", 3000, 2, 8, sequences=1)
    x, start = work.simulate()
    pairs = recursion(*potentials(start, x[0]))[2].sum(0)
    assert_close(jaxem.step(work.model(), start, x)["transitions"], pairs / pairs.sum(1, keepdims=True))


@pytest.mark.parametrize("noise", [1, 1e-6])
def test_the_lanes_of_a_long_series_are_joined_at_once(noise, as_accelerator, unoptimized, rng):
    """With next to no noise, the state is never forgotten."""
    y = np.where(np.arange(3000) % 7, rng.normal(size=3000), np.nan)[:, None]
    params = {f"{part}_covariance": np.eye(1) for part in ("initial", "emission")} | {"dynamics_covariance": [[noise]]}
    params |= {"dynamics": [[1.0]], "emission": [[1.0]], "initial_mean": [0.0]}
    params |= {"dynamics_bias": [0.0], "emission_bias": [0.0]}
    peer = pykalman.KalmanFilter([[1]], [[1]], [[noise]], [[1]], initial_state_covariance=[[1]])
    found = jaxem.posterior(jaxem.models.linear_gaussian_ssm(1), params, y)
    assert_close(tuple(found), peer.smooth(np.ma.masked_invalid(y)), atol=1e-4, rtol=1e-3)
