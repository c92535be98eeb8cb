"""State space models against the dense joint Gaussian, pykalman and the Nile case."""

import jax
import jax.numpy as jnp
import numpy as np
import pykalman
import pytest
from scipy import stats

import jaxem
from jaxem.models import linear_gaussian_ssm, state_space
from tests.helpers import assert_close, assert_monotone, quiet_fit
from tests.models.dense_chain import Dense, dense_step, random_system, simulate

pytestmark = pytest.mark.usefixtures("unoptimized")

LOCAL_LEVEL = {"dynamics": [[1]], "dynamics_bias": [0], "emission": [[1]], "emission_bias": [0], "initial_mean": [0]}


def ragged(rng, lengths, inputs=0, missing=0.0):
    """Return a system of two states and three outcomes, and sequences from it."""
    params = random_system(rng, 2, 3, inputs)
    sequences = [simulate(rng, params, length) for length in lengths]
    for each in sequences:
        later = (each["y"] if inputs else each)[1:]
        later[rng.random(later.shape) < missing] = np.nan
    return params, sequences


def local_level(params):
    noises = {"dynamics_covariance": params["level"], "emission_covariance": params["noise"]}
    return {"initial_covariance": 1e7, "dynamics": 1.0, "emission": 1.0, **noises}


def assert_positive_definite(params):
    for name in ("initial_covariance", "dynamics_covariance", "emission_covariance"):
        matrix = np.asarray(params[name], float)
        assert (matrix == matrix.T).all()
        np.linalg.cholesky(matrix)


def assert_smooths(params, sequences):
    model, oracles = linear_gaussian_ssm(len(params["dynamics"])), [Dense(params, each) for each in sequences]
    for found, dense in zip(jaxem.posterior(model, params, sequences), oracles, strict=True):
        assert_close(tuple(found), (dense.mean[dense.z], dense.between(dense.z, dense.z)))
    return model, oracles


def test_inference_on_cut_sequences_with_inputs_and_gaps(rng):
    params, sequences = ragged(rng, [420, 1, 30], inputs=1, missing=0.4)
    model, oracles = assert_smooths(params, sequences)
    weights = np.array([1, 3, 0.5])
    result = jaxem.fit(model, sequences, params, weights=weights, tol=0, max_steps=1)
    assert result.history[0] == pytest.approx(weights @ [dense.log_likelihood for dense in oracles], rel=1e-6)
    assert_close(result.params, dense_step(params, sequences, weights))


def test_pairs_draws_imputation_and_forecasts(rng):
    params, (data,) = ragged(rng, [12], inputs=1, missing=0.3)
    model, dense = linear_gaussian_ssm(2), Dense(params, data)
    pairs = np.asarray(jaxem.pair_posterior(model, params, data))
    assert_close(pairs, np.r_[np.zeros((1, 2, 2)), dense.between(dense.z[:-1], dense.z[1:])])
    assert_close(jaxem.impute(model, params, data)["y"], dense.mean[dense.y])

    paths = np.asarray(jaxem.sample_posterior(model, params, data, 0, 20_000)).swapaxes(0, 1).reshape(20_000, -1)
    assert_close((paths.mean(0), np.cov(paths.T)), (dense.mean[:24], dense.covariance[:24, :24]), atol=0.04)

    coming = rng.normal(size=(3, 1))
    longer = Dense(params, {"x": np.r_[data["x"], coming], "y": np.r_[data["y"], np.full((3, 3), np.nan)]})
    for found, ahead in zip(jaxem.forecast(model, params, data, 3, given=coming), (longer.z, longer.y), strict=True):
        assert_close(tuple(found), (longer.mean[ahead[12:]], longer.between(ahead[12:], ahead[12:])))


def test_simulation_and_the_emission_term(rng):
    params, model, x = random_system(rng, 2, 3, 1), linear_gaussian_ssm(2), rng.normal(size=(20_000, 1))
    data, z = jax.device_get(jaxem.sample(model, params, 0, given=x))
    for name, target, state, inputs in (("dynamics", z[1:], z[:-1], x[1:]), ("emission", data["y"], z, x)):
        noise = target - state @ params[name].T - inputs @ params[f"{name}_inputs"].T - params[f"{name}_bias"]
        assert_close(noise.T @ noise / len(noise), params[f"{name}_covariance"], atol=0.05)
    expected = stats.multivariate_normal.logpdf(noise[0, ::2], cov=params["emission_covariance"][::2, ::2])
    row = {"x": x[0], "y": data["y"][0] * [1, np.nan, 1]}
    assert jax.jit(model.log_joint)(params, row, z[0]) == pytest.approx(expected, rel=1e-5)


