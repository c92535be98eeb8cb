"""Imputation, products over dicts, families from a log density, and the saddle-point pieces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import beta, norm
from scipy import special, stats

import jaxem
from jaxem import families
from jaxem.families import saddlepoint
from jaxem.models import mixture
from tests.families.cases import CASES

MEANS = {
    "poisson": lambda p: p["rates"],
    "negative_binomial": lambda p: p["means"],
    "binomial": lambda p: p["probs"] * [[10, 30]],
    "exponential": lambda p: 1 / p["rates"],
    "gamma": lambda p: p["shapes"] / p["rates"],
    "custom": lambda p: stats.gumbel_r.mean(p["locations"], p["scales"]),
}


def imputed(name):
    case = CASES[name]
    params, data = case.params(), case.data(missing=0.15)
    posterior = special.softmax(case.log_joints(params, data), axis=1)
    return params, data, posterior, jaxem.impute(case.model(), params, data)


@pytest.mark.parametrize("name", MEANS)
def test_impute_gives_posterior_means(name):
    params, data, posterior, filled = imputed(name)
    np.testing.assert_allclose(filled, np.where(np.isnan(data), posterior @ MEANS[name](params), data), rtol=2e-5)


def test_impute_symbols_and_counts():
    params, data, posterior, filled = imputed("categorical")
    modes = np.einsum("nk,kdc->ndc", posterior, params["probs"]).argmax(2)
    np.testing.assert_array_equal(filled, np.where(np.isnan(data), modes, data))

    params, data, posterior, filled = imputed("multinomial")
    exposures = np.nansum(data, 1)[:, None] / np.maximum(~np.isnan(data) @ params["probs"].T, 1e-9)
    np.testing.assert_allclose(
        filled, np.where(np.isnan(data), posterior * exposures @ params["probs"], data), rtol=2e-5
    )


def test_a_product_over_a_dict_simulates_fits_and_imputes(rng):
    family = families.Product({"sales": families.LinearRegression(), "visits": families.Poisson()})
    line = {f"sales.{name}": value for name, value in CASES["linear_regression"].truth.items()}
    model, truth = mixture(family, 2), {"weights": [0.4, 0.6], "visits.rates": [[2.0], [9.0]], **line}
    x = rng.normal(size=(4000, 2))
    data = jax.tree.map(np.array, jaxem.sample(model, truth, 0, given={"sales": {"x": x}})[0])
    data["sales"]["y"][:400] = np.nan

    # The given rates decide which component is which.
    params = jaxem.fit(model, data, {"visits.rates": [[3.0], [8.0]]}).params
    for name, value in truth.items():
        np.testing.assert_allclose(params[name], value, rtol=0.05, atol=0.07)

    joint = params["weights"][None] * stats.poisson.pmf(data["visits"], params["visits.rates"].T)
    predicted = x @ params["sales.coefficients"].T + params["sales.intercepts"][None]
    expected = (joint * predicted).sum(1) / joint.sum(1)
    np.testing.assert_allclose(jaxem.impute(model, params, data)["sales"]["y"][:400], expected[:400], atol=1e-4)
    data["visits"][5] = -2
    with pytest.raises(ValueError, match=r"data\['visits'\] has -2 in row 5"):
        jaxem.impute(model, params, data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: families.Binomial(0), "num_trials"),
        (lambda: families.Categorical(2.5), "num_categories"),
        (lambda: families.Product({"a": (families.Poisson(), [0, 2])}), "each column"),
        (lambda: families.Product({"a": (families.Poisson(), 0), "b": families.Gamma()}), "every part"),
        (lambda: families.Product({"a.b": families.Poisson()}), "dot"),
        (lambda: families.from_log_density(np.sum, {"weights": 1}), "template"),
        (
            lambda: families.from_log_density(np.sum, {"a": -1}, constraints={"a": jaxem.constraints.positive}),
            "positive",
        ),
        (lambda: jaxem.fit(CASES["product"].model(), np.ones((5, 4))), "4 columns"),
        (lambda: jaxem.fit(CASES["binomial"].model(), np.ones((5, 3))), "for 2 columns"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_equal_families_make_equal_models():
    def make():
        custom = families.from_log_density(norm.logpdf, {"a": np.zeros(2)})
        return mixture(families.Product({"a": (families.Binomial([2, 3]), range(2)), "b": (custom, 2)}), 2)

    assert make() == make()


def test_a_custom_density_has_finite_derivatives_at_missing_entries():
    family = families.from_log_density(lambda p, x: beta.logpdf(x, p["a"], p["b"]), {"a": 1, "b": 1})
    params = {"a": jnp.array([2.0]), "b": jnp.array([3.0])}
    value, gradient = jax.jit(jax.value_and_grad(family.log_density))(params, jnp.array([0.2, np.nan]), 0)
    np.testing.assert_allclose(value, stats.beta.logpdf(0.2, 2, 3), rtol=1e-5)
    np.testing.assert_allclose(gradient["a"], np.log(0.2) + special.digamma(5) - special.digamma(2), rtol=1e-5)


def test_a_scalar_custom_density_fits_from_a_full_start(rng):
    family = families.from_log_density(lambda p, x: norm.logpdf(x[0], p["mean"]), {"mean": 0})
    data = np.r_[rng.normal(0, 1, 50), rng.normal(20, 1, 50), np.nan]
    params = jaxem.step(mixture(family, 2), {"weights": [0.5, 0.5], "mean": [3.0, 15.0]}, data)
    np.testing.assert_allclose(params["mean"], [data[:50].mean(), data[50:100].mean()], atol=1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float64, 1e-12)])
def test_saddle_point_pieces(dtype, tolerance):
    x = np.geomspace(1e-3, 300, 200).astype(dtype)
    exact = np.float64(x)
    expected = special.xlogy(exact, exact) - exact - special.gammaln(exact + 1)
    np.testing.assert_allclose(jax.jit(saddlepoint.saturated)(x), expected, atol=tolerance)
    mean = np.full_like(x, 2)
    deviances = jax.jit(saddlepoint.deviance)(x, mean)
    assert deviances.dtype == dtype
    np.testing.assert_allclose(deviances, special.kl_div(exact, 2), rtol=tolerance, atol=1e-15)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive
def test_float32_stays_float32_in_64_bit_mode(name):
    case = CASES[name]
    model, params, data = (
        case.model(prior=True),
        {**case.params(), "prior_strength": np.float32(1)},
        case.data(),
    )
    row = jax.tree.map(lambda leaf: leaf[0], data)
    shapes = jax.eval_shape(lambda data: (jaxem.step(model, params, data), model.log_joint(params, row, 0)), data)
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype(np.float32)}
