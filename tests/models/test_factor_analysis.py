import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxem
from tests import helpers
from tests.analysis.test_errors import inverse_hessian

pytestmark = pytest.mark.usefixtures("unoptimized")

MODEL, PCA = jaxem.models.factor_analysis(2), jaxem.models.probabilistic_pca(2)
SIZE = 112
START = {"mean": np.ones(6), "loadings": np.cos(np.arange(12.0) ** 2).reshape(6, 2), "noise_variances": np.ones(6)}


def simulate(seed, noise=1.0, holes=0.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(SIZE, 2)) @ rng.normal(size=(2, 6)) + noise * rng.normal(size=(SIZE, 6))
    if holes:
        x[rng.random(x.shape) < holes] = x[0] = np.nan
    return x.astype(np.float32).astype(float)


def covariance_of(params):
    loadings = np.asarray(params["loadings"], float)
    return loadings @ loadings.T + np.eye(len(loadings)) * np.asarray(params["noise_variances"], float)


def log_likelihoods(params, x):
    normal = {"weights": [1], "means": [params["mean"]], "covariances": covariance_of(params)}
    return helpers.gaussian_scores(normal, x, "tied")[:, 0]


def condition(params, x):
    """The mean and the covariance of z for each row."""
    gains = []
    for seen in ~np.isnan(x):
        gains.append(np.zeros((2, 6)))
        gains[-1][:, seen] = np.linalg.solve(covariance_of(params)[np.ix_(seen, seen)], params["loadings"][seen]).T
    means = np.einsum("nkd,nd->nk", gains, np.nan_to_num(x - params["mean"]))
    return means, np.eye(2) - np.array(gains) @ params["loadings"]


def textbook_step(params, x, weights, fixed):
    means, covariances = condition(params, x)
    u = np.c_[np.ones(len(x)), means]
    seconds = u[:, :, None] * u[:, None] + np.pad(covariances, ((0, 0), (1, 0), (1, 0)))
    table, noise = np.c_[params["mean"], params["loadings"]], np.zeros(6)
    free = np.array(["mean" not in fixed] + 2 * ["loadings" not in fixed])
    for j, (row, y) in enumerate(zip(table, np.nan_to_num(x.T), strict=True)):
        w = weights * ~np.isnan(x[:, j])
        gram, moment = np.tensordot(w, seconds, 1), (w * y) @ u
        row[free] += np.linalg.solve(gram[np.ix_(free, free)], (moment - gram @ row)[free])
        noise[j] = (w @ y**2 - 2 * row @ moment + row @ gram @ row) / w.sum()
    return {"mean": table[:, 0], "loadings": table[:, 1:], "noise_variances": noise}


def profile_maximum(x, params):
    """The highest log-likelihood near `params`, with the loadings profiled out."""
    covariance = np.cov(x.T, bias=True)

    def discrepancy(logs):
        values = np.linalg.eigvalsh(covariance / np.exp(np.add.outer(logs, logs) / 2))
        values[-2:] = np.minimum(values[-2:], 1)
        return (values - np.log(values) - 1).sum()

    start = np.log(np.asarray(params["noise_variances"], float))
    least = optimize.minimize(discrepancy, start, method="Powell", bounds=[(-20, 5)] * 6).fun
    return -0.5 * len(x) * (least + 6 + np.linalg.slogdet(2 * np.pi * covariance)[1])


def test_ability_cov(reference, rng):
    table, case = reference("ability_cov")
    covariance, expected = table.to_numpy()[:, -6:].astype(float), case["recomputed"]["factors_2"]
    draws = rng.normal(size=(SIZE, 6))
    x = np.sqrt(SIZE) * np.linalg.qr(draws - draws.mean(0))[0] @ np.linalg.cholesky(covariance).T
    result = jaxem.fit(MODEL, x)
    uniquenesses = result.params["noise_variances"] / np.diag(covariance)
    np.testing.assert_allclose(uniquenesses, expected["uniquenesses"], atol=2e-4)
    np.testing.assert_allclose(result.log_likelihood, expected["loglik_S_as_mle"], atol=2e-3)


@pytest.mark.parametrize(("holes", "fixed"), [(0, ()), (0, ("loadings",)), (0.2, ("mean",))])
def test_a_step_is_the_textbook_one(rng, holes, fixed):
    x, weights = simulate(0, holes=holes), rng.integers(3, size=SIZE).astype(float)
    found = jaxem.step(MODEL, START, x, weights=weights, fixed=fixed)
    helpers.assert_close(found, textbook_step(START, x, weights, fixed))