def test_shared_gains_with_matrices_held(rng):
    params, sequences = ragged(rng, [1, 2, 37, 150, 20], inputs=1)
    fixed, weights = ("dynamics_bias", "emission", "dynamics_inputs", "initial_mean"), np.array([1, 2, 0, 1, 3])
    expected = dense_step(params, sequences, weights, fixed)
    sequences[2]["y"][:] = np.inf
    assert_close(jaxem.step(linear_gaussian_ssm(2), params, sequences, weights=weights, fixed=fixed), expected)


def test_shared_gains_smooth_sequences_of_one_length_or_several(rng):
    for lengths in ([30, 30, 30], [30, 2, 17, 5, 25]):
        assert_smooths(*ragged(rng, lengths))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("states", "outcomes", "lengths", "missing"),
    [
        (2, 3, [30, 30, 30], 0),
        (2, 3, [30, 2, 17, 5, 25], 0),
        (2, 3, [30, 21, 26], 0),
        (8, 2, [150, 520] + [40] * 40, 0),
        (14, 3, [40], 0),
        (14, 3, [20, 9, 17], 0.3),
        (3, 70, [20, 9], 0.5),
    ],
)
def test_every_question_on_every_layout(rng, states, outcomes, lengths, missing):
    params = random_system(rng, states, outcomes)
    sequences = [simulate(rng, params, length) for length in lengths]
    for each in sequences:
        each[rng.random(each.shape) < missing] = np.nan
    model, oracles = assert_smooths(params, sequences)
    assert_close(jaxem.step(model, params, sequences), dense_step(params, sequences))
    pairs, filtered = jaxem.pair_posterior(model, params, sequences), jaxem.filtered(model, params, sequences)
    paths = jaxem.sample_posterior(model, params, sequences, 0, 2000)
    for dense, between, so_far, drawn in zip(oracles, pairs, filtered, paths, strict=True):
        assert_close(between[1:], dense.between(dense.z[:-1], dense.z[1:]))
        assert_close(so_far.covariance[-1], dense.between(dense.z, dense.z)[-1])
        last = dense.z[-2:].ravel()
        root = np.linalg.cholesky(dense.covariance[np.ix_(last, last)])
        white = np.linalg.solve(root, (np.hstack(np.asarray(drawn)[-2:]) - dense.mean[last]).T)
        assert_close(white @ white.T / 2000, np.eye(len(last)), atol=0.16)


@pytest.mark.parametrize("settles", [True, False])
def test_long_sequence_steps_as_pykalman_does(rng, settles):
    params = random_system(rng, 8, 9)
    if not settles:
        params |= {"dynamics": params["dynamics"] / 0.9, "dynamics_covariance": 1e-6 * np.eye(8)}
    y = simulate(rng, params, 2100)
    names = {
        "initial_state_mean": "initial_mean",
        "initial_state_covariance": "initial_covariance",
        "transition_matrices": "dynamics",
        "transition_covariance": "dynamics_covariance",
        "observation_matrices": "emission",
        "observation_covariance": "emission_covariance",
    }
    biases = {"transition_offsets": params["dynamics_bias"], "observation_offsets": params["emission_bias"]}
    peer = pykalman.KalmanFilter(**{theirs: params[ours] for theirs, ours in names.items()}, **biases)
    peer.em(y.astype(float), n_iter=1, em_vars=list(names))
    result = jaxem.fit(linear_gaussian_ssm(8), y, params, fixed=("dynamics_bias", "emission_bias"), tol=0, max_steps=1)
    for theirs, ours in names.items():
        expected = getattr(peer, theirs)
        assert_close(result.params[ours], expected, atol=2e-4 * np.abs(expected).max())


def test_derivatives_with_an_emission_that_lacks_rank(rng):
    params, (y,) = ragged(rng, [12], missing=0.4)
    params["emission"][:, 1] = 0
    gradient = jax.jit(jax.grad(lambda params: jaxem.log_likelihood(linear_gaussian_ssm(2), params, y).sum()))(params)
    for name, value in params.items():
        step = rng.normal(size=value.shape)
        step = 1e-6 * (step + step.T if "covariance" in name else step)
        low, high = (Dense(params | {name: value + sign * step}, y).log_likelihood for sign in (-1, 1))
        assert (np.asarray(gradient[name]) * step).sum() == pytest.approx((high - low) / 2, rel=1e-3), name


