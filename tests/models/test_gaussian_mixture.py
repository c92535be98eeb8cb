"""The Gaussian mixture against float64 formulas, published fits, and inputs that break other libraries."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import datasets

import jaxem
from jaxem.models import gaussian_mixture
from tests.helpers import (
    COVARIANCES,
    agreement,
    assert_close,
    assert_monotone,
    blobs,
    by_first_mean,
    dense,
    gaussian_log_likelihood,
    gaussian_scores,
    gaussian_start,
    gaussian_step,
    quiet_fit,
    sampled,
)

TWO = gaussian_mixture(2)


def published(case):
    return {name: np.array(case["recomputed"][name]) for name in ("weights", "means", "covariances")}


@pytest.mark.parametrize(("name", "size"), [("faithful_vvv2", 2), ("iris_vvv3", 3)])
@pytest.mark.parametrize("double", sampled([False, True], [False]))
def test_published_fits(name, size, double, reference):
    table, case = reference(name)
    with jax.enable_x64(double):
        results = [jaxem.fit(gaussian_mixture(size), table.select_dtypes("number"), key=key) for key in range(5)]
    for result in jax.device_get(results):
        assert result.converged
        assert result.log_likelihood >= case["published"]["loglik"] - 1e-3
        np.testing.assert_allclose(result.log_likelihood, case["recomputed"]["loglik"], rtol=1e-10 if double else 2e-6)
        assert_close(
            by_first_mean(result.params),
            published(case),
            rtol=1e-7 if double else 3e-4,
            atol=1e-9 if double else 2e-5,
        )


def test_old_faithful_with_a_common_variance(reference):
    table, case = reference("faithful_waiting_e2")
    start = {"weights": [0.5, 0.5], "means": [55, 80], "covariances": 25}
    result = jaxem.fit(gaussian_mixture(2, "tied"), table["waiting"], start)
    assert_close(result.params, {**published(case), "covariances": published(case)["covariances"][0]})


def test_airquality_with_missing_values(reference):
    table, case = reference("airquality")
    result = jaxem.fit(gaussian_mixture(1), table)
    expected = case["recomputed"]
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], rtol=1e-6)
    np.testing.assert_allclose(result.params["means"][0], expected["mean"], rtol=1e-4)
    deviations = np.sqrt(np.diag(expected["covariance"]))
    errors = (result.params["covariances"][0] - np.array(expected["covariance"])) / np.outer(deviations, deviations)
    assert np.abs(errors).max() < 1e-4


@pytest.mark.parametrize("covariance", sampled(COVARIANCES, ["full", "diag", "spherical"]))
def test_steps_on_the_fast_and_the_careful_kernel(covariance, rng):
    # Large enough for the fast kernel, which the widest separation and the distant start must leave.
    model, shape = gaussian_mixture(16, covariance), (16, 9)
    for separation, variance in [(1, 1), (30, 1), (1e5, 1), (1e3, 1e4)]:
        centres = separation * rng.normal(size=shape)
        x = (centres[np.arange(9001) % 16] + rng.normal(size=(9001, 9))).astype(np.float32)
        start = gaussian_start(
            (centres + variance**0.5 * rng.normal(size=shape) / 3).astype(np.float32), covariance, variance
        )
        result = jaxem.fit(model, x, start, tol=0, max_steps=1)
        expected = gaussian_step(start, x, covariance)
        np.testing.assert_allclose(result.params["means"], expected["means"], rtol=2e-7, atol=1e-4)
        np.testing.assert_allclose(result.params["covariances"], expected["covariances"], atol=3e-4)
        np.testing.assert_allclose(result.log_likelihood, gaussian_log_likelihood(result.params, x, covariance), 5e-6)


@pytest.mark.parametrize("covariance", sampled(COVARIANCES, ["full", "diag"]))
def test_default_start_finds_tight_distant_clusters(covariance, rng):
    centres, z = 1e5 * np.array([[0, 0], [1, 1], [2, 2], [0, 3]]), np.arange(400) % 4
    x = (centres[z] + rng.normal(size=(400, 2))).astype(np.float32)
    result = jaxem.fit(gaussian_mixture(4, covariance), x)
    expected = gaussian_step(gaussian_start(centres, covariance), x, covariance)
    assert result.converged
    np.testing.assert_allclose(result.log_likelihood, gaussian_log_likelihood(expected, x, covariance), rtol=2e-5)


@pytest.mark.parametrize("separation", [30, 300, 3000])
@pytest.mark.exhaustive
def test_the_floor_does_not_swamp_many_clusters_that_overlap_in_every_column(separation, rng):
    centres = separation * rng.normal(size=(128, 12))
    x = (centres[np.arange(6400) % 128] + rng.normal(size=(6400, 12))).astype(np.float32)
    start = gaussian_start(centres, "diag")
    stepped = jaxem.step(gaussian_mixture(128, "diag"), start, x)
    np.testing.assert_allclose(stepped["covariances"], gaussian_step(start, x, "diag")["covariances"], atol=3e-4)


def test_close_clusters_beside_a_distant_and_a_tiny_one(rng):
    centres, z = np.array([[0, 0], [10, 0], [1e5, 0], [-20, 5]]), np.arange(400) % 4
    x = centres[z] + rng.normal(size=(400, 2)) * np.array([1, 1, 1, 1e-3])[z, None]
    result = jaxem.fit(gaussian_mixture(4), x)
    expected = gaussian_step(gaussian_start(centres), x)
    np.testing.assert_allclose(result.log_likelihood, gaussian_log_likelihood(expected, x), rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("count", "place", "correlation"), [(12, 1e3, 0), (200, -11, 0), (200, -11, 0.9), (20, 18, 0)])
def test_a_rare_distant_cluster_is_seeded(count, place, correlation, rng):
    """In all but the first case, splitting a large cluster lowers the inertia more."""
    sizes = np.array([150_000, 50_000 - count, count])
    x = rng.normal(size=(200_000, 2)) + np.repeat([0, 6, place], sizes)[:, None]
    result = jaxem.fit(gaussian_mixture(3), rng.permutation(x @ [[1, correlation], [0, (1 - correlation**2) ** 0.5]]))
    np.testing.assert_allclose(np.sort(result.params["weights"])[::-1] * len(x), sizes, rtol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [([1, 1], 2e4), ([1e-4, 1e-4], 0), ([1e-8, 1e9], 0), ([-3, 50], 700)])
def test_units_and_offsets_change_nothing_else(scale, shift, rng):
    moved = (blobs(rng, gap=2.5)[0] * scale + shift).astype(np.float32)
    plain = by_first_mean(jaxem.fit(TWO, (moved.astype(float) - shift) / scale).params)
    result = jaxem.fit(TWO, moved)
    params = jax.device_get(result.params)
    back = {
        "weights": params["weights"],
        "means": (params["means"].astype(float) - shift) / scale,
        "covariances": params["covariances"] / np.outer(scale, scale),
    }
    assert result.converged
    assert_close(by_first_mean(back), plain, atol=1e-3)
    np.testing.assert_allclose(result.log_likelihood, gaussian_log_likelihood(params, moved), rtol=3e-6)


@pytest.mark.parametrize("double", sampled([False, True], [False]))
@pytest.mark.parametrize("gap", [6, 2.5])
def test_collinear_columns_cluster_as_the_independent_ones_do(double, gap, rng):
    x, _ = blobs(rng, gap=gap)
    expected = by_first_mean(jaxem.fit(TWO, x).params)
    with jax.enable_x64(double), pytest.warns(jaxem.FitWarning, match="floor"):
        result = jax.device_get(jaxem.fit(TWO, 1e3 * np.c_[x, x.sum(1), x[:, 0] - x[:, 1]]))
    assert result.converged
    assert result.collapsed.all()
    np.testing.assert_allclose(by_first_mean(result.params)["means"][:, :2] / 1e3, expected["means"], atol=0.01)


def test_fewer_rows_than_columns(rng):
    x = (10 * rng.normal(size=(30, 60))).astype(np.float32)
    with pytest.warns(jaxem.FitWarning, match="diag"):
        result = jaxem.fit(TWO, x)
    assert result.converged
    assert result.collapsed.all()
    assert np.isfinite(gaussian_log_likelihood(result.params, x))
    assert jaxem.sample(TWO, result.params, 0, 5)[0].shape == (5, 60)


def test_sums_do_not_drift(rng):
    x = rng.normal(100, 1, (2_000_000, 1)).astype(np.float32)
    result = jaxem.fit(gaussian_mixture(1), x)
    expected = gaussian_step(gaussian_start([[100.0]]), x)
    assert_close(result.params, expected, rtol=5e-6, atol=0)
    np.testing.assert_allclose(result.log_likelihood, gaussian_log_likelihood(expected, x), rtol=1e-6)


@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize("level", [0, 0.1])
def test_a_constant_regime_rests_on_the_floor(covariance, level, rng):
    x = np.r_[np.full(150, level), rng.normal(5, 1, 150)]
    with pytest.warns(jaxem.FitWarning, match="floor"):
        result = jaxem.fit(gaussian_mixture(2, covariance), x)
    order = np.argsort(result.params["means"][:, 0])
    assert result.converged
    assert result.collapsed[order].tolist() == [True, False]
    np.testing.assert_allclose(result.params["covariances"][order[1]], x[150:].var(), rtol=1e-4)
    np.testing.assert_allclose(
        result.log_likelihood, gaussian_log_likelihood(result.params, x[:, None], covariance), 1e-5
    )


@pytest.mark.parametrize("value", [0, 7.3, 1e9])
@pytest.mark.exhaustive
def test_a_constant_column_changes_nothing_else(value, rng):
    x, _ = blobs(rng, gap=2.5)
    result = quiet_fit(TWO, np.c_[x, np.full(400, value)])
    assert result.converged
    expected = by_first_mean(jaxem.fit(TWO, x).params)["means"]
    np.testing.assert_allclose(by_first_mean(result.params)["means"][:, :2], expected, atol=1e-3)


def test_a_component_with_no_data_keeps_its_parameters(rng):
    x, _ = blobs(rng, d=1)
    with pytest.warns(jaxem.FitWarning, match=r"\[2\] got no data"):
        result = jaxem.fit(gaussian_mixture(3), x, {"means": [[0.0], [6.0], [1e3]]})
    assert result.converged
    assert result.emptied.tolist() == [False, False, True]
    assert result.params["means"][2, 0] == 1e3
    assert np.isfinite(jaxem.posterior(gaussian_mixture(3), result.params, x)).all()


@pytest.mark.parametrize(
    ("load", "size"),
    [(datasets.load_digits, 10), (datasets.load_breast_cancer, 2)],
)
@pytest.mark.exhaustive
def test_unscaled_real_data(load, size):
    x = load().data
    result = quiet_fit(gaussian_mixture(size), x)
    assert result.converged
    assert_monotone(result, slack=2e-5)
    np.testing.assert_allclose(result.log_likelihood, gaussian_log_likelihood(result.params, x), rtol=3e-4)


@pytest.mark.parametrize("size", sampled([1, 2, 3], [3]))
def test_seven_rows_can_be_fitted_and_sampled(size, rng):
    model = gaussian_mixture(size)
    x, z = jaxem.sample(model, quiet_fit(model, rng.normal(size=(7, 2))), jax.random.key(0), 101)
    assert (x.shape, z.shape, x.dtype) == ((101, 2), (101,), np.float32)
    assert np.isfinite(x).all()


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_start_is_used_as_given_and_a_fit_can_be_continued(covariance, rng):
    x, model = blobs(rng, gap=2)[0], gaussian_mixture(2, covariance)
    start = gaussian_step(gaussian_start([[1, 0], [0, 1]], covariance), x, covariance)
    whole = jaxem.fit(model, x, start, tol=0, max_steps=7)
    part = jaxem.fit(model, x, start, tol=0, max_steps=3)
    assert_close(jaxem.fit(model, x, part.params, tol=0, max_steps=4).params, whole.params, rtol=0, atol=0)
    np.testing.assert_allclose(whole.history[0], gaussian_log_likelihood(start, x, covariance), rtol=1e-5)


@pytest.mark.exhaustive
def test_a_partial_start_is_filled_in(rng):
    x, z = blobs(rng)
    result = jaxem.fit(TWO, x, {"weights": [0.25, 0.75]}, fixed="weights", restarts=2)
    assert result.params["weights"].tolist() == [0.25, 0.75]
    assert agreement(jaxem.predict(TWO, result.params, x), z) == 1


def test_weights_repeat_and_remove_rows_in_the_start_and_the_floor(rng):
    x, weights = (
        np.r_[rng.normal(size=(300, 2)), np.full((20, 2), 1e3)],
        np.r_[rng.integers(1, 4, 300), np.zeros(20, int)],
    )
    model = gaussian_mixture(4)
    weighted = jaxem.fit(model, x, weights=weights, tol=0, max_steps=2)
    repeated = jaxem.fit(model, rng.permutation(np.repeat(x, weights, axis=0)), tol=0, max_steps=2)
    assert_close(weighted.params, repeated.params)
    np.testing.assert_allclose(weighted.history, repeated.history, rtol=1e-5)


@pytest.mark.exhaustive
def test_single_entries_of_a_covariance_can_be_held(rng):
    x, _ = blobs(rng, gap=3)
    start = gaussian_start([[0, 0], [3, 3]])
    result = jaxem.fit(TWO, x, start, fixed={"covariances": ~np.eye(2, dtype=bool)[None]})
    diagonal = jaxem.fit(gaussian_mixture(2, "diag"), x, {"means": start["means"]})
    assert result.converged
    assert_close(result.params, {**diagonal.params, "covariances": dense(diagonal.params, "diag")}, atol=1e-3)


def test_labels_fix_the_order_and_the_rows(rng):
    x, z = blobs(rng, gap=2)
    labels = np.where(np.arange(400) % 20 == 0, 1 - z, -1)
    result = jaxem.fit(TWO, x, labels=labels)
    scores = gaussian_scores(result.params, x)
    expected = np.where(labels < 0, special.logsumexp(scores, axis=1), scores[np.arange(400), labels])
    np.testing.assert_allclose(result.log_likelihood, expected.sum(), rtol=1e-6)
    assert np.mean(jaxem.predict(TWO, result.params, x) == 1 - z) > 0.9


@pytest.mark.parametrize("covariance", sampled(["full", "diag"], ["full"]))
def test_every_pattern_of_missing_entries(covariance, rng):
    patterns = np.array(list(itertools.product([False, True], repeat=5)))
    mixing = rng.normal(size=(5, 5)) if covariance == "full" else np.eye(5)
    x = np.where(patterns[np.arange(16_000) % 32], np.nan, blobs(rng, 16_000, 5, gap=3)[0] @ mixing)
    model = gaussian_mixture(2, covariance)
    result = jaxem.fit(model, x)
    params, scores = jax.device_get(result.params), gaussian_scores(result.params, x, covariance)
    assert result.converged
    np.testing.assert_allclose(result.log_likelihood, special.logsumexp(scores, axis=1).sum(), rtol=2e-6)
    for name in ("means", "covariances"):
        for factor in (0.997, 1.003):
            nearby = gaussian_log_likelihood({**params, name: factor * params[name]}, x, covariance)
            assert nearby < special.logsumexp(scores, axis=1).sum()

    expected = x[:32].copy()
    for row, gaps, posterior in zip(expected, patterns, special.softmax(scores[:32], axis=1), strict=True):
        guesses = [
            mean[gaps] + c[np.ix_(gaps, ~gaps)] @ np.linalg.solve(c[np.ix_(~gaps, ~gaps)], (row - mean)[~gaps])
            for mean, c in zip(params["means"], dense(params, covariance), strict=True)
        ]
        row[gaps] = posterior @ np.array(guesses)
    np.testing.assert_allclose(jaxem.impute(model, params, x[:32]), expected, atol=1e-3)