@pytest.mark.parametrize("smallest", [1.0, 1e-6])
def test_inference_leaves_out_what_is_missing(smallest):
    x, params = simulate(0, holes=0.2), START | {"noise_variances": np.array([smallest, 1, 2, smallest, 0.5, 1])}
    means, covariances = condition(params, x)
    helpers.assert_close(jaxem.log_likelihood(MODEL, params, x), log_likelihoods(params, x))
    helpers.assert_close(jaxem.posterior(MODEL, params, x), jaxem.Normal(means, covariances))
    helpers.assert_close(jaxem.predict(MODEL, params, x), means)
    expected = np.where(np.isnan(x), params["mean"] + means @ params["loadings"].T, x)
    helpers.assert_close(jaxem.impute(MODEL, params, x), expected)
    # Bayes' rule holds at any z.
    density = stats.multivariate_normal(means[1], covariances[1]).logpdf(means[1])
    helpers.assert_close(MODEL.log_joint(params, x[1], means[1]) - density, log_likelihoods(params, x)[1], atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_fits_reach_the_maximum_heywood_cases_included(seed):
    x = simulate(seed)
    result = jaxem.fit(MODEL, x)
    helpers.assert_monotone(result)
    np.testing.assert_allclose(result.log_likelihood, profile_maximum(x, result.params), atol=2e-3)


def test_units_and_offsets_do_not_matter():
    x, scales = simulate(2), 10.0 ** np.array([-6, -3, 0, 3, 6, 8])
    plain, moved = jaxem.fit(MODEL, x).params, jaxem.fit(MODEL, (x + 1e3) * scales).params
    np.testing.assert_allclose(covariance_of(moved) / np.outer(scales, scales), covariance_of(plain), atol=2e-3)


def test_a_repeated_column_collapses():
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        assert jaxem.fit(MODEL, simulate(2)[:, [0, 1, 2, 3, 4, 0]]).converged


@pytest.mark.parametrize("noise", [1, 1e-3])
def test_probabilistic_pca_finds_the_principal_components(noise):
    x = simulate(1, noise)
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    values[:4] = values[:4].mean()
    params = jaxem.fit(PCA, x).params
    np.testing.assert_allclose(params["noise_variances"], values[0], rtol=2e-3)
    np.testing.assert_allclose(covariance_of(params), vectors * values @ vectors.T, atol=1e-3)


def test_a_fit_with_missing_values_is_stationary():
    x = simulate(2, holes=0.2)
    params = jax.tree.map(lambda leaf: np.asarray(leaf, float), jaxem.fit(MODEL, x).params)
    helpers.assert_close(textbook_step(params, x, np.ones(SIZE), ()), params, atol=1e-4)


@pytest.mark.exhaustive
def test_only_the_loadings_and_a_heywood_case_lack_standard_errors():
    x = simulate(2)
    params = jax.tree.map(lambda leaf: np.asarray(leaf, float), jaxem.fit(MODEL, x).params)
    with pytest.warns(jaxem.FitWarning, match=r"for params\['loadings'\]: not identified"):
        errors = jaxem.standard_errors(MODEL, params, x)

    def total(point):
        loadings = np.r_[params["loadings"][0, 0], point[6:]].reshape(6, 2)
        return log_likelihoods(params | {"loadings": loadings, "noise_variances": point[:6]}, x).sum()

    covariance = inverse_hessian(total, np.r_[params["noise_variances"], params["loadings"].ravel()[1:]], 1e-4)
    np.testing.assert_allclose(errors["noise_variances"], np.sqrt(np.diag(covariance)[:6]), rtol=2e-3)
    np.testing.assert_allclose(errors["mean"], x.std(0) / np.sqrt(SIZE), rtol=1e-3)

    x = simulate(4)
    with pytest.warns(jaxem.FitWarning, match="boundary"):
        errors = jaxem.standard_errors(MODEL, jaxem.fit(MODEL, x), x)
    np.testing.assert_array_equal(np.isnan(errors["noise_variances"]), np.arange(6) == 0)


def test_complete_and_incomplete_data_under_vmap():
    batch = np.stack([simulate(2), simulate(3, holes=0.2)])
    found = jax.vmap(lambda x: jaxem.step(MODEL, START, x))(batch)
    steps = [textbook_step(START, x, np.ones(SIZE), ()) for x in batch]
    helpers.assert_close(found, jax.tree.map(lambda *leaves: np.stack(leaves), *steps))


def test_rotations_are_not_counted():
    corner = np.arange(12).reshape(6, 2) == 1
    assert jaxem.num_parameters(MODEL, START) == jaxem.num_parameters(MODEL, START, fixed={"loadings": corner}) == 23
    assert jaxem.num_parameters(MODEL, START, fixed="loadings") == 12
    assert jaxem.num_parameters(PCA, START | {"noise_variances": 1.0}) == 18


def test_samples_have_the_models_moments():
    x, z = jaxem.sample(MODEL, START, 0, 40_000)
    expected = np.block([[covariance_of(START), START["loadings"]], [START["loadings"].T, np.eye(2)]])
    np.testing.assert_allclose(np.cov(np.c_[x, z].T), expected, atol=0.07)
    np.testing.assert_allclose(np.mean(x, 0), START["mean"], atol=0.03)


def test_refusals():
    with pytest.raises(ValueError, match="positive integer"):
        jaxem.models.factor_analysis(0)
    with pytest.raises(ValueError, match="more than the 1 columns"):
        jaxem.fit(MODEL, np.arange(9.0))
    with pytest.raises(ValueError, match="groups has no meaning"):
        jaxem.log_likelihood(MODEL, START, simulate(0), groups=np.arange(SIZE) // 2)
