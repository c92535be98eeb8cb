"""`fit` on users' models: the textbook iterates, every kind of M-step, and the arguments."""

import dataclasses
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import multivariate_normal, norm
from scipy import optimize, special, stats

import jaxem
from jaxem import Status, constraints
from tests.helpers import (
    CLOSED_NORMALS,
    NORMAL_START,
    NORMALS,
    assert_close,
    assert_monotone,
    blobs,
    compilations,
    gaussian_start,
    gaussian_step,
    normal_log_joint,
    normal_maximize,
    normal_maximum,
    normal_step,
    quiet_fit,
    two_normals,
)

HALF_CLOSED = dataclasses.replace(CLOSED_NORMALS, maximize=lambda _, stats: {"weights": stats["n"] / stats["n"].sum()})
M_STEPS = pytest.mark.parametrize("model", [CLOSED_NORMALS, NORMALS, HALF_CLOSED], ids=["closed", "gradient", "mixed"])


@M_STEPS
def test_two_unit_normals_follow_the_textbook_formulas(model, rng):
    x = two_normals(rng)
    start = expected = {**NORMAL_START, "scales": np.ones(2)}
    for _ in range(6):
        expected = normal_step(expected, x, fixed=["scales"])
    result = jaxem.fit(model, x, start, fixed="scales", tol=0, max_steps=6)
    assert_close(result.params, expected, rtol=5e-4, atol=5e-4)
    assert (result.num_steps, result.status, result.history.shape) == (6, Status.MAX_STEPS, (7,))


@M_STEPS
def test_default_fit_reaches_the_maximum_and_describes_it(model, rng):
    x = two_normals(rng)
    result = jaxem.fit(model, x, NORMAL_START)
    best = normal_maximum(NORMAL_START, x)
    assert result.converged
    assert_close(result.params, best, atol=3e-4)
    assert_monotone(result)

    def total(p):
        return special.logsumexp(np.log(p["weights"]) + stats.norm.logpdf(x[:, None], p["means"], p["scales"]), 1).sum()

    steps = int(result.num_steps)
    np.testing.assert_allclose([result.history[0], result.log_likelihood], [total(NORMAL_START), total(best)], 1e-6)
    assert result.history[steps] == result.objective == result.log_likelihood
    assert np.isnan(result.history[steps + 1 :]).all()
    assert f"CONVERGED after {steps} steps" in str(result)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_default_optimizer_copes_with_any_scale(unit, rng):
    x = two_normals(rng)
    scale = {"weights": 1, "means": unit, "scales": unit}
    result = jaxem.fit(NORMALS, x * unit, jax.tree.map(np.multiply, NORMAL_START, scale))
    assert result.converged
    assert_close(jax.tree.map(np.divide, result.params, scale), normal_maximum(NORMAL_START, x), atol=3e-4)


def test_default_optimizer_comes_from_far_away(rng):
    x = two_normals(rng, gap=5)
    start = {**NORMAL_START, "means": np.array([-3000.0, 3000.0]), "scales": np.array([0.1, 0.1])}
    result = jaxem.fit(NORMALS, x, start)
    assert result.converged
    assert_close(result.params, normal_maximum(NORMAL_START, x), atol=3e-4)


def test_regression_with_covariates_on_very_different_scales(rng):
    covariates = np.c_[
        np.ones(400),
        1e-4 * rng.normal(size=400),
        2000 + 10 * rng.normal(size=400),
        1e5 * rng.normal(size=400),
    ]
    y = covariates @ [-100, 2e4, 0.05, 1e-5] + rng.normal(size=400)
    model = jaxem.Model(
        lambda p, row, z: norm.logpdf(row["y"], row["x"] @ p["beta"], p["sigma"]),
        jaxem.Discrete(1),
        constraints={"sigma": constraints.positive},
    )
    result = jaxem.fit(model, {"x": covariates, "y": y}, {"beta": np.zeros(4), "sigma": 1.0})
    fitted = covariates @ np.linalg.lstsq(covariates, y)[0]
    assert result.converged
    np.testing.assert_allclose(covariates @ np.asarray(result.params["beta"], float), fitted, atol=5e-3)


