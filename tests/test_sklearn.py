"""The estimators against scikit-learn's own, which the same seed must reproduce."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn import cluster, mixture
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from jaxem.sklearn import GaussianMixture, KMeans

pytestmark = pytest.mark.usefixtures("unoptimized")

# One shape throughout, since each new one compiles.
_rng = np.random.default_rng(0)
X = _rng.normal(size=(200, 3)) * [1, 2, 0.5] + 2 * _rng.normal(size=(3, 3))[np.arange(200) % 3]
PEERS = {GaussianMixture: mixture.GaussianMixture, KMeans: cluster.KMeans}
both = pytest.mark.parametrize("kind", PEERS)


def assert_alike(ours, theirs, data, tolerance=1e-9):
    methods = [name for name in ("predict", "predict_proba", "score_samples", "transform") if hasattr(theirs, name)]
    methods += [name for name in ("score", "aic", "bic") if hasattr(theirs, name)]
    pairs = {name: (getattr(ours, name), value) for name, value in vars(theirs).items() if name.endswith("_")}
    pairs |= {name: (getattr(ours, name)(data), getattr(theirs, name)(data)) for name in methods}
    for name, (found, wanted) in pairs.items():
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=name)
        if isinstance(wanted, np.ndarray):
            assert (type(found), found.dtype, found.flags.writeable) == (np.ndarray, wanted.dtype, True), name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance_type": "tied", "reg_covar": 0.5, "tol": 1e-7},
        {"covariance_type": "spherical", "init_params": "random", "tol": 1e-6, "max_iter": 500},
        {"reg_covar": 2.0, "means_init": X[:3], "precisions_init": np.stack([np.eye(3) + 0.3] * 3), "tol": 1e-9},
        {"n_init": 3, "weights_init": [0.2, 0.3, 0.5], "tol": 0.01},
    ],
    ids=str,
)
def test_mixture_repeats_the_original(options):
    ours, theirs = (kind(3, random_state=1, **options).fit(X) for kind in (GaussianMixture, mixture.GaussianMixture))
    assert_alike(ours, theirs, X)
    np.testing.assert_allclose(ours.sample(5)[0], theirs.sample(5)[0], atol=1e-8)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("start", ["k-means++", "random_from_data"])
def test_mixture_starts_on_the_same_rows(start):
    ours, theirs = (
        kind(3, init_params=start, random_state=2).fit(X) for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    # The original's first weights are 1 / N each.
    theirs.lower_bounds_[0] += np.log(len(X) / 3)
    assert_alike(ours, theirs, X, 1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tol": 0, "algorithm": "elkan", "n_init": 3},
        {"tol": 0.05, "init": "random"},
        {"init": X[:3], "max_iter": 2},
        {"init": lambda data, count, random_state: data[random_state.permutation(200)[:count]] / 2, "n_init": 2},
    ],
    ids=["default", "exact", "random", "array", "callable"],
)
@pytest.mark.parametrize("seed", range(3))
def test_kmeans_repeats_the_original(options, seed):
    assert_alike(*(kind(3, random_state=seed, **options).fit(X) for kind in (KMeans, cluster.KMeans)), X, 1e-7)


def test_float32_far_from_the_origin():
    far = (X + 1e4).astype(np.float32)
    for kind, options, name in (
        (KMeans, {}, "cluster_centers_"),
        (GaussianMixture, {"covariance_type": "diag"}, "means_"),
    ):
        ours = kind(3, random_state=0, **options).fit(far)
        theirs = PEERS[kind](3, random_state=0, **options).fit(far.astype(float) - 1e4)
        assert getattr(ours, name).dtype == np.float32
        np.testing.assert_allclose(getattr(ours, name) - 1e4, getattr(theirs, name), atol=2e-3)
        assert ours.score(far) == pytest.approx(theirs.score(far.astype(float) - 1e4), rel=1e-4)


def test_integers_are_float64():
    whole = (3 * X).astype(int)
    ours = GaussianMixture(3, random_state=0).fit(whole)
    theirs = mixture.GaussianMixture(3, random_state=0).fit(whole)
    np.testing.assert_allclose(ours.score_samples(whole), theirs.score_samples(whole.astype(float)))


def test_warm_start_goes_on():
    fits = [
        kind(3, max_iter=2, tol=0, warm_start=True, random_state=0)
        for kind in (GaussianMixture, PEERS[GaussianMixture])
    ]
    for each in fits * 2:
        with pytest.warns(ConvergenceWarning):
            each.fit(X)
    assert_alike(*fits, X)


@both
def test_a_weight_is_a_repeated_row(kind):
    counts = 1 + (np.arange(200) % 7 == 0)
    weighted = kind(3, random_state=0).fit(X, sample_weight=counts)
    repeated = PEERS[kind](3, random_state=0).fit(X.repeat(counts, 0))
    assert weighted.score(X, sample_weight=counts) == pytest.approx(repeated.score(X.repeat(counts, 0)), rel=1e-9)


def test_missing_entries_are_marginalised():
    gapped = X.copy()
    gapped[::4, 0] = np.nan
    fitted = GaussianMixture(3, covariance_type="diag", random_state=0).fit(gapped)
    logs = stats.norm.logpdf(gapped[:, None], fitted.means_, np.sqrt(fitted.covariances_))
    np.testing.assert_allclose(fitted.score_samples(gapped), np.log(np.exp(np.nansum(logs, 2)) @ fitted.weights_))
    assert (np.diff(fitted.lower_bounds_) > 0).all()

    clusters = KMeans(3, tol=0, random_state=0).fit(gapped)
    squares = np.nansum((gapped[:, None] - clusters.cluster_centers_) ** 2, 2)
    np.testing.assert_allclose(clusters.transform(gapped) ** 2, squares)
    np.testing.assert_allclose(
        clusters.cluster_centers_, [np.nanmean(gapped[squares.argmin(1) == k], 0) for k in range(3)]
    )
    assert clusters.inertia_ == pytest.approx(squares.min(1).sum())


@both
def test_folds_of_a_search_compile_nothing(kind, caplog):
    kind(3, random_state=0).fit(X).score(X)
    grid = {"step__tol": [1e-1, 1e-4], "step__max_iter": [90, 2000]}
    searches = []
    for each in kind, PEERS[kind]:
        pipeline = make_pipeline(StandardScaler()).set_output(transform="pandas")
        pipeline.steps.append(("step", each(3, random_state=0)))
        with jax.log_compiles():
            searches.append(GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X))
    assert not caplog.records
    np.testing.assert_allclose(*(search.cv_results_["mean_test_score"] for search in searches))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(searches[0])).predict(X), searches[1].predict(X))


def test_frames_and_sparse_matrices():
    frame = pd.DataFrame(X, columns=list("abc"))
    fitted = KMeans(3, random_state=0).set_output(transform="pandas")
    assert list(fitted.fit_transform(frame).columns) == ["kmeans0", "kmeans1", "kmeans2"]
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.predict(frame[["b", "a", "c"]])
    np.testing.assert_array_equal(KMeans(3, random_state=0).fit_predict(sparse.csr_array(X)), fitted.labels_)


def test_verbose(capsys):
    for kind in GaussianMixture, mixture.GaussianMixture:
        kind(3, verbose=1, verbose_interval=2, n_init=2, random_state=0).fit(X)
    lines = capsys.readouterr().out.splitlines()
    assert lines[: len(lines) // 2] == lines[len(lines) // 2 :]


@pytest.mark.parametrize(
    ("estimator", "data", "message"),
    [
        (KMeans(201), X, "n_samples=200 should be >= n_clusters=201"),
        (KMeans(3, init=X[:2]), X, "does not match the number of clusters"),
        (KMeans(3, tol=-1), X, "'tol' parameter"),
        (KMeans(3), X + np.array([0, np.inf, 0]), "infinity"),
        (KMeans(3), sparse.csr_array((10**5, 10**5)), "too large to be made dense"),
        (GaussianMixture(3), X * [1, 1e200, 1], "overflow"),
        (GaussianMixture(3, weights_init=[0.5] * 3), X, "should be normalized"),
        (GaussianMixture(3, means_init=X[:2]), X, "'means' should have the shape"),
        (GaussianMixture(3, precisions_init=-np.stack([np.eye(3)] * 3)), X, "positive-definite"),
        (GaussianMixture(3, reg_covar=0), X * [1, 0, 1], "ill-defined empirical covariance"),
    ],
)
def test_refusals(estimator, data, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(data)


def test_too_few_distinct_rows():
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        assert KMeans(3).fit(X[np.arange(200) % 2]).inertia_ == 0
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(2\)"):
        np.testing.assert_allclose(np.sort(GaussianMixture(3).fit(X[np.arange(200) % 2]).weights_), [0, 0.5, 0.5])


@both
def test_conventions(kind):
    with pytest.raises(NotFittedError):
        kind().predict(X)
    # The rest of check_estimator uses dozens of shapes.
    for check in "no_attributes_set_in_init", "set_params", "fit1d", "dont_overwrite_parameters", "dict_unchanged":
        getattr(estimator_checks, f"check_{check}")(kind.__name__, kind(3))


def test_many_rows_are_answered_in_pieces(rng):
    data = rng.normal(size=(300_001, 3)).astype(np.float32)
    data[-1, 0] = np.nan
    fitted = KMeans(3, random_state=0).fit(X)
    distances = np.sqrt(np.nansum((data[:, None] - fitted.cluster_centers_[None]) ** 2, axis=2))
    np.testing.assert_allclose(fitted.transform(data), distances, rtol=1e-4, atol=1e-4)


def test_seeding_sees_tight_clusters_far_apart(rng):
    centres = np.array([[0, 0], [0, 30], [1e5, 0], [1e5, 30], [-1e5, 0], [-1e5, 30]])
    groups = np.arange(3000) % 6
    data = rng.normal(centres[groups]).astype(np.float32)
    for seed in range(3):
        assert len(set(zip(KMeans(6, random_state=seed).fit_predict(data), groups, strict=True))) == 6
    data = rng.normal(size=data.shape).astype(np.float32)
    ours, theirs = (kind(6, max_iter=1, random_state=0).fit(data) for kind in (KMeans, cluster.KMeans))
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-5)
