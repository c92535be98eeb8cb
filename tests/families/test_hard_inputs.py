"""Inputs that break naive formulas in float32. Fits have the contract's shapes, and so its compilations."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxem
from tests.families.cases import CASES

GROUPS = np.arange(400) // 200


def fit(name, data, rtol=3e-6, **arguments):
    """Fit, and check that the fit converged with the likelihood that SciPy gives its parameters."""
    case, data = CASES[name], jax.tree.map(np.float32, data)
    result = case.fit(data, **arguments)
    assert result.converged
    expected = special.logsumexp(case.log_joints(result.params, data), axis=1).sum()
    np.testing.assert_allclose(result.log_likelihood, expected, rtol=rtol)
    return jax.device_get(result)


def in_order(values, by=None):
    """Sort components by the first entry of each."""
    by = values if by is None else by
    return values[np.argsort(by.reshape(2, -1)[:, 0])]


def group_means(values):
    return np.stack([values[k == GROUPS].mean(0, dtype=float) for k in range(2)])


def test_poisson_counts_of_a_million_beside_a_rate_of_zero(rng):
    counts = rng.poisson(np.array([[1e6, 3], [1.02e6, 0]])[GROUPS])
    rates = fit("poisson", counts).params["rates"]
    np.testing.assert_allclose(in_order(rates), group_means(counts), rtol=1e-6, atol=1e-12)


def test_poisson_samples_at_large_rates():
    params = {"weights": [1.0], "rates": [[1500.0, 2500.0, 1e6]]}
    draws = jaxem.sample(jaxem.models.mixture(jaxem.families.Poisson(), 1), params, 0, 20_000)[0]
    for column, rate in zip(np.asarray(draws).T, params["rates"][0], strict=True):
        values = np.unique(column)
        assert np.abs(stats.ecdf(column).cdf.evaluate(values) - stats.poisson.cdf(values, rate)).max() < 0.012


@pytest.mark.parametrize("size", [200, 1 << 15])
@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "multinomial"])
def test_densities_at_counts_of_a_million(name, size, rng):
    params, counts = {
        "poisson": ({"rates": [[1e6, 0], [1.001e6, 2]]}, rng.poisson([1e6, 1], (size, 2))),
        "negative_binomial": (
            {"means": [[1e6, 1e6], [1.001e6, 1e6]], "dispersions": [[1e-6, 0.5], [1e-5, 1e-3]]},
            rng.poisson([1e6, 1e6], (size, 2)),
        ),
        "multinomial": (
            {"probs": [[0.5, 0.5, 0], [0.5 + 2**-12, 0.5 - 2**-12 - 2**-20, 2**-20]]},
            rng.multinomial(10**6, [0.5, 0.5 - 1e-6, 1e-6], size),
        ),
    }[name]
    params = {key: np.float32(value) for key, value in {"weights": [0.5, 0.5], **params}.items()}
    expected = special.logsumexp(CASES[name].log_joints(params, counts), axis=1)
    np.testing.assert_allclose(jaxem.log_likelihood(CASES[name].model(), params, counts), expected, atol=3e-4)


def test_binomial_of_a_million_trials_with_a_probability_of_one(rng):
    model, probs = (
        jaxem.models.mixture(jaxem.families.Binomial(10**6), 2),
        np.float32([[0.5, 1], [0.52, 0.9]]),
    )
    counts = rng.binomial(10**6, probs[GROUPS])
    params = {"weights": [0.5, 0.5], "probs": probs}
    expected = np.log(0.5) + stats.binom.logpmf(counts, 10**6, np.float64(probs)[GROUPS]).sum(1)
    np.testing.assert_allclose(jaxem.log_likelihood(model, params, counts), expected, atol=5e-4)
    stepped = jaxem.step(model, params, counts)["probs"]
    np.testing.assert_allclose(stepped, group_means(counts) / 1e6, rtol=1e-6)
    assert stepped[0, 1] == 1


@pytest.mark.exhaustive
def test_underdispersed_counts_end_at_the_poisson_limit(rng):
    counts = rng.binomial(np.array([[10, 40], [90, 5]])[GROUPS], 0.7)
    result = CASES["negative_binomial"].fit(counts)
    expected = 400 * np.log(0.5) + stats.poisson.logpmf(counts, group_means(counts)[GROUPS]).sum()
    assert result.converged
    np.testing.assert_allclose(result.log_likelihood, expected, rtol=3e-6)


def test_probabilities_of_zero_and_one_stay_there(rng):
    data = rng.random((400, 5)) < np.array([[0, 1, 0.2, 0.3, 1], [1, 0, 0.7, 0.5, 1]])[GROUPS]
    start = np.float32([[0, 1, 0.5, 0.5, 0.5], [1, 0, 0.5, 0.5, 1]])
    probs = fit("bernoulli", data, init={"probs": start}).params["probs"]
    np.testing.assert_allclose(probs, group_means(data), rtol=1e-6, atol=0)


def test_data_impossible_under_the_start_is_named():
    data, probs = np.zeros((50, 4)), np.broadcast_to([0.5, 0.5, 0], (2, 4, 3))
    data[25, 1] = 2
    with pytest.raises(ValueError, match=r"impossible under the start.*row 25"):
        CASES["categorical"].fit(data, init={"weights": [0.5, 0.5], "probs": probs})


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("name", ["exponential", "gamma", "student_t", "custom"])
def test_units_only_rescale_the_fit(name, scale):
    data = CASES[name].data(400)
    plain, scaled = CASES[name].fit(data), CASES[name].fit(data * scale)
    np.testing.assert_allclose(scaled.log_likelihood + data.size * np.log(scale), plain.log_likelihood, atol=0.01)
    np.testing.assert_allclose(scaled.params["weights"], plain.params["weights"], atol=2e-4)


def test_gamma_with_shapes_of_a_million(rng):
    data = 1e3 + rng.normal(size=(400, 2)) + 20 * GROUPS[:, None]
    params = fit("gamma", data, rtol=2e-5).params
    expected = [[stats.gamma.fit(column, floc=0)[0] for column in data[k == GROUPS].T] for k in range(2)]
    np.testing.assert_allclose(in_order(params["shapes"], params["shapes"] / params["rates"]), expected, rtol=1e-3)


@pytest.mark.parametrize(("name", "value"), [("exponential", 0), ("gamma", 30), ("student_t", 30)])
def test_a_component_on_one_value_is_reported(name, value, rng):
    data = np.where(GROUPS[:, None], value, rng.gamma(2, size=(400, 2)))
    with pytest.warns(jaxem.FitWarning):
        result = CASES[name].fit(data)
    assert result.converged
    assert result.collapsed.sum() == 1
    np.testing.assert_allclose(result.params["weights"], 0.5, atol=0.01)


def test_light_tails_end_at_the_normal_limit(rng):
    data = rng.random((400, 2)) + 3 * GROUPS[:, None]
    result = fit("student_t", data, rtol=1e-5)
    normal = [stats.multivariate_normal(x.mean(0), np.cov(x.T, bias=True)).logpdf(x) for x in np.split(data, 2)]
    assert result.num_steps < 60
    np.testing.assert_allclose(result.log_likelihood, np.sum(normal) + 400 * np.log(0.5), atol=2e-3)


def test_cauchy_outliers_get_no_component(rng):
    data = rng.normal(size=(400, 2)) / np.abs(rng.normal(size=(400, 1))) + 10 * GROUPS[:, None]
    params = fit("student_t", data).params
    np.testing.assert_allclose(in_order(params["means"]), [[0, 0], [10, 10]], atol=0.3)
    np.testing.assert_allclose(params["dof"], 1, atol=0.35)


@pytest.mark.filterwarnings("ignore:Components .* (collapsed|got no data)")
def test_student_t_steps_rise_from_wild_starts(rng):
    """The Newton step on dof is not EM's, so no theorem covers it."""
    case = CASES["student_t"]
    for dof in 10 ** rng.uniform(0, 2, 20):
        data = rng.normal(size=(200, 2)) / np.sqrt(rng.chisquare(dof, (200, 1)) / dof)
        params = {
            "weights": [0.5, 0.5],
            "means": rng.normal(size=(2, 2)) * 10 ** rng.uniform(-1, 1),
            "scales": np.eye(2)[None] * 10 ** rng.uniform(-3, 3, (2, 1, 1)),
            "dof": 10 ** rng.uniform(-1, 5, 2),
        }
        history = jaxem.fit(case.model(), data, params, tol=0, max_steps=30).history
        assert np.diff(history).min() > -1e-3