@pytest.mark.parametrize("rate", [0.05, 1e4])
def test_adam_never_lowers_the_objective(rate, rng):
    x = two_normals(rng)
    result = jaxem.fit(NORMALS, x, NORMAL_START, optimizer=optax.adam(rate))
    assert_monotone(result)
    assert result.converged
    assert_close(result.params, normal_maximum(NORMAL_START, x), atol=2e-3)


@pytest.mark.parametrize("optimizer", [optax.set_to_zero(), optax.scale(1.0)], ids=["still", "downhill"])
def test_an_optimizer_that_cannot_rise_stalls(optimizer, rng):
    with pytest.warns(jaxem.FitWarning, match="STALLED"):
        result = jaxem.fit(NORMALS, two_normals(rng), NORMAL_START, optimizer=optimizer)
    assert result.status == Status.STALLED
    assert_close(result.params, NORMAL_START, rtol=0, atol=0)


def test_a_result_continues_with_its_optimizer_state(rng):
    x, options = two_normals(rng), {"optimizer": optax.adam(0.01), "tol": 0}
    first = jaxem.fit(NORMALS, x, NORMAL_START, max_steps=2, **options)
    whole = jaxem.fit(NORMALS, x, NORMAL_START, max_steps=5, **options)
    assert_close(jaxem.fit(NORMALS, x, first, max_steps=3, **options).params, whole.params, rtol=1e-6, atol=0)
    forgetful = jaxem.fit(NORMALS, x, first.params, max_steps=3, **options)
    assert np.abs(forgetful.params["means"] - whole.params["means"]).max() > 1e-3


def test_weights_repeat_and_remove_rows(rng):
    x, weights = two_normals(rng), rng.integers(4, size=400)
    expected = normal_maximum(NORMAL_START, np.repeat(x, weights))
    x[weights == 0] = rng.choice([np.nan, np.inf, 1e30], size=(weights == 0).sum())
    assert_close(jaxem.fit(NORMALS, x, NORMAL_START, weights=weights).params, expected, atol=3e-4)


def test_holding_a_parameter_maximizes_the_others_given_it(rng):
    # The user's closed form takes variances about the sample means, which is wrong for held ones.
    x = two_normals(rng)
    stepped = jaxem.step(CLOSED_NORMALS, NORMAL_START, x, fixed=["means"])
    assert_close(stepped, normal_step(NORMAL_START, x, fixed=["means"]), rtol=3e-4)


def test_holding_single_entries(rng):
    x = two_normals(rng)
    model = dataclasses.replace(NORMALS, latent=jaxem.Discrete(3))
    start = {"weights": np.array([0.2, 0.4, 0.4]), "means": np.array([3.0, -1, 1]), "scales": np.ones(3)}
    fixed = {"weights": [True, False, False], "means": np.array([True, False, False]), "scales": True}
    result = jaxem.fit(model, x, start, fixed=fixed)

    def unpack(v):
        return np.array([0.2, 0.8 * v[0], 0.8 * (1 - v[0])]), np.array([3, *v[1:]])

    def loss(v):
        weights, means = unpack(v)
        return -np.log(stats.norm.pdf(x[:, None], means) @ weights).sum()

    best = optimize.minimize(loss, [0.5, -1, 1], bounds=[(0, 1), (None, None), (None, None)], tol=1e-14)
    assert (result.params["weights"][0], result.params["means"][0]) == (np.float32(0.2), 3)
    np.testing.assert_allclose([result.params["weights"].sum(), result.log_likelihood], [1, -best.fun], rtol=1e-6)


def test_log_prior_gives_the_posterior_mode_despite_a_closed_form_that_ignores_it(rng):
    x = two_normals(rng)
    model = dataclasses.replace(CLOSED_NORMALS, log_prior=lambda p: norm.logpdf(p["means"], 1, 0.5).sum())
    result = jaxem.fit(model, x, NORMAL_START)

    def loss(v):
        density = stats.norm.pdf(x[:, None], v[1:3], np.exp(v[3:])) @ special.expit([v[0], -v[0]])
        return -np.log(density).sum() - stats.norm.logpdf(v[1:3], 1, 0.5).sum()

    p = jax.device_get(result.params)
    found = np.r_[special.logit(p["weights"][0]), p["means"], np.log(p["scales"])].astype(float)
    best = optimize.minimize(loss, found, tol=1e-10)
    np.testing.assert_allclose(found, best.x, atol=2e-3)
    np.testing.assert_allclose(result.objective, -best.fun, rtol=1e-6)
    np.testing.assert_allclose(result.objective - result.log_likelihood, model.log_prior(p), rtol=1e-5)