def test_default_fits_follow_level_and_units(rng):
    params, sequences = ragged(rng, [25] * 20)
    model, y = linear_gaussian_ssm(2), np.stack(sequences)
    result = jaxem.fit(model, y)
    assert_monotone(result)
    fitted = jax.tree.map(lambda leaf: np.asarray(leaf, float), result.params)
    assert result.log_likelihood > sum(Dense(params, each).log_likelihood for each in y)
    assert_close(dense_step(fitted, y), fitted, atol=1e-3)
    units = np.array([1e-4, 1, 100])
    moved = jaxem.fit(model, (y * units + [0, 1e3, 1e6]).astype(np.float32))
    assert moved.log_likelihood + 500 * np.log(units).sum() == pytest.approx(float(result.log_likelihood), abs=0.1)

    for column in (y[..., 0] + y[..., 1], np.full(y.shape[:2], 3.0)):
        with pytest.warns(jaxem.FitWarning, match="floor"):
            degenerate = jaxem.fit(model, np.dstack([column, y[..., :2]]).astype(np.float32))
        assert degenerate.status in (jaxem.Status.CONVERGED, jaxem.Status.MAX_STEPS)
        assert degenerate.collapsed.all()
        assert_positive_definite(degenerate.params)


def test_nearly_noiseless_outcomes_reach_their_maximum(rng):
    params = random_system(rng, 2, 3) | {"emission_covariance": 1e-10 * np.eye(3)}
    y = np.stack([simulate(rng, params, 25) for _ in range(20)])
    result = quiet_fit(linear_gaussian_ssm(2), y)
    assert result.log_likelihood > sum(Dense(params, each).log_likelihood for each in y)


def test_integrator_chain_stays_positive_definite(rng):
    y = 1e3 * np.cumsum(np.cumsum(rng.normal(size=60)))[:, None]
    start = {"dynamics": np.eye(4) + np.eye(4, k=1), "emission": np.eye(1, 4)}
    result = quiet_fit(linear_gaussian_ssm(4), y, start, tol=0, max_steps=500)
    assert result.num_steps == 500
    assert_monotone(result)
    assert_positive_definite(result.params)
    fitted = jax.tree.map(lambda leaf: np.asarray(leaf, float), result.params)
    assert result.log_likelihood == pytest.approx(Dense(fitted, y).log_likelihood, abs=0.02)


def test_rounding_that_lingers_in_the_states_is_no_decrease(rng):
    for _ in range(3):
        noise = rng.normal(size=300)
        result = quiet_fit(linear_gaussian_ssm(2), 1.03 ** np.arange(300) + noise)
        assert result.converged
        # The spare state can be the noise, so the outcomes' own is not identified.
        assert result.log_likelihood == pytest.approx(stats.norm.logpdf(noise).sum(), abs=6)
        assert np.linalg.eigvals(np.asarray(result.params["dynamics"])).real.max() == pytest.approx(1.03, abs=2e-5)


def test_a_diffuse_trend_far_from_zero_with_a_singular_noise(rng):
    start = {
        "initial_mean": np.array([1e6, 0]),
        "initial_covariance": 1e6 * np.eye(2),
        "dynamics": np.array([[1.0, 1], [0, 1]]),
        "dynamics_bias": np.zeros(2),
        "dynamics_covariance": np.diag([0, 0.01]),
        "emission": np.array([[1.0, 0], [1, 0]]),
        "emission_bias": np.zeros(2),
        "emission_covariance": np.eye(2),
    }
    y = simulate(rng, start | {"initial_covariance": np.eye(2)}, 50)
    y[1:, 1] = np.nan
    fixed = [name for name in start if name != "dynamics_covariance"]
    result = jaxem.fit(linear_gaussian_ssm(2), y, start, fixed=fixed)
    fitted = np.asarray(result.params["dynamics_covariance"], float)
    assert np.count_nonzero(fitted) == 1
    low, best, high = (Dense(start | {"dynamics_covariance": s * fitted}, y).log_likelihood for s in (0.99, 1, 1.01))
    assert low < best > high
    assert result.log_likelihood == pytest.approx(best, abs=1e-3)


def test_nile(reference):
    table, case = reference("nile")
    start, expected = LOCAL_LEVEL | {"initial_covariance": [[1e7]]}, case["recomputed"]["proper_prior_mean0_var1e7"]
    result = jaxem.fit(linear_gaussian_ssm(1), table["flow"], start, fixed=tuple(start))
    assert result.log_likelihood == pytest.approx(expected["loglik"], abs=1e-3)
    assert result.params["emission_covariance"].item() == pytest.approx(expected["obs_var"], rel=5e-4)
    assert result.params["dynamics_covariance"].item() == pytest.approx(expected["level_var"], rel=5e-4)


