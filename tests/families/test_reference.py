"""Published fits."""

import numpy as np

import jaxem
from jaxem.families import Bernoulli, LinearRegression, StudentT
from jaxem.models import mixture


def test_carcinoma(reference):
    table, case = reference("carcinoma")
    for classes in (3, 4):
        result = jaxem.fit(mixture(Bernoulli(), classes), table, restarts=20)
        expected = case["recomputed"][f"classes_{classes}"]
        order = np.argsort(result.params["weights"])
        np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=1e-3)
        probs = np.array(expected["p_yes"])[np.argsort(expected["weights"])]
        np.testing.assert_allclose(result.params["probs"][order], probs, atol=2e-3)


def test_co2_gnp(reference):
    table, case = reference("co2_gnp")
    expected = case["recomputed"]
    start = {"weights": [0.25, 0.75], "intercepts": [8, 1], "coefficients": [-1, 1], "variances": [4, 1]}
    result = jaxem.fit(mixture(LinearRegression(), 2), {"x": table["gnp"], "y": table["co2"]}, start)
    order = np.argsort(-result.params["weights"])
    lines = np.c_[result.params["intercepts"], result.params["coefficients"]][order]
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=1e-4)
    np.testing.assert_allclose(lines, expected["coefficients"], atol=1e-3)
    np.testing.assert_allclose(np.sqrt(result.params["variances"][order]), expected["sigma"], atol=1e-3)


def test_wind_speed(reference):
    table, case = reference("wind_speed_t")
    expected, result = case["recomputed"], jaxem.fit(mixture(StudentT(), 1), table)
    assert result.log_likelihood >= case["published"]["loglik"]
    np.testing.assert_allclose(result.log_likelihood, expected["loglik"], atol=1e-3)
    np.testing.assert_allclose(result.params["dof"], [expected["nu"]], rtol=1e-3)
    np.testing.assert_allclose(result.params["means"], [expected["location"]], rtol=1e-4)
    np.testing.assert_allclose(result.params["scales"], [expected["scale_matrix"]], rtol=1e-3)
