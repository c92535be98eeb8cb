"""Hidden Markov models: steps against hmmlearn, a published fit, and hard inputs."""

import jax
import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm as peer
from scipy import special, stats

import jaxem
from jaxem import families
from jaxem.engine.intake import take_in
from jaxem.models import hmm
from tests.chains import enumerated, log_of, path_scores, potentials, recursion, sticky
from tests.helpers import agreement, assert_close, assert_derivatives, assert_monotone, quiet_fit

pytestmark = pytest.mark.usefixtures("unoptimized")

TWO, THREE = (hmm(families.Gaussian("diag"), size) for size in (2, 3))
CHAIN = {"initial": np.array([0.4, 0.6]), "transitions": np.array([[0.8, 0.2], [0.3, 0.7]])}
START = {**CHAIN, "means": np.array([[1.0], [3.0]]), "covariances": np.array([[2.0], [2.0]])}


def series(rng, length, gap=4.0, columns=1):
    return rng.normal(size=(length, columns)) + gap * sticky(rng, length)[:, None]


@pytest.mark.parametrize("lengths", [[6000, 3, 500], [150] * 40], ids=["cut", "whole"])
def test_steps_match_hmmlearn(rng, lengths):
    x = series(rng, sum(lengths), gap=1.5, columns=3)
    start = {
        "initial": np.full(5, 0.2),
        "transitions": rng.dirichlet(np.ones(5), 5),
        "means": rng.normal(size=(5, 3)),
        "covariances": np.ones((5, 3)),
    }
    other = peer.GaussianHMM(5, "diag", covars_prior=0, n_iter=4, tol=-np.inf, init_params="")
    other.startprob_, other.transmat_, other.means_, other.covars_ = start.values()
    other.fit(x, lengths)
    model = hmm(families.Gaussian("diag"), 5)
    result = jaxem.fit(model, x, start, lengths=lengths, tol=0, max_steps=4)
    truth = other.startprob_, other.transmat_, other.means_, np.diagonal(other.covars_, axis1=1, axis2=2)
    assert_close(result.params, dict(zip(start, truth, strict=True)), rtol=2e-4)
    assert_close(result.log_likelihood, other.score(x, lengths), rtol=1e-6)
    assert (jaxem.predict(model, result, x, lengths=lengths) == other.predict(x, lengths)).mean() > 0.999


def test_earthquakes(reference):
    table, case = reference("earthquakes_hmm2")
    model, counts, exact = hmm(families.Poisson(), 2), table.iloc[:, -1], case["recomputed"]
    start = {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.1, 0.9]], "rates": [10, 30]}
    for steps, iterate in exact["iterations"].items():
        result = jaxem.fit(model, counts, start, tol=0, max_steps=int(steps))
        found = -result.log_likelihood, result.params["rates"][:, 0], result.params["initial"]
        assert_close(found, tuple(np.array(iterate[name]) for name in ("nll", "rates", "delta")), rtol=1e-5)
    result = jaxem.fit(model, counts)
    assert result.converged
    assert_close(-result.log_likelihood, exact["nll"], rtol=1e-6)
    assert_close(np.sort(result.params["rates"][:, 0]), np.array(exact["rates"]))


@pytest.mark.parametrize(("level", "unit"), [(0, 1), (2e4, 1), (0, 1e-4)])
def test_the_start_comes_from_the_data(rng, level, unit):
    states = sticky(rng, 300)
    x = level + unit * (rng.normal(size=(300, 1)) + 3 * states[:, None])
    x[::7] = np.nan
    result = jaxem.fit(TWO, x)
    assert result.converged
    assert agreement(jaxem.predict(TWO, result, x), states) > 0.95
    assert_close(np.sort(result.params["means"][:, 0] - level) / unit, np.array([0.0, 3.0]), atol=0.3)


def test_regimes_that_differ_only_in_variance(rng):
    truth = {"initial": np.ones(3) / 3, "transitions": 0.01 + 0.97 * np.eye(3), "means": np.zeros((3, 1))}
    truth["covariances"] = np.array([[1.0], [4], [16]])
    for _ in range(3):
        x = rng.normal(size=(300, 1)) * np.repeat(rng.permutation([1, 2, 4, 1, 2, 4]), 50)[:, None]
        assert jaxem.fit(THREE, x).log_likelihood > recursion(*potentials(truth, x))[0]


