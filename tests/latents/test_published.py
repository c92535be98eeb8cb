"""Published fits of models with a real z, or with groups."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import optimize, stats

import jaxem
from jaxem.constraints import positive, simplex, unit_interval
from tests.helpers import assert_close, quiet_fit
from tests.latents import real_models as real

pytestmark = pytest.mark.usefixtures("unoptimized")


def test_lsat(reference):
    table, case = reference("lsat6_2pl")
    model, expected = jaxem.Model(real.two_parameter_logistic, jaxem.Quadrature(21)), case["recomputed"]
    result = jaxem.fit(model, table.iloc[:, :5], real.item_start(5), weights=table["count"])
    errors = jaxem.standard_errors(model, result.params, table.iloc[:, :5], weights=table["count"])
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=1e-3)
    for name, value in result.params.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-3)
        np.testing.assert_allclose(errors[name], expected[f"se_{name}"], rtol=2e-3)


def test_lsat_by_monte_carlo(reference):
    table, case = reference("lsat6_2pl")
    model, expected = jaxem.Model(real.two_parameter_logistic, jaxem.MonteCarlo(num_draws=64)), case["recomputed"]
    result = jaxem.fit(model, table.iloc[:, :5], real.item_start(5), weights=table["count"])
    assert result.converged
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=0.05)
    for name, error in result.monte_carlo_error.items():
        assert (abs(result.params[name] - np.array(expected[name])) < 3 * error).all()
        assert (error < 0.05 * np.array(expected[f"se_{name}"])).all()


@pytest.mark.parametrize(
    ("unit", "offset"), [(1, 0), (1, 1e3), (1e-3, 0), (1e4, 0), (1, 2e4), (1, 3e4), (1e-7, 0), (1e-10, 0)]
)
def test_sleepstudy_in_any_units(reference, unit, offset):
    table, case = reference("sleepstudy")
    model, expected = real.growth_model(jaxem.Laplace(2, real.growth_prior)), case["recomputed"]
    data = {"y": unit * table["reaction"] + offset, "t": table["days"]}
    result = jaxem.fit(model, data, real.GROWTH_START, groups=table["subject"])
    np.testing.assert_allclose(result.log_likelihood + 180 * np.log(unit), expected["loglik"], atol=2e-3)
    np.testing.assert_allclose(result.params["fixed"] / unit - np.array([offset, 0]), expected["fixed"], rtol=1e-4)
    np.testing.assert_allclose(result.params["covariance"] / unit**2, expected["random_covariance"], rtol=2e-3)
    np.testing.assert_allclose(result.params["variance"] / unit**2, expected["residual_variance"], rtol=1e-4)


def sleepstudy(table, offset=0):
    return {"data": {"y": table["reaction"] + offset, "t": table["days"]}, "groups": table["subject"]}


def test_sleepstudy_from_any_start(reference, rng):
    """A tiny covariance lies on a plateau, and a distant mean leads to a singular one."""
    table, case = reference("sleepstudy")
    model = real.growth_model(jaxem.Laplace(2, real.growth_prior))
    for spread, variance, offset in [(0.25, 1e4, 0), *10 ** rng.uniform([-1, -1, 1], [5, 5, 4.5], (12, 3))]:
        start = real.GROWTH_START | {"covariance": spread * np.eye(2), "variance": float(variance)}
        result = jaxem.fit(model, init=start, **sleepstudy(table, offset))
        np.testing.assert_allclose(result.log_likelihood, case["recomputed"]["loglik"], atol=3e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_maximum_at_a_singular_covariance(reference, seed):
    """Rounding near it must not pass for gain."""
    table, rng, design = reference("sleepstudy")[0], np.random.default_rng(seed), np.c_[np.ones(10), np.arange(10)]
    y = design @ [250, 10] + rng.normal(0, 25, (18, 10)) + seed % 2 * rng.normal(0, 20, (18, 1))

    def loss(p):
        effects = design @ [[p[0], 0], [p[1], p[2]]]
        line = design @ np.linalg.lstsq(design, y.mean(0))[0]
        return -stats.multivariate_normal.logpdf(y, line, effects @ effects.T + p[3] ** 2 * np.eye(10)).sum()

    model = real.growth_model(jaxem.Laplace(2, real.growth_prior))
    result = jaxem.fit(model, init=real.GROWTH_START, **sleepstudy(table.assign(reaction=y.ravel())))
    np.testing.assert_allclose(result.log_likelihood, -optimize.minimize(loss, [10, 1, 2, 25]).fun, atol=0.015)


def test_a_closed_form_that_rounding_stops_has_not_converged(reference):
    def statistics(params, row, z):
        x = jnp.array([1, row["t"]])
        residual = row["y"] - x @ (params["fixed"] + z)
        return 1.0, jnp.outer(x, x), x * residual, residual**2, jnp.outer(z, z)

    def maximize(params, stats):
        count, gram, cross, squares, spread = stats
        change = jnp.linalg.solve(gram, cross)
        variance = (squares - change @ cross) / count
        return {"fixed": params["fixed"] + change, "variance": variance, "covariance": spread / count}

    table, case = reference("sleepstudy")
    model = real.growth_model(jaxem.Laplace(2, real.growth_prior), statistics=statistics, maximize=maximize)
    result = jaxem.fit(model, init=real.GROWTH_START, **sleepstudy(table, 1e3))
    np.testing.assert_allclose(result.log_likelihood, case["recomputed"]["loglik"], atol=2e-3)
    assert not quiet_fit(model, init=real.GROWTH_START, **sleepstudy(table, 1e5)).converged


def test_affairs(reference):
    def uncensored(params, row, y):
        return norm.logpdf(y, row["x"] @ params["beta"], params["sigma"])

    def expect(params, row):
        x, y, mean, sigma = row["x"], row["y"], row["x"] @ params["beta"], params["sigma"]
        below = norm.logcdf(0, mean, sigma)
        first = jnp.where(y > 0, y, mean - sigma**2 * jnp.exp(norm.logpdf(0, mean, sigma) - below))
        second = jnp.where(y > 0, y**2, sigma**2 + mean * first)
        return jnp.where(y > 0, uncensored(params, row, y), below), (1.0, jnp.outer(x, x), x * first, second)

    def maximize(params, stats):
        beta = jnp.linalg.solve(stats[1], stats[2])
        return {"beta": beta, "sigma": jnp.sqrt((stats[3] - beta @ stats[2]) / stats[0])}

    table, case = reference("affairs")
    data, expected = {"x": np.c_[np.ones(len(table)), table.iloc[:, 1:]], "y": table["affairs"]}, case["recomputed"]
    model = jaxem.Model(uncensored, jaxem.Exact(expect), constraints={"sigma": positive}, maximize=maximize)
    result = jaxem.fit(model, data, {"beta": np.zeros(6), "sigma": 1.0})
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=1e-3)
    assert_close(result.params, {"beta": np.array(expected["coefficients"]), "sigma": expected["sigma"]}, rtol=1e-3)
    errors = jaxem.standard_errors(model, result.params, data)
    assert_close(np.r_[errors["beta"], errors["sigma"] / expected["sigma"]], np.array(case["published"]["se"]), 2e-3)


def test_anaesthetists(reference):
    table, case = reference("anaesthetists")
    patient, rater, rating = (table[name].to_numpy() - 1 for name in ("patient", "rater", "rating"))
    tallies = np.zeros((45, 5, 4))
    np.add.at(tallies, (patient, rater, rating), 1)
    shares = tallies.sum(1) / tallies.sum((1, 2))[:, None]
    confusion = np.einsum("pz,prk->rzk", shares, tallies)
    start = {"prevalence": shares.mean(0), "confusion": confusion / confusion.sum(2, keepdims=True)}
    model = jaxem.Model(
        lambda params, row, z: jnp.log(params["confusion"][row[0], z, row[1]]),
        jaxem.Discrete(4, log_latent=lambda params, z: jnp.log(params["prevalence"][z])),
        constraints=simplex,
    )
    result, expected = jaxem.fit(model, (rater, rating), start, groups=patient), case["recomputed"]
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=1e-3)
    np.testing.assert_allclose(result.params["prevalence"], expected["prevalence"], atol=1e-3)
    np.testing.assert_allclose(result.params["confusion"], expected["error_rates"], atol=2e-3)
    assert (jaxem.predict(model, result, (rater, rating), groups=patient) + 1).tolist() == expected["modal_class"]


def test_linkage(reference):
    def split(t, cell):
        marked, other = jnp.array([t / (2 + t), 0, 0, 1]), jnp.array([0, 1, 1, 0])
        return jnp.log(jnp.array([2 + t, 1 - t, 1 - t, t])[cell] / 4), (marked[cell], other[cell])

    table, case = reference("linkage")
    model = jaxem.Model(split, jaxem.Exact(split), constraints=unit_interval, maximize=lambda t, n: n[0] / sum(n))
    data, expected, iterates = {"data": np.arange(4), "weights": table["count"]}, case["recomputed"], [0.5]
    result = jaxem.fit(model, init=0.5, tol=0, max_steps=8, callback=lambda at: iterates.append(at.params), **data)
    np.testing.assert_allclose(iterates, expected["iterates"], rtol=1e-6)
    np.testing.assert_allclose(jaxem.standard_errors(model, result.params, **data), expected["se"], rtol=1e-5)