def test_nested_parameters_and_a_matrix_constraint(rng):
    x, _ = blobs(rng, gap=3)
    model = jaxem.Model(
        lambda p, x, z: jnp.log(p["mix"][z]) + multivariate_normal.logpdf(x, p["parts"][0][z], p["parts"][1][z]),
        jaxem.Discrete(2),
        constraints={"mix": constraints.simplex, "parts": (None, constraints.positive_definite)},
    )
    start = gaussian_start([[0, 1], [2, 2]])
    stepped = jaxem.step(model, {"mix": start["weights"], "parts": (start["means"], start["covariances"])}, x)
    expected = gaussian_step(start, x)
    assert_close(
        stepped,
        {"mix": expected["weights"], "parts": (expected["means"], expected["covariances"])},
        atol=3e-4,
    )


def test_impossible_terms_add_nothing(rng):
    # The logarithm of a product with zero has a NaN derivative, even where the posterior masks it.
    def log_joint(p, x, z):
        density = jnp.where(z == 0, x == 0, jnp.exp(jax.scipy.stats.poisson.logpmf(x, p["rate"])))
        return jnp.log(p["weights"][z] * density)

    model = jaxem.Model(
        log_joint,
        jaxem.Discrete(3),
        constraints={"weights": constraints.simplex, "rate": constraints.positive},
    )
    x = rng.poisson(2.5, 50_000) * (rng.random(50_000) < 0.7)
    result = jaxem.fit(model, x, {"weights": [0.5, 0.5, 0], "rate": 1.0})
    rate = optimize.brentq(lambda rate: rate / -np.expm1(-rate) - x[x > 0].mean(), 0.1, 10)
    assert result.converged
    assert_close(result.params, {"weights": np.array([1 - x.mean() / rate, x.mean() / rate, 0]), "rate": rate})
    assert result.emptied.tolist() == [False, False, True]


def test_a_wrong_closed_form_is_reported_and_the_last_good_parameters_returned(rng):
    def maximize(params, stats):
        return {**normal_maximize(params, stats), "means": params["means"] * 2}

    x = two_normals(rng)
    with pytest.warns(jaxem.FitWarning, match="DECREASED"):
        result = jaxem.fit(dataclasses.replace(CLOSED_NORMALS, maximize=maximize), x, NORMAL_START)
    assert result.status == Status.DECREASED
    assert_monotone(result)
    np.testing.assert_allclose(jaxem.log_likelihood(NORMALS, result.params, x).sum(), result.objective, 1e-6)


def test_a_collapse_is_not_convergence(rng):
    x = np.r_[np.zeros(200), rng.normal(5, 1, 200)]
    for model in (CLOSED_NORMALS, NORMALS):
        result = quiet_fit(model, x, NORMAL_START)
        assert result.status in (Status.NOT_FINITE, Status.STALLED)
        assert all(np.isfinite(leaf).all() for leaf in (*result.params.values(), result.objective))


def test_the_step_limit(rng):
    x = two_normals(rng)
    with pytest.warns(jaxem.FitWarning, match="max_steps"):
        result = jaxem.fit(NORMALS, x, NORMAL_START, max_steps=1)
    assert (result.status, result.num_steps, bool(result.converged)) == (Status.MAX_STEPS, 1, False)
    assert_close(jaxem.fit(NORMALS, x, NORMAL_START, max_steps=0).params, NORMAL_START, rtol=0, atol=0)


def test_callback_sees_every_step_and_can_stop(rng):
    x, seen = two_normals(rng), []
    result = jaxem.fit(CLOSED_NORMALS, x, NORMAL_START, callback=seen.append)
    assert [each.step for each in seen] == list(range(1, int(result.num_steps) + 1))
    np.testing.assert_array_equal([each.objective for each in seen], result.history[1 : len(seen) + 1])
    assert_close(seen[-1].params, result.params, rtol=0, atol=0)
    stopped = jaxem.fit(CLOSED_NORMALS, x, NORMAL_START, callback=lambda progress: progress.step == 2)
    assert (stopped.status, stopped.num_steps) == (Status.STOPPED, 2)