def test_the_start_and_restarts_suit_given_transitions(rng):
    forward = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])
    ring = 0.5 * np.eye(3) + 0.5 * np.roll(np.eye(3), 1, axis=1)
    for transitions, states in ((forward, np.repeat([0, 1, 2], [40, 200, 60])), (ring, np.arange(300) // 2 % 3)):
        for means in ([0, 5, 10], [10, 5, 0], [5, 0, 10]):
            x = rng.normal(size=(300, 1)) + np.array(means)[states, None]
            result = jaxem.fit(THREE, x, {"transitions": transitions}, restarts=2)
            assert ((result.params["transitions"] == 0) == (transitions == 0)).all()
            assert agreement(jaxem.predict(THREE, result, x), states) > 0.97


def test_containers_of_sequences(rng):
    a, b = series(rng, 10), series(rng, 10)
    expected = jaxem.log_likelihood(TWO, START, [a, b])
    for data in ((a[:, 0], b[:, 0]), pd.Series([a, b]), [pd.DataFrame(a), pd.DataFrame(b)]):
        assert_close(jaxem.log_likelihood(TWO, START, data), expected)
    with pytest.raises(ValueError, match=r"labels\[0\] has 5 steps, but data\[0\] has 10"):
        jaxem.fit(TWO, [a, b], labels=[[0] * 5, [1] * 15])
    with pytest.raises(ValueError, match="from 0 to 1"):
        jaxem.fit(hmm(families.Poisson(), 2, mixture=2), [a, b], labels=[[0] * 10, [2] * 10])
    table = pd.DataFrame({"u": a[:, 0], "v": b[:, 0]})
    with pytest.raises(ValueError, match="columns in the order"):
        jaxem.fit(TWO, [table, table[["v", "u"]]])


def test_order_weights_and_labels(rng):
    a, b, c = (series(rng, length, gap=2) for length in (40, 90, 150))

    def stepped(data, **options):
        return jaxem.fit(TWO, data, START, tol=0, max_steps=3, **options).params

    assert_close(stepped([a, b, c]), stepped([c, a, b]))
    assert_close(stepped([a, a, c, b[:50]]), stepped([a, b[50:] * np.inf, c, b[:50]], weights=[2, 0, 1, 1]))
    labels = [sticky(rng, len(x), 0.6) for x in (a, b, c)]
    counts = sum(np.eye(2)[z[:-1]].T @ np.eye(2)[z[1:]] for z in labels)
    assert_close(stepped([a, b, c], labels=labels)["transitions"], counts / counts.sum(1, keepdims=True))


def test_the_pieces_make_a_step(rng):
    x, moved = series(rng, 6), START | {"transitions": np.array([[0.5, 0.5], [0.1, 0.9]])}
    posterior = jaxem.e_step(TWO, START, x)
    evidence, marginals, pairs, _ = enumerated(*potentials(START, x))
    initial, moves, emissions = potentials(moved, x)
    q = marginals[0] @ initial + (pairs * moves).sum() + (marginals * emissions).sum()
    assert_close(jaxem.q_function(TWO, moved, x, posterior), q)
    assert_close(jaxem.lower_bound(TWO, START, x, posterior), evidence)
    assert_close(jaxem.m_step(TWO, START, x, posterior)["transitions"], pairs.sum(0) / pairs.sum((0, 2))[:, None])


def test_a_state_seen_only_at_the_last_step(rng):
    x = np.r_[series(rng, 299, gap=6), [[80.0]]]
    result = quiet_fit(THREE, x)
    assert_close(result.params["transitions"].sum(1), np.ones(3))
    assert_close(result.log_likelihood, recursion(*potentials(result.params, x))[0])
    assert np.isfinite(jaxem.sample(THREE, result, 0, 101)[0]).all()


def test_zeros_stay_zero(rng):
    means = np.array([[0.0], [5.0], [10.0]])
    x = np.repeat(means, 100, axis=0) + 0.2 * rng.normal(size=(300, 1))
    x[0] = 10
    chain = {"initial": np.array([1.0, 0, 0]), "transitions": np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])}
    start = {**chain, "means": means, "covariances": np.full((3, 1), 0.04)}
    result = jaxem.fit(THREE, x, start)
    assert_close(result.history[0], recursion(*potentials(start, x))[0])
    for name, value in chain.items():
        assert ((result.params[name] == 0) == (value == 0)).all()
    assert (jaxem.predict(THREE, result, x) == np.arange(300) // 100).all()


def test_the_path_avoids_forbidden_moves_among_ties(rng):
    transitions = np.array([[0.7, 0.15, 0.15], [0.2, 0.8, 0], [0, 0, 1]])
    params = {"initial": np.ones(3) / 3, "transitions": transitions, "means": [[3.0], [0], [0]]}
    params["covariances"] = np.full((3, 1), 0.01)
    x = np.repeat([3.0, 0, 3, 0], 75)[:, None] + 0.1 * rng.normal(size=(300, 1))
    found = path_scores(*potentials(params, x), np.asarray(jaxem.predict(THREE, params, x)))
    assert found == pytest.approx(recursion(*potentials(params, x))[3], abs=1e-3)


def test_small_returns_never_lower_the_objective(rng):
    result = jaxem.fit(THREE, 0.01 * rng.standard_t(4, size=(300, 1)))
    assert result.converged
    assert_monotone(result)


def test_symbols(rng):
    model, x = hmm(families.Categorical(3), 2, prior=True), rng.integers(2, size=(50, 1))
    start = {**CHAIN, "probs": [[[0.5, 0.5, 0]], [[0.2, 0.8, 0]]], "prior_strength": 0.0}
    for strength in (0.0, 0.1):
        stepped = jaxem.fit(model, [x, x], start | {"prior_strength": strength}, tol=0, max_steps=1).params
        pairs = recursion(*map(log_of, CHAIN.values()), log_of(start["probs"])[:, 0, x[:, 0]].T)[2]
        counts = 2 * pairs.sum(0) + strength
        assert_close(stepped["transitions"], counts / counts.sum(1, keepdims=True))
    with pytest.raises(ValueError, match="prior_strength'] must be positive"):
        jaxem.fit(model, [x, x], start | {"prior_strength": -0.9})
    for symbol, message in {2: "impossible.*step 25 of sequence 1", 4: "has 4", -1: "has -1"}.items():
        data = [x, np.where(np.arange(50)[:, None] == 25, symbol, x)]
        with pytest.raises(ValueError, match=message):
            jaxem.fit(model, data, start, tol=0, max_steps=1)


def test_memory_does_not_grow_with_the_pairs(rng):
    length, size = 20_000, 100
    model, x = hmm(families.Gaussian("diag"), size), np.zeros((length, 1), np.float32)
    start = {"initial": np.full(size, 0.01), "transitions": np.full((size, size), 0.01)}
    start |= {"means": np.zeros((size, 1)), "covariances": np.ones((size, 1))}
    program = jax.jit(lambda x: jaxem.step(model, start, x)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16 * 4 * length * size


@pytest.mark.exhaustive
def test_the_derivative_of_the_maximum(rng):
    def loss(x):
        return jaxem.fit(TWO, x, START).params["transitions"][0, 1] * 100

    assert_derivatives(loss, series(rng, 100, gap=2.5), h=1e-4)


def test_forecasts_and_gaps(rng):
    x = np.r_[series(rng, 20), np.full((3, 1), np.nan)]
    ahead = jaxem.forecast(TWO, START, x[:20], 3)
    states = recursion(*potentials(START, x))[1][20:]
    assert_close(tuple(ahead), (states, states @ START["means"]))
    assert_close(jaxem.impute(TWO, START, x)[20:], ahead.observations)


@pytest.mark.exhaustive
def test_a_part_named_y_is_forecast_with_the_others(rng):
    model = hmm(families.Product({"x": families.Poisson(), "y": families.Poisson()}), 2)
    params = {**CHAIN, "x.rates": np.array([[1.0], [4.0]]), "y.rates": np.array([[2.0], [9.0]])}
    ahead = jaxem.forecast(model, params, {"x": rng.poisson(2, 20), "y": rng.poisson(5, 20)}, 3)
    assert_close(ahead.observations, {name: ahead.states @ params[f"{name}.rates"] for name in "xy"})


@pytest.mark.exhaustive
def test_a_forecast_needs_the_covariates_of_a_part(rng):
    model = hmm(families.Product({"sales": families.LinearRegression(), "y": families.Poisson()}), 2)
    line = {"sales.coefficients": [[2.0], [-1.0]], "sales.intercepts": [0.0, 1.0], "sales.variances": [1.0, 1.0]}
    params, x = {**CHAIN, **line, "y.rates": [2.0, 9.0]}, np.array([1.0, 5.0, -3.0])
    data = {"sales": {"x": rng.normal(size=20), "y": rng.normal(size=20)}, "y": rng.poisson(5, 20)}
    for given in (x, {"x": x}):
        states, expected = jaxem.forecast(model, params, data, 3, given={"sales": given})
        assert_close(expected["sales"], (states * np.c_[2 * x, 1 - x]).sum(1))
        assert_close(expected["y"][:, 0], states @ np.array([2, 9]))
    with pytest.raises(ValueError, match=r"covariates \['sales/x'\]"):
        jaxem.forecast(model, params, data, 3)


def test_mixture_emissions(rng):
    model = hmm(families.Gaussian("diag"), 2, mixture=2)
    truth = {**CHAIN, "weights": np.array([[0.3, 0.7], [0.5, 0.5]])}
    truth |= {"means": np.array([[-9.0], [-5], [5], [9]]), "covariances": np.ones((4, 1))}
    x, states = map(np.asarray, jaxem.sample(model, truth, 0, 2000))
    result = jaxem.fit(model, x)
    assert agreement(jaxem.predict(model, result, x), states) > 0.99
    other = peer.GMMHMM(2, 2, init_params="")
    other.startprob_, other.transmat_, other.weights_ = (result.params[name] for name in (*CHAIN, "weights"))
    other.means_, other.covars_ = (np.reshape(result.params[name], (2, 2, 1)) for name in ("means", "covariances"))
    assert_close(result.log_likelihood, other.score(x))
    assert_close(np.sort(np.ravel(result.params["weights"])), np.sort(truth["weights"].ravel()), atol=0.05)


def test_an_autoregression_needs_a_whole_window(rng):
    model, y = hmm(families.Autoregressive(2), 2), rng.normal(size=60)
    y[::3] = np.nan
    for data in (y, list(rng.normal(size=(30, 2, 1))), jaxem.Stream(lambda i: y, 2)):
        with pytest.raises(ValueError, match="no sequence with 3 consecutive steps"):
            jaxem.fit(model, data)
    # The survey's sample misses this one window.
    y = np.r_[1.0, 2.0, 4.0, np.tile(y, 300)]
    assert take_in(model, None, y, argument="init", num_runs=1).problem.survey.incomplete


def test_autoregressive_emissions(rng):
    model = hmm(families.Autoregressive(2), 2)
    slopes = np.array([[[[0.5, 0.2], [0, 0.4]], [[0.2, 0], [0, 0.1]]], [[[-0.5, 0], [0.3, 0.1]], [[0, 0], [0, -0.3]]]])
    truth = {"initial": [0.5, 0.5], "transitions": np.array([[0.97, 0.03], [0.05, 0.95]]), "coefficients": slopes}
    truth |= {
        "intercepts": np.array([[1.0, 0], [0, 1]]),
        "covariances": np.array([[[1, 0.5], [0.5, 1]], 2 * np.eye(2)]),
    }
    y = np.array(jaxem.sample(model, truth, 0, 3000)[0], np.float64)
    y[100, 1] = np.nan
    result = jaxem.fit(model, y + 1000)
    assert result.converged
    order = np.argsort(-result.params["coefficients"][:, 0, 0, 0])
    assert_close(result.params["coefficients"][order], slopes, atol=0.12)
    assert_close(result.params["covariances"][order], truth["covariances"], atol=0.2)

    means = truth["intercepts"][:, None] + y[1:-1] @ slopes[:, 0].mT + y[:-2] @ slopes[:, 1].mT
    densities = [
        stats.multivariate_normal(cov=c).logpdf(y[2:] - m) for m, c in zip(means, truth["covariances"], strict=True)
    ]
    emissions = np.r_[np.zeros((2, 2)), np.nan_to_num(np.transpose(densities))]
    evidence, marginals, _, _ = recursion(log_of(truth["initial"]), log_of(truth["transitions"]), emissions)
    assert_close(jaxem.log_likelihood(model, truth, y)[0], evidence, rtol=1e-6)

    first = truth["intercepts"] + slopes[:, 0] @ y[-1] + slopes[:, 1] @ y[-2]
    second = (truth["intercepts"] + slopes[:, 1] @ y[-1])[None] + np.einsum("jde,ie->ijd", slopes[:, 0], first)
    joint = (marginals[-1] @ truth["transitions"])[:, None] * truth["transitions"]
    expected = np.array([joint.sum(1) @ first, np.tensordot(joint, second)])
    assert_close(jaxem.forecast(model, truth, y, 2).observations, expected)


def test_covariates_drive_the_transitions(rng):
    model = hmm(families.Poisson(), 2, covariates=True)
    slopes, x = np.array([[[1.5]], [[-1.0]]]), rng.normal(size=(2000, 1))
    truth = {"initial": [0.5, 0.5], "rates": np.array([[2.0], [12.0]]), "transition_coefficients": slopes}
    data, _ = jaxem.sample(model, truth | {"transition_intercepts": [[-2.0], [1.0]]}, 0, given=x)
    data = {"x": 2000 + 10 * x, "y": np.asarray(data["y"])}
    result = jaxem.fit(model, data, {"rates": [3, 10]})
    assert result.converged
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), result.params)
    assert_close(10 * params["transition_coefficients"], slopes, atol=0.25)
    odds = params["transition_intercepts"] + params["transition_coefficients"][..., 0] * data["x"][..., None]
    moves = special.log_softmax(np.concatenate([0 * odds, odds], axis=2), axis=2)
    evidence = recursion(log_of(params["initial"]), moves, stats.poisson.logpmf(data["y"], params["rates"].T))[0]
    assert_close(result.log_likelihood, evidence, rtol=1e-5)
