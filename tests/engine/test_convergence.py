"""Acceleration, stopping and restarts, with the published cases that test them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from jaxem import Status, constraints
from tests.helpers import (
    CLOSED_NORMALS,
    NORMAL_START,
    NORMALS,
    POISSON_CONSTRAINTS,
    assert_close,
    assert_monotone,
    blobs,
    by_first_mean,
    gaussian_start,
    normal_maximum,
    poisson_log_joint,
    quiet_fit,
    two_normals,
)

POISSONS = jaxem.Model(poisson_log_joint, jaxem.Discrete(2), constraints=POISSON_CONSTRAINTS)
CLOSED_POISSONS = dataclasses.replace(
    POISSONS,
    statistics=lambda params, x, z: (1.0, x),
    maximize=lambda params, stats: {"weights": stats[0] / stats[0].sum(), "rates": stats[1] / stats[0]},
)


def linkage_log_joint(theta, cell, z):
    """Cell 1 is split into a part of probability 1/2 and one of θ/4."""
    table = jnp.array([[0.5, theta / 4], [0, (1 - theta) / 4], [0, (1 - theta) / 4], [0, theta / 4]])
    return jnp.log(table[cell - 1, z])


LINKAGE = jaxem.Model(linkage_log_joint, jaxem.Discrete(2), constraints=constraints.unit_interval)
CLOSED_LINKAGE = dataclasses.replace(
    LINKAGE,
    statistics=lambda theta, cell, z: jnp.array([(cell == 1) | (cell == 4), True]),
    maximize=lambda theta, stats: stats[1, 0] / stats[1, 1],
)


@pytest.mark.parametrize("model", [CLOSED_LINKAGE, LINKAGE], ids=["closed", "gradient"])
def test_linkage_iterates_of_dempster_laird_and_rubin(model, reference, x64):
    table, case = reference("linkage")
    iterates = [0.5]
    result = jaxem.fit(
        model,
        table["cell"],
        0.5,
        weights=table["count"],
        tol=0,
        max_steps=8,
        callback=lambda p: iterates.append(p.params),
    )
    np.testing.assert_allclose(iterates, case["published"]["iterates"], rtol=0, atol=2e-9)
    np.testing.assert_allclose(result.log_likelihood, case["recomputed"]["loglik_without_coefficient"], rtol=1e-11)


def death_notices(reference):
    table, case = reference("death_notices")

    def as_params(vector):
        return {"weights": np.array([vector[0], 1 - vector[0]]), "rates": np.array(vector[1:])}

    return table, as_params(case["recomputed"]["start"]), as_params(case["recomputed"]["mle"])


@pytest.mark.parametrize("model", [CLOSED_POISSONS, POISSONS], ids=["closed", "gradient"])
def test_death_notices_take_half_the_steps_of_squarem(model, reference, x64):
    table, start, best = death_notices(reference)
    result = jaxem.fit(model, table["deaths"], start, weights=table["days"])
    assert result.converged
    assert result.num_steps <= 36
    assert_close(result.params, best, rtol=0, atol=1e-7)
    assert_monotone(result, slack=1e-14)


@pytest.mark.parametrize("accelerate", [True, False])
def test_death_notices_in_float32(accelerate, reference):
    table, start, best = death_notices(reference)
    options = {"weights": table["days"], "accelerate": accelerate, "max_steps": 5000}
    result = jaxem.fit(CLOSED_POISSONS, table["deaths"], start, **options)
    assert result.converged
    assert_close(result.params, best, rtol=0, atol=5e-4 if accelerate else 3e-3)


def test_without_acceleration_the_iterates_are_the_textbook_ones(rng):
    x = two_normals(rng)
    plain = jaxem.fit(CLOSED_NORMALS, x, NORMAL_START, accelerate=False)
    textbook = jaxem.fit(CLOSED_NORMALS, x, NORMAL_START, tol=0, max_steps=int(plain.num_steps))
    assert_close(plain.params, textbook.params, rtol=1e-5)
    assert jaxem.fit(CLOSED_NORMALS, x, NORMAL_START).num_steps < plain.num_steps / 2


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("offset", [0, 1e4])
def test_overlapping_normals_stop_near_the_maximum(seed, offset):
    rng = np.random.default_rng(seed)
    x = (np.r_[rng.normal(0, 1, 4000), rng.normal(2, 1, 1000)] + offset).astype(np.float32)
    result = jaxem.fit(jaxem.models.gaussian_mixture(2), x)
    found = jax.tree.map(lambda leaf: leaf.ravel().astype(float), by_first_mean(result.params))
    found = {
        "weights": found["weights"],
        "means": found["means"] - offset,
        "scales": found["covariances"] ** 0.5,
    }
    assert result.converged
    assert result.num_steps < 80
    assert_close(found, normal_maximum(found, x.astype(float) - offset, steps=1500), atol=2e-3)


def test_cancellation_in_a_users_function_is_not_a_decrease(rng):
    x = rng.poisson(np.where(rng.random(400) < 0.4, 20_000, 20_400))
    result = jaxem.fit(CLOSED_POISSONS, x, {"weights": [0.5, 0.5], "rates": [19_900.0, 20_300.0]})
    assert result.converged
    np.testing.assert_allclose(result.params["rates"], [20_000, 20_400], atol=50)


def test_a_closed_form_needs_no_constraints(rng):
    x = two_normals(rng)
    result = jaxem.fit(dataclasses.replace(CLOSED_NORMALS, constraints=None), x, NORMAL_START)
    assert result.converged
    assert_close(result.params, normal_maximum(NORMAL_START, x), atol=3e-3)


def test_a_tiny_weight_that_grows_is_not_convergence(rng):
    x = two_normals(rng)
    start = {"weights": [1, 1e-20], "means": [x.mean(), 3.0], "scales": [x.std(), 1.0]}
    result = jaxem.fit(CLOSED_NORMALS, x, start)
    assert result.converged
    assert result.params["weights"][1] > 1e-3
    assert_close(result.params, normal_maximum(start, x), atol=3e-4)


@pytest.mark.parametrize("model", [CLOSED_NORMALS, NORMALS], ids=["closed", "gradient"])
def test_a_symmetric_start_is_left(model, rng):
    x = two_normals(rng, gap=5)
    result = jaxem.fit(model, x, {"weights": [0.5, 0.5], "means": [1.0, 1.0], "scales": [2.0, 2.0]})
    assert result.converged
    assert_close(by_first_mean(result.params), normal_maximum(NORMAL_START, x), atol=3e-4)
    assert_monotone(result)


def test_a_start_from_random_responsibilities_is_left(rng):
    x, _ = blobs(rng, 4000)
    model = jaxem.models.gaussian_mixture(2)
    for concentration in (1, 1e3, 1e9):
        start = jaxem.m_step(model, gaussian_start(np.zeros((2, 2))), x, rng.dirichlet([concentration] * 2, 4000))
        result = jaxem.fit(model, x, start)
        assert result.converged
        np.testing.assert_allclose(by_first_mean(result.params)["means"], [[0, 0], [6, 6]], atol=0.1)


def test_distinct_components_on_few_rows_are_not_flagged(rng):
    x = rng.poisson(np.tile([2, 30], 16))
    assert not jaxem.fit(CLOSED_POISSONS, x, {"weights": [0.5, 0.5], "rates": [2.0, 4.0]}).duplicated.any()


def test_identical_components_at_a_true_maximum_are_flagged(rng):
    # Counts with less variance than their mean are fitted best by one Poisson.
    x = rng.binomial(6, 0.5, 400)
    result = jaxem.fit(CLOSED_POISSONS, x, {"weights": [0.5, 0.5], "rates": [2.0, 4.0]})
    assert result.converged
    assert result.duplicated.all()
    np.testing.assert_allclose(result.params["rates"], x.mean(), rtol=1e-3)


@pytest.mark.exhaustive
def test_restarts_perturb_a_users_start(rng):
    x = np.r_[rng.normal(0, 1, 200), rng.normal(8, 1, 150), rng.normal(14, 1, 50)]
    model = dataclasses.replace(CLOSED_NORMALS, latent=jaxem.Discrete(3))
    start = {"weights": [0.25, 0.25, 0.5], "means": [-0.5, 0.5, 10], "scales": [1.0, 1.0, 3.0]}
    single, several = (quiet_fit(model, x, start, restarts=restarts) for restarts in (1, 30))
    assert several.log_likelihood > single.log_likelihood + 20
    np.testing.assert_allclose(np.sort(several.params["means"]), [0, 8, 14], atol=0.4)


def test_restarts_return_one_run_and_repeat_exactly(rng):
    x, model = rng.normal(size=(300, 3)), jaxem.models.gaussian_mixture(4)
    result, again = (jaxem.fit(model, x, restarts=5, key=7) for _ in range(2))
    assert jax.tree.all(jax.tree.map(lambda a, b: np.array_equal(a, b, equal_nan=True), result, again))
    np.testing.assert_allclose(jaxem.log_likelihood(model, result.params, x).sum(), result.log_likelihood, 1e-6)
    assert result.history[int(result.num_steps)] == result.objective
    assert_monotone(result)


def test_a_collapsed_run_never_beats_a_sound_one(rng):
    x, model = blobs(rng)[0], jaxem.models.gaussian_mixture(2)
    x[:60] = x[0]
    spike = {**gaussian_start([x[0], [3, 3]]), "covariances": np.stack([1e-4 * np.eye(2), 9 * np.eye(2)])}
    collapsed, sound = quiet_fit(model, x, spike), jaxem.fit(model, x, spike, restarts=3)
    assert collapsed.collapsed.tolist() == [True, False]
    assert collapsed.objective > sound.objective
    assert sound.status == Status.CONVERGED
    assert not sound.collapsed.any()