def test_progress_bar(rng, capsys):
    jaxem.fit(CLOSED_NORMALS, two_normals(rng), NORMAL_START)
    assert capsys.readouterr().err == ""
    jaxem.fit(CLOSED_NORMALS, two_normals(rng), NORMAL_START, progress=True)
    assert "objective=" in capsys.readouterr().err


def test_a_long_fit_shows_progress_and_stops_at_ctrl_c():
    program = (
        "import signal, numpy as np, jaxem; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "x = np.random.default_rng(0).normal(size=(100_000, 2));"
        "jaxem.fit(jaxem.models.kmeans(4), x, {'means': x[:4]}, tol=0, max_steps=10**7)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as child:
        try:
            assert any("step/s" in line for line in child.stderr)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=30)[1]
        finally:
            child.kill()


def test_a_second_fit_compiles_nothing(rng):
    def model():
        return jaxem.Model(normal_log_joint, jaxem.Discrete(2), constraints=dict(NORMALS.constraints))

    assert model() == model() != CLOSED_NORMALS
    jaxem.fit(model(), two_normals(rng), NORMAL_START, key=jax.random.key(0))
    jaxem.fit(jaxem.models.gaussian_mixture(2), blobs(rng)[0])
    key = jax.random.key(1)
    with compilations() as names:
        jaxem.fit(model(), two_normals(rng), NORMAL_START, key=key, tol=1e-3, max_steps=200)
        jaxem.fit(jaxem.models.mixture(jaxem.families.Gaussian(), 2), blobs(rng)[0], key=3)
    assert names == []
    with compilations() as names:
        jax.jit(lambda x: x + 1)(1)
    assert names


@pytest.mark.parametrize("built_in", [True, False])
def test_a_fit_holds_no_table_of_rows_by_components(built_in):
    n, d, k = 10_000_000, 16, 64
    model = (
        jaxem.models.gaussian_mixture(k, "diag") if built_in else dataclasses.replace(NORMALS, latent=jaxem.Discrete(k))
    )
    start = {
        "weights": np.full(k, 1 / k),
        "means": np.zeros((k, d)),
        "covariances" if built_in else "scales": np.ones((k, d)),
    }
    program = jax.jit(lambda x: jaxem.fit(model, x, start, tol=0, max_steps=3).params)
    memory = program.lower(jax.ShapeDtypeStruct((n, d), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100e6


def test_nan_masked_after_the_arithmetic_serves_a_closed_form_and_a_gradient(rng):
    def log_joint(params, x, z):
        return jnp.where(jnp.isnan(x), jnp.log(params["weights"][z]), normal_log_joint(params, x, z))

    def statistics(params, x, z):
        return {name: jnp.where(jnp.isnan(x), 0, value) for name, value in {"n": 1.0, "x": x, "xx": x**2}.items()}

    x = np.r_[two_normals(rng), np.nan]
    closed = jaxem.fit(dataclasses.replace(CLOSED_NORMALS, log_joint=log_joint, statistics=statistics), x, NORMAL_START)
    assert_close(closed.params, normal_maximum(NORMAL_START, x[:-1]), atol=1e-3)
    general = jaxem.fit(dataclasses.replace(NORMALS, log_joint=log_joint, automatic=False), x, NORMAL_START)
    assert_close(general.params, closed.params, atol=1e-3)


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_loose_tolerance_is_met_sooner(accelerate):
    """Near the maximum a leap gains several digits, so it may meet both tolerances at once."""
    saved = []
    for seed in range(12):
        x = two_normals(np.random.default_rng(seed))
        loose, tight = (jaxem.fit(NORMALS, x, NORMAL_START, tol=tol, accelerate=accelerate) for tol in (0.05, 1e-4))
        assert loose.converged
        assert_close(loose.params, tight.params, atol=0.1)
        saved.append(int(tight.num_steps) - int(loose.num_steps))
    assert min(saved) >= (0 if accelerate else 1)
    assert sum(saved) > 0