def test_nile_with_gaps_and_a_system_of_ones_own(reference):
    def log_joint(params, x, z):
        return jax.scipy.stats.norm.logpdf(x, z[0], jnp.sqrt(params["noise"]))

    table, case = reference("nile")
    flow, expected = table["flow"].to_numpy(float, copy=True), case["recomputed"]["with_gaps"]
    flow[20:40] = flow[60:80] = np.nan
    latent = jaxem.LinearGaussian(lambda params: local_level(params) | {"initial_covariance": 1e12})
    model = jaxem.Model(log_joint, latent, constraints=jaxem.constraints.positive)
    result = jaxem.fit(model, flow, {"level": 1.0, "noise": 1e6})
    assert_close(result.params, {"level": expected["level_var"], "noise": expected["obs_var"]}, rtol=5e-4)


@pytest.mark.exhaustive
def test_the_implicit_derivative_of_a_fit(rng):
    model = state_space(local_level, constraints=jaxem.constraints.positive)
    y = (np.cumsum(rng.normal(size=16)) + 2 * rng.normal(size=16)).astype(np.float32)

    def fit(y):
        return jaxem.fit(model, y, {"level": 1.0, "noise": 1.0}).params

    # Variances scale with the square of the data.
    fitted, slopes = jax.jit(lambda y: jax.jvp(fit, (y,), (y,)))(y)
    assert_close(slopes, jax.tree.map(lambda variance: 2 * variance, fitted), rtol=2e-3)


def test_redundant_dimensions_are_not_counted(rng):
    model, params = linear_gaussian_ssm(2), random_system(rng, 2, 3)
    assert jaxem.num_parameters(model, params) == 29 - 6
    assert jaxem.num_parameters(model, params, fixed="emission") == 23 - 2
    assert jaxem.num_parameters(model, params, fixed=("dynamics_covariance", "dynamics_bias")) == 24 - 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dynamic": 1.0}, "unknown"),
        ({"emission": np.ones((1, 2))}, r"emission has shape \(1, 2\)"),
        ({"emission_inputs": 1.0}, "need inputs"),
    ],
)
def test_a_wrong_system_is_refused(change, message):
    model = state_space(lambda params: local_level(params) | change)
    with pytest.raises(ValueError, match=message):
        jaxem.log_likelihood(model, {"level": 1.0, "noise": 1.0}, np.zeros(5))


@pytest.mark.exhaustive
@pytest.mark.parametrize("missing", [0, 0.3])
def test_standard_errors_against_a_finite_difference_hessian(rng, missing):
    params = random_system(rng, 1, 2) | {"emission": np.array([[1.0], [-2.0]])}
    sequences = np.stack([simulate(rng, params, 40) for _ in range(4)])
    sequences[rng.random(sequences.shape) < missing] = np.nan
    model, fixed = linear_gaussian_ssm(1), ("initial_covariance", "dynamics_covariance", "dynamics_bias")
    fit = jaxem.fit(model, sequences, params, fixed=fixed)
    best = jax.tree.map(lambda leaf: np.asarray(leaf, float), fit.params)
    entries = [(name, index) for name in best if name not in fixed for index in np.ndindex(best[name].shape)]
    entries.remove(("emission_covariance", (0, 1)))

    def log_likelihood(shifts):
        moved = jax.tree.map(np.copy, best)
        for (name, index), shift in zip(entries, shifts, strict=True):
            moved[name][index] += shift
        moved["emission_covariance"][0, 1] = moved["emission_covariance"][1, 0]
        return sum(Dense(moved, y).log_likelihood for y in sequences)

    steps, hessian = 1e-3 * np.eye(len(entries)), np.zeros((len(entries),) * 2)
    for i, j in zip(*np.triu_indices(len(entries)), strict=True):
        corners = [a * b * log_likelihood(a * steps[i] + b * steps[j]) for a in (-1, 1) for b in (-1, 1)]
        hessian[i, j] = hessian[j, i] = sum(corners) / 4e-6
    found = jaxem.standard_errors(model, fit.params, sequences, fixed=fixed)
    expected = np.sqrt(np.diag(np.linalg.inv(-hessian)))
    assert_close(np.array([found[name][index] for name, index in entries]), expected, rtol=2e-3)
