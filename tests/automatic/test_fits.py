"""Fits on the fast path, against float64 formulas: where it runs, and where it must give way."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm, poisson, t
from scipy import special, stats

import jaxem
from jaxem import constraints, families, models
from jaxem.engine.inference import obstacle
from tests import helpers
from tests.helpers import NORMAL_CONSTRAINTS, NORMAL_START, assert_close, two_normals

pytestmark = pytest.mark.usefixtures("unoptimized")

NORMALS = jaxem.Model(helpers.normal_log_joint, jaxem.Discrete(2), constraints=NORMAL_CONSTRAINTS)
POISSONS = jaxem.Model(helpers.poisson_log_joint, jaxem.Discrete(2), constraints=helpers.POISSON_CONSTRAINTS)
X = two_normals(np.random.default_rng(0), 600).astype(np.float32)
# Two tight clusters, far apart.
FAR = (np.random.default_rng(1).normal(size=600) + 1e4 * (np.arange(600) % 3 == 0)).astype(np.float32)
FAR_START = {**NORMAL_START, "means": np.array([0.5, 1e4 + 0.5])}


def normal_maximum(start, x):
    return helpers.normal_maximum(start, x, steps=1000)


def exact(x):
    return np.asarray(x, np.float64)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_fit_stays_fast_under_an_offset(offset):
    x, start = X + np.float32(offset), {**NORMAL_START, "means": NORMAL_START["means"] + offset}
    result, desired = jaxem.fit(NORMALS, x, start), normal_maximum(start, exact(x))
    assert result.fast_path
    assert_close(result.params, desired, rtol=0, atol=1e-3 + 5e-7 * offset)
    assert obstacle(NORMALS, start, x) is None


def test_it_can_be_switched_off():
    model = helpers.NORMALS
    assert "automatic=False" in obstacle(model, NORMAL_START, X)
    with pytest.raises(ValueError, match="automatic must be"):
        dataclasses.replace(NORMALS, automatic="no")


@pytest.mark.parametrize("scale", [2.0, 300.0])
def test_distant_clusters_take_the_general_path(scale):
    """From the wide start, only the M-step can see that the sums are too coarse."""
    start = {**FAR_START, "scales": np.full(2, scale)}
    result, desired = jaxem.fit(NORMALS, FAR, start), normal_maximum(start, exact(FAR))
    assert not result.fast_path
    assert_close(result.params, desired, rtol=2e-7, atol=1e-3)
    assert_close(jaxem.step(NORMALS, start, FAR), jaxem.step(helpers.NORMALS, start, FAR), rtol=0, atol=0)
    assert "lose too many digits" in obstacle(NORMALS, result.params, FAR)


def test_a_fit_returns_to_the_fast_path():
    start, steps = {**NORMAL_START, "scales": np.full(2, 0.01)}, []
    result = jaxem.fit(NORMALS, X, start, callback=lambda progress: steps.append(progress.step))
    assert obstacle(NORMALS, start, X) is not None
    assert result.fast_path
    assert steps == list(range(1, int(result.num_steps) + 1))
    assert_close(result.params, normal_maximum(start, exact(X)), atol=1e-3)


def test_a_failed_restart_is_not_lost():
    """The first run needs the general path and is the best. The others start nearby."""
    x = FAR[:90]
    result = jaxem.fit(NORMALS, x, FAR_START, restarts=2, tol=0, max_steps=2)
    assert_close(helpers.by_first_mean(result.params), normal_maximum(FAR_START, exact(x)), rtol=2e-7, atol=1e-3)


@pytest.mark.exhaustive
def test_under_transformations_the_data_chooses_the_path():
    def first_scale(x, start):
        result = jaxem.fit(NORMALS, x, start)
        return result.params["scales"][0], result.fast_path

    differentiated = jax.jit(jax.vmap(jax.grad(first_scale, has_aux=True)))
    for members, is_fast in (([(X, NORMAL_START)] * 2, True), ([(X, NORMAL_START), (FAR, FAR_START)], False)):
        gradients, fast_path = differentiated(*jax.tree.map(lambda *leaves: np.stack(leaves), *members))
        assert fast_path.tolist() == [is_fast] * 2
        for gradient, (x, start) in zip(exact(gradients), members, strict=True):
            direction = np.sin(exact(x))
            low, high = (normal_maximum(start, exact(x) + h * direction)["scales"][0] for h in (-1e-4, 1e-4))
            assert_close(gradient @ direction, (high - low) / 2e-4, rtol=3e-3)


def test_a_weight_of_zero_stays_fast():
    result = helpers.quiet_fit(NORMALS, X, {**NORMAL_START, "weights": np.array([0.0, 1.0])})
    assert result.fast_path
    assert_close(result.params["means"], np.array([-1, X.mean()]), atol=1e-4)


def test_the_support_is_checked_on_the_data_in_hand(rng):
    counts, start = rng.poisson([2000, 3000] * 50), {"weights": np.array([0.5, 0.5]), "rates": np.array([1e3, 4e3])}
    weights = np.ones(100)
    assert jaxem.fit(POISSONS, counts, start, weights=weights).fast_path
    counts[7] = -1
    with pytest.raises(ValueError, match="row 7"):
        jaxem.fit(POISSONS, counts, start, weights=weights)
    assert "outside the support" in obstacle(POISSONS, start, counts)
    weights[7] = 0
    result = jaxem.fit(POISSONS, counts, start, weights=weights)
    assert_close(
        result.params["rates"], np.array([counts[::2].mean(), np.average(counts[1::2], weights=weights[1::2])])
    )


def test_rows_are_answered_exactly(rng):
    """Enough rows for the fast path to be tried. Far clusters and an impossible row must not spoil it."""
    x = rng.normal(size=1 << 16).astype(np.float32)
    traced = jax.jit(lambda params, x: jaxem.log_likelihood(NORMALS, params, x))
    for params, rows in ((NORMAL_START, x), (FAR_START, x + np.float32(1e4) * (np.arange(len(x)) == 5))):
        scores = np.log(params["weights"]) + stats.norm.logpdf(exact(rows)[:, None], params["means"], params["scales"])
        assert_close(jaxem.log_likelihood(NORMALS, params, rows), special.logsumexp(scores, 1), 1e-5)
        assert_close(traced(params, rows), special.logsumexp(scores, 1), 1e-5)


def test_a_rare_category_is_fitted_though_a_subset_misses_it(rng):
    codes = rng.integers(2, size=20_000)
    codes[[11, 9001]] = 2
    y = (rng.normal(size=len(codes)) + 3 * codes).astype(np.float32)
    model = jaxem.Model(lambda means, x, z: norm.logpdf(x["y"], means[x["codes"]]), jaxem.Discrete(1))
    result = jaxem.fit(model, {"codes": codes, "y": y}, np.zeros(3))
    assert result.fast_path
    assert_close(result.params, np.array([y[codes == code].mean() for code in range(3)]), atol=1e-3)


def test_an_optimizer_takes_the_same_steps_on_both_paths():
    options = {"optimizer": optax.adam(0.01), "tol": 0, "max_steps": 3}
    fast, general = (
        jaxem.fit(dataclasses.replace(NORMALS, automatic=on), X, NORMAL_START, **options) for on in (True, False)
    )
    assert fast.fast_path
    assert not general.fast_path
    assert_close((fast.params, fast.history), (general.params, general.history))


def test_a_family_of_ones_own_in_a_chain_with_gaps(rng):
    family = families.from_log_density(
        lambda params, x: poisson.logpmf(x, params["rates"]),
        {"rates": np.ones(2)},
        constraints={"rates": constraints.positive},
    )
    counts = rng.poisson(2 + 6 * (np.cumsum(rng.random(300) > 0.9) % 2), (2, 300)).T
    counts = np.where(rng.random(counts.shape) < 0.1, np.nan, counts)
    start = {"initial": [0.5, 0.5], "transitions": [[0.8, 0.2], [0.2, 0.8]], "rates": [[1.0, 1.0], [5.0, 5.0]]}
    own, built_in = (
        jaxem.fit(models.hmm(each, 2), counts, start, tol=0, max_steps=2) for each in (family, families.Poisson())
    )
    assert own.fast_path
    assert_close((own.params, own.history), (built_in.params, built_in.history), 3e-4)


def test_the_obstacle_is_named():
    model = jaxem.Model(lambda params, x, z: t.logpdf(x, 3, params[z]), jaxem.Discrete(2))
    assert obstacle(model, jnp.zeros(2), X).startswith("log1p at ")
    assert obstacle(models.gaussian_mixture(2), helpers.gaussian_start([[0.0], [1.0]]), X) is None
