"""k-means against Lloyd's algorithm in float64, and scikit-learn."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.cluster import KMeans

import jaxem
from jaxem.latents.choosing import first_maximum
from jaxem.models import kmeans
from tests.helpers import agreement, blobs, quiet_fit

SEED = jax.jit(kmeans(6).init)


def distances(x, means):
    return np.nansum((np.asarray(x, float)[:, None] - np.asarray(means, float)) ** 2, axis=2)


def assert_is_fixed_point(model, result, x):
    means, table = np.asarray(result.params["means"]), distances(x, result.params["means"])
    labels = np.asarray(jaxem.predict(model, result.params, x))
    np.testing.assert_array_equal(labels, table.argmin(1))
    np.testing.assert_allclose(-result.objective, table.min(1).sum(), rtol=1e-6)
    centroids = [np.nanmean(np.asarray(x, float)[labels == k], axis=0) for k in range(len(means))]
    np.testing.assert_allclose(means, centroids, rtol=1e-7, atol=2e-3 * np.sqrt(table.min(1).mean()))


@pytest.mark.parametrize(("size", "columns"), [(5, 3), (40, 8)])
def test_steps_match_scikit_learn(size, columns, rng):
    x, weights = rng.normal(size=(10_000, columns)), rng.integers(3, size=10_000)
    peer = KMeans(size, init=x[:size], n_init=1, max_iter=3, tol=0).fit(x, sample_weight=weights)
    result = jaxem.fit(kmeans(size), x, {"means": x[:size]}, weights=weights, tol=0, max_steps=3)
    np.testing.assert_allclose(result.params["means"], peer.cluster_centers_, atol=1e-5)
    np.testing.assert_allclose(-result.objective, peer.inertia_, rtol=1e-6)


def test_a_step_over_long_blocks(rng):
    x = rng.normal(1e3, 1, (70_001, 3)).astype(np.float32)
    weights, labels = np.where(rng.random(len(x)) < 0.1, 0, 0.1), np.maximum(rng.integers(-50, 3, len(x)), -1)
    start, x[weights == 0] = x[:3].copy(), np.inf
    result = jaxem.fit(kmeans(3), x, {"means": start}, weights=weights, labels=labels, tol=0, max_steps=1)
    x, labels = x[weights > 0].astype(float), labels[weights > 0]
    z = np.where(labels < 0, distances(x, start).argmin(1), labels)
    np.testing.assert_allclose(result.history[0], -0.1 * ((x - start[z]) ** 2).sum(), rtol=1e-6)
    np.testing.assert_allclose(result.params["means"], [x[z == k].mean(0) for k in range(3)], rtol=1e-7)


@pytest.mark.parametrize("size", [7, 300])
def test_first_maximum_is_numpys(size, rng):
    scores = rng.integers(size, size=(size, 3000)).astype(np.float32)
    scores[:, :10], scores[-1, 10:20] = -np.inf, np.inf
    scores[rng.integers(size, size=50), np.arange(20, 70)] = np.nan
    np.testing.assert_array_equal(jax.jit(first_maximum)(scores), scores.argmax(0))


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e4), (1e-8, 0), (1e8, 0)])
def test_offsets_and_units(scale, shift, rng):
    x, z = blobs(rng, 8000, 32, gap=1.5)
    x = (x * scale + shift).astype(np.float32)
    result = jaxem.fit(kmeans(2), x)
    assert_is_fixed_point(kmeans(2), result, x)
    assert agreement(jaxem.predict(kmeans(2), result.params, x), z) > 0.999


def test_close_centres_far_from_the_others(rng):
    centres = np.repeat(1e5 * rng.normal(size=(10, 16)), 2, axis=0) + 3 * rng.normal(size=(20, 16))
    x = (centres[np.arange(4000) % 20] + rng.normal(size=(4000, 16))).astype(np.float32)
    result = jaxem.fit(kmeans(20), x)
    assert_is_fixed_point(kmeans(20), result, x)
    assert -result.objective < distances(x, centres).min(1).sum()


def test_inertia_is_that_of_all_rows(rng):
    x = rng.normal(100, 1, (2_000_000, 1)).astype(np.float32)
    assert_is_fixed_point(kmeans(1), jaxem.fit(kmeans(1), x), x)
    x = rng.normal(size=(20_000, 4)).astype(np.float32)
    assert_is_fixed_point(kmeans(3), jaxem.fit(kmeans(3), x), x)


def test_empty_clusters_move(rng):
    for _ in range(200):
        x, start = rng.permutation(4)[:3, None] * 1.0, rng.permutation(8)[:3, None] - 2.0
        result = jaxem.fit(kmeans(3), x, {"means": start})
        assert result.objective == 0
        np.testing.assert_array_equal(np.asarray(result.params["means"])[jaxem.predict(kmeans(3), result, x)], x)


def test_fewer_distinct_rows_than_clusters():
    result = quiet_fit(kmeans(3), [[1.0], [1.0], [2.0]])
    assert result.converged
    assert (result.objective, result.emptied.sum()) == (0, 1)


@pytest.mark.parametrize("kind", ["even", "uneven", "skewed"])
def test_default_fit_is_no_worse_than_scikit_learn(kind, rng):
    z = rng.choice(40, 10_000, p=rng.dirichlet(np.full(40, 0.3)) if kind == "uneven" else None)
    x = 3 * rng.normal(size=(40, 8))[z] + rng.normal(size=(10_000, 8))
    x = rng.lognormal(size=x.shape) if kind == "skewed" else x
    peers = [KMeans(40, random_state=seed).fit(x).inertia_ for seed in range(5)]
    assert np.mean([-jaxem.fit(kmeans(40), x, key=seed).objective for seed in range(5)]) <= np.mean(peers)


@pytest.mark.parametrize("rows", [400, 20_000])
def test_missing_entries_do_not_count(rows, rng):
    x = np.where(rng.random((rows, 4)) < 0.2, np.nan, blobs(rng, rows, 4)[0])
    assert_is_fixed_point(kmeans(2), jaxem.fit(kmeans(2), x), x)


def test_soft_kmeans_takes_its_temperature(rng):
    x, model = blobs(rng, gap=2)[0], kmeans(2, soft=True)
    result = jaxem.fit(model, x, {"temperature": 1.5})
    means = np.asarray(result.params["means"], float)
    w = special.softmax(-distances(x, means) / 1.5, axis=1)
    np.testing.assert_allclose(means, w.T @ x / w.sum(0)[:, None], atol=1e-4)
    np.testing.assert_allclose(jaxem.posterior(model, result, x), w, atol=1e-5)
    density = stats.norm.pdf(x[:, None], means, 0.75**0.5).prod(2).mean(1)
    np.testing.assert_allclose(result.log_likelihood, np.log(density).sum(), rtol=1e-6)
    np.testing.assert_allclose(model.log_joint(result.params, x[0], 1), np.log(w[0, 1] * density[0]), rtol=1e-5)
    assert result.params["temperature"] == 1.5


@pytest.mark.exhaustive
def test_many_wide_clusters_are_all_found(rng):
    """Two centres are no farther apart than two rows of one cluster. With an offset, products would cancel too."""
    for gap, offset in [(1, 0), (5, 0), (5, 1e4)]:
        centres = gap * rng.normal(size=(80, 64)) + offset * (np.arange(80) % 2)[:, None]
        x = (centres[np.arange(8000) % 80] + rng.normal(size=(8000, 64))).astype(np.float32)
        result = jaxem.fit(kmeans(80), x)
        assert (distances(centres, result.params["means"]).min(1) < 2).all()
    assert_is_fixed_point(kmeans(80), result, x)


def start_of(x, weights, labels=None):
    return np.asarray(SEED(jax.random.key(0), x, weights, labels, {}, None)["means"])


def test_start_takes_a_weight_for_repeated_rows(rng):
    for _ in range(20):
        x, counts = rng.normal(size=(60, 5)), rng.multinomial(60, np.full(60, 1 / 60))
        x[:, 1:][rng.random((60, 4)) < 0.1] = np.nan
        repeated = rng.permutation(np.repeat(x, counts, axis=0))
        np.testing.assert_allclose(start_of(x, 1e-3 * counts), start_of(repeated, np.ones(60)), atol=1e-5)


@pytest.mark.parametrize("num_labelled", [0, 1, 4, 6])
def test_start_forms_around_labels(num_labelled, rng):
    for _ in range(20):
        centres, z = 30 * rng.normal(size=(6, 5)), np.arange(60) % 6
        x = centres[z] + rng.normal(size=(60, 5))
        chosen = rng.permutation(6)[:num_labelled]
        table = distances(centres, start_of(x, np.ones(60), np.where(np.isin(np.arange(60), chosen), z, -1)))
        assert (table.min(1) < 4).all()
        np.testing.assert_array_equal(table.argmin(1)[chosen], chosen)


def test_a_row_with_gaps_chooses_between_centres_that_are_close_in_its_columns(rng):
    means = np.array([[0, 1e4], [1e4, 1e4 + 2], [0, -1e4]], np.float32)
    x = (means[rng.integers(3, size=30_000)] + rng.normal(0, 0.3, (30_000, 2))).astype(np.float32)
    x[::2, 0] = np.nan
    np.testing.assert_array_equal(jaxem.predict(kmeans(3), {"means": means}, x), distances(x, means).argmin(1))