def lines(rng, noise):
    x = rng.normal(size=(400, 2))
    return x, np.where(GROUPS, x @ [2, -1], x @ [-2, 1] + 1) + noise * rng.normal(size=400)


@pytest.mark.parametrize(
    ("slopes", "intercepts", "gap"),
    [([-1, 2], [1, 0], 0), ([1, 1.001], [0, 2], 0), ([-2, 2], [0, -1500], 1e3)],
)
def test_lines_that_cross_run_parallel_or_lie_apart_are_found(slopes, intercepts, gap, rng):
    x = rng.uniform(-3, 3, 400) + gap * GROUPS
    y = np.take(slopes, GROUPS) * x + np.take(intercepts, GROUPS) + 0.3 * rng.normal(size=400)
    params = fit("linear_regression", {"x": np.c_[x, np.zeros(400)], "y": y}, rtol=1e-4).params
    np.testing.assert_allclose(np.sort(params["coefficients"][:, 0]), slopes, atol=0.05)
    np.testing.assert_allclose(params["variances"], 0.09, rtol=0.3)


def test_regression_with_offsets_and_units(rng):
    x, y = lines(rng, 0.3)
    plain = fit("linear_regression", {"x": x, "y": y}).params
    moved = fit("linear_regression", {"x": x * [1e-4, 1e3] + [1, 1e7], "y": 1e3 * y + 1e7}, rtol=1e-4).params
    # The rounding of the moved data may number the components the other way.
    plain, moved = (
        {
            name: np.asarray(value)[np.argsort(np.asarray(params["coefficients"])[:, 0])]
            for name, value in params.items()
        }
        for params in (plain, moved)
    )
    np.testing.assert_allclose(moved["coefficients"] * [[1e-7, 1]], plain["coefficients"], atol=1e-3)
    np.testing.assert_allclose(moved["variances"] / 1e6, plain["variances"], rtol=3e-3)


def test_regression_through_the_origin_of_offset_covariates(rng):
    x = np.float32(rng.normal(size=(400, 2)) + 100)
    y = np.float32(x @ [2, -1] + 5 + rng.normal(size=400))
    model = jaxem.models.mixture(jaxem.families.LinearRegression(), 1)
    params = {"weights": [1.0], "coefficients": [[1.0, 0.0]], "intercepts": [0.0], "variances": [1.0]}
    stepped = jaxem.step(model, params, {"x": x, "y": y}, fixed="intercepts")
    assert stepped["intercepts"] == 0
    np.testing.assert_allclose(stepped["coefficients"][0], np.linalg.lstsq(np.float64(x), y)[0], atol=1e-4)


def test_regression_with_little_noise_and_with_none(rng):
    x, y = lines(rng, 1e-4)
    variances = fit("linear_regression", {"x": x, "y": y}, rtol=1e-4).params["variances"]
    errors = [np.linalg.lstsq(np.c_[x, np.ones(400)][k == GROUPS], y[k == GROUPS])[1][0] for k in range(2)]
    # The floor adds 8e-11.
    np.testing.assert_allclose(np.sort(variances), np.sort(errors) / 200, atol=1.5e-10)
    with pytest.warns(jaxem.FitWarning):
        exact = CASES["linear_regression"].fit(dict(zip("xy", lines(rng, 0), strict=True)))
    assert exact.collapsed.all()
    np.testing.assert_allclose(in_order(exact.params["coefficients"]), [[-2, 1], [2, -1]], atol=1e-5)


def test_collinear_covariates_give_the_likelihood_of_their_span(rng):
    x, y = lines(rng, 0.3)
    plain = fit("linear_regression", {"x": x, "y": y}).log_likelihood
    nearly = fit("linear_regression", {"x": x @ [[1, 1], [0, 0.003]], "y": y}, rtol=1e-4).log_likelihood
    np.testing.assert_allclose(nearly, plain, atol=0.01)
    doubled, constant = (
        fit("linear_regression", {"x": np.c_[x[:, 0], other], "y": y}).log_likelihood
        for other in (3 * x[:, 0], np.full(400, 0.7))
    )
    np.testing.assert_allclose(doubled, constant, atol=0.01)


def test_logistic_regression_with_offsets_and_with_separable_data(rng):
    model, x = jaxem.models.mixture(jaxem.families.LogisticRegression(), 1), rng.normal(size=(400, 2))
    signs = np.where(rng.random(400) < special.expit(x @ [2, -1] + 0.5), 1, -1)
    best = optimize.minimize(lambda b: -special.log_expit(signs * (x @ b[:2] + b[2])).sum(), np.zeros(3))
    moved = jaxem.fit(model, {"x": x * [1e-4, 1e3] + [1, 1e7], "y": signs > 0})
    np.testing.assert_allclose(moved.params["coefficients"][0] * np.array([1e-4, 1e3]), best.x[:2], atol=2e-3)

    with pytest.warns(jaxem.FitWarning):
        separated = jaxem.fit(model, {"x": x, "y": x[:, 0] > 0.2})
    assert separated.converged
    assert separated.collapsed.all()
    assert -0.1 < separated.log_likelihood < 0


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("poisson", -1, "count"),
        ("poisson", 2.5, "whole number"),
        ("negative_binomial", -3, "count"),
        ("bernoulli", 2, "0 or 1"),
        ("binomial", 31, "num_trials"),
        ("categorical", 3, "from 0 to 2"),
        ("categorical", -1, "from 0 to 2"),
        ("multinomial", 0.5, "whole number"),
        ("exponential", -0.25, "negative"),
        ("gamma", 0, "positive"),
        ("product", -1, "count"),
    ],
)
def test_an_entry_outside_the_support_is_named_unless_it_has_no_weight(name, value, cause):
    case, data = CASES[name], CASES[name].data()
    data[7, 1] = value
    with pytest.raises(ValueError, match=f"data has {value} in row 7, column 1, but .*{cause}"):
        case.fit(data)
    assert case.fit(data, weights=np.arange(200) != 7).converged


def test_regression_data_is_checked():
    case, data = CASES["logistic_regression"], CASES["logistic_regression"].data()
    data["y"][4] = -1
    with pytest.raises(ValueError, match=r"data\['y'\] has -1 in row 4.*0 or 1"):
        case.fit(data)
    data["x"][3, 1] = np.nan
    with pytest.raises(ValueError, match=r"data\['x'\] has nan in row 3, column 1, but a covariate"):
        jaxem.log_likelihood(case.model(), case.params(), data)
    with pytest.raises(ValueError, match="is not a dict"):
        jaxem.fit(case.model(), data["x"])
    with pytest.raises(ValueError, match="given="):
        jaxem.sample(case.model(), case.params(), 0, 5)
