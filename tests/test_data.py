"""Data as people hold it gives the same result as clean floats, and bad input is refused by name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse

import jaxem
from jaxem import Status
from jaxem.padding import extended
from tests import helpers
from tests.helpers import (
    CLOSED_NORMALS,
    NORMAL_START,
    NORMALS,
    assert_close,
    blobs,
    gaussian_start,
    two_normals,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

TWO = jaxem.models.gaussian_mixture(2)
X = blobs(np.random.default_rng(0))[0]
COUNTS = np.round(10 * X + 40)
Y = two_normals(np.random.default_rng(0))


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda x, dtype=dtype: x.astype(dtype) for dtype in ("u1", "i2", "i8", "u8", "f2", ">f8", object)),
        lambda x: jnp.asarray(x, jnp.int32),
        lambda x: x.tolist(),
        lambda x: [tuple(row) for row in x.tolist()],
        list,
        np.asfortranarray,
        sparse.csr_array,
        pd.DataFrame,
        lambda x: pd.DataFrame(x, columns=["a", "a"]).astype("Int64"),
    ],
)
def test_containers_and_types(convert):
    assert_close(jaxem.fit(TWO, convert(COUNTS)).params, jaxem.fit(TWO, COUNTS).params, rtol=0, atol=0)


def test_ways_to_be_missing():
    clean = changed(np.c_[COUNTS[:, 0], COUNTS[:, 1] % 2], ([3, 7], [0, 1]), np.nan)
    frame = pd.DataFrame(clean).astype({0: "Int64", 1: "boolean"})
    nested = [[None if np.isnan(entry) else entry for entry in row] for row in clean.tolist()]
    masked = np.ma.array(np.nan_to_num(clean), mask=np.isnan(clean))
    params = gaussian_start([[40, 0], [100, 1]], variance=50)
    for data in (frame, nested, masked):
        np.testing.assert_array_equal(jaxem.log_likelihood(TWO, params, data), jaxem.log_likelihood(TWO, params, clean))


def test_a_users_integers_stay_integers_and_do_not_wrap():
    model = jaxem.Model(lambda p, x, z: p[x] * (x - 3), jaxem.Discrete(1))
    assert jaxem.log_likelihood(model, [1.0, 2.0], np.array([0, 1], np.uint8)).tolist() == [-3, -4]


def test_float32_data_stays_float32_in_64_bit_mode(x64):
    result = jaxem.fit(NORMALS, Y.astype(np.float32), NORMAL_START)
    assert {leaf.dtype for leaf in (*result.params.values(), result.history)} == {np.dtype("float32")}


TIMESTAMPS = {
    "seconds": 1.7e9 + 30 * X[:, 1],
    "whole seconds": (1.7e9 + 30 * X[:, 1]).astype(np.int64),
    "milliseconds": (1.7e12 + 3e4 * X[:, 1]).astype(np.int64),
    "bursts days apart": 1.7e9 + X[:, 1] + 5e5 * (np.arange(400) >= 200),
}


@pytest.mark.parametrize("kind", TIMESTAMPS)
def test_timestamps_need_64_bits(kind):
    frame = pd.DataFrame({"size": X[:, 0], "time": TIMESTAMPS[kind]})
    with pytest.raises(ValueError, match=r"column 'time'.*float32.*64-bit"):
        jaxem.fit(TWO, frame)
    with jax.enable_x64(True):
        assert jaxem.fit(TWO, frame).converged


def test_large_values_that_float32_can_hold_pass():
    assert jaxem.fit(TWO, np.c_[X[:, 0] + 1e5, 1.7e9 + 1e6 * X[:, 1]]).converged


def start(**changes):
    return {**NORMAL_START, **changes}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": changed(X, (5, 1), np.inf)}, "data has an infinite value.*row 5, column 1"),
        ({"data": changed(X, (5, 1), 1e50)}, "data has an infinite value, or one too large"),
        ({"data": X * 1e25}, "data.*overflow"),
        ({"data": X * 1e-25}, "data.*underflow"),
        ({"data": changed(X, np.s_[:, 1], np.nan)}, "data.*column 1.*missing"),
        ({"data": X[:0]}, "data.*no rows"),
        ({"data": []}, "data.*no rows"),
        ({"data": X[:, :0]}, "data.*no columns"),
        ({"data": X[None]}, r"data must have shape \(N, D\)"),
        ({"data": [[1, 2], [3]]}, "data is ragged"),
        ({"data": X + 1j}, "data must hold real numbers"),
        ({"data": pd.DataFrame({"a": [1, 2], "name": ["1", "x"]})}, "column 'name' holds text"),
        (
            {"data": pd.DataFrame({"day": pd.date_range("2020", periods=3)})},
            "column 'day' must hold real numbers",
        ),
        ({"weights": np.ones(3)}, r"weights must have shape \(400,\)"),
        ({"weights": changed(np.ones(400), 9, -1)}, "weights must not be negative.*row 9"),
        ({"weights": changed(np.ones(400), 9, np.nan)}, "weights must be finite"),
        ({"weights": np.zeros(400)}, "weights are all zero"),
        ({"labels": changed(np.zeros(400), 4, 2)}, "labels must be integers from 0 to 1.*row 4"),
        ({"init": {"means": np.zeros((3, 2))}}, r"init\['means'\] has shape \(3, 2\).*\(2, 2\)"),
        ({"init": {"mean": np.zeros((2, 2))}}, "init names an unknown parameter, 'mean'"),
        ({"init": {"weights": [0.5, 0.6]}}, r"init\['weights'\] must lie on the simplex"),
        ({"init": {"means": [[0, np.nan], [1, 1]]}}, r"init\['means'\] must be finite"),
        ({"init": {"covariances": np.ones((2, 2, 2))}}, r"init\['covariances'\].*positive definite"),
        ({"fixed": ["variances"]}, "fixed names an unknown parameter, 'variances'"),
        ({"fixed": {"means": np.ones(3, bool)}}, r"fixed\['means'\] has shape"),
        ({"max_steps": -1}, "max_steps"),
        ({"max_steps": 10**12}, "max_steps"),
        ({"restarts": 0}, "restarts"),
        ({"tol": -1}, "tol"),
        ({"key": "abc"}, "key"),
        ({"optimizer": optax.adam}, "optimizer"),
        ({"model": "gmm"}, "model"),
        ({"model": jaxem.models.gaussian_mixture(10**9)}, "components"),
    ],
)
def test_bad_input_to_a_built_in(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(**{"model": TWO, "data": X, **arguments})


def with_log_joint(function):
    return dataclasses.replace(CLOSED_NORMALS, log_joint=function)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init": None}, "init is needed"),
        ({"init": start(scales=[1, -1])}, r"init\['scales'\] must be positive"),
        ({"init": start(scales=[1, 0])}, r"init\['scales'\].*boundary"),
        ({"model": NORMALS, "init": start(weights=[1.0])}, r"latent has 2 values.*axis"),
        (
            {"init": {"weights": [0.5, 0.5], "means": [0, 1]}},
            "constraints names an unknown parameter, 'scales'",
        ),
        ({"init": {"weights": [0.5, 0.5], "scales": [1, 1]}}, "lacks 'means'"),
        ({"data": {"a": Y, "b": Y[:5]}}, "same number of rows"),
        ({"data": changed(Y, 7, np.nan)}, "row 7.*holds NaN"),
        ({"data": changed(Y, 7, -np.inf)}, "infinite value.*row 7"),
        (
            {"model": with_log_joint(lambda p, x, z: x * p["means"])},
            r"log_joint must return a scalar.*\(2,\)",
        ),
        ({"model": with_log_joint(lambda p, x, z: None)}, "log_joint must return a scalar"),
        ({"model": with_log_joint(lambda p, x, z: jnp.log(x != Y[3]))}, "impossible under the start.*row 3"),
        (
            {"model": dataclasses.replace(CLOSED_NORMALS, maximize=lambda p, s: {"mu": s["x"]})},
            "maximize names.*'mu'",
        ),
    ],
)
def test_bad_input_to_a_users_model(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(**{"model": CLOSED_NORMALS, "data": Y, "init": NORMAL_START, **arguments})


def test_bad_parameters_for_a_row_function():
    with pytest.raises(ValueError, match=r"params\['covariances'\].*positive definite"):
        jaxem.predict(TWO, gaussian_start([[0, 0], [1, 1]], variance=-1), X)
    with pytest.raises(ValueError, match=r"params\['covariances'\] has shape"):
        jaxem.predict(TWO, gaussian_start([[0], [1]]), X)


def test_under_jit_the_status_says_it():
    fit = jax.jit(lambda x, weights: jaxem.fit(CLOSED_NORMALS, x, NORMAL_START, weights=weights).status)
    ones = np.ones(400)
    assert fit(Y, ones) == Status.CONVERGED
    assert fit(changed(Y, 0, np.inf), ones) == fit(Y, changed(ones, 0, -1)) == Status.NOT_FINITE


def test_folds_compile_nothing_and_are_not_moved_by_their_padding(rng):
    x, model = (
        rng.normal(size=(300, 2)).astype(np.float32) + 6 * (np.arange(300, dtype=np.float32) % 2)[:, None],
        jaxem.models.gaussian_mixture(2),
    )
    jaxem.posterior(model, jaxem.fit(model, x), x)
    with helpers.compilations() as compiled:
        results = [jaxem.fit(model, x[:size]) for size in (270, 271, 299)]
        assert jaxem.posterior(model, results[0], x[:290]).shape == (290, 2)
    assert not compiled
    # An array that is committed to its device is never padded.
    plain = jaxem.fit(model, jax.device_put(x[:270], jax.devices()[0]))
    assert plain.history[0] == pytest.approx(float(results[0].history[0]), rel=1e-5)
    assert plain.log_likelihood == pytest.approx(float(results[0].log_likelihood), rel=1e-5)


def test_a_start_that_takes_no_weights_sees_no_padding(rng):
    x = rng.normal(size=37).astype(np.float32)
    model = jaxem.Model(lambda mean, x, z: -((x - mean) ** 2), jaxem.Discrete(1), init=lambda key, data: data.mean())
    assert jaxem.fit(model, x, max_steps=0).params == pytest.approx(x.mean(), abs=1e-6)


def test_hooks_are_not_misled_by_the_padding():
    x = np.arange(-1.0, 19, dtype=np.float32)
    model = jaxem.Model(
        lambda mean, x, z: -((x - mean) ** 2),
        jaxem.Discrete(1),
        init=lambda key, data, weights: jnp.median(data),
    )
    assert jaxem.fit(model, x, max_steps=0).params == pytest.approx(np.median(x), abs=0.5)
    model = jaxem.Model(
        lambda rate, x, z: jnp.where(x < 0, -jnp.inf, -rate * x),
        jaxem.Discrete(1),
        explain=lambda data: f"{(data < 0).sum()} of {len(data)} rows are negative",
    )
    with pytest.raises(ValueError, match=r"^1 of 20 rows"):
        jaxem.predict(model, 1.0, x)


def test_sample_takes_integers_and_keeps_none_of_the_arrays_it_is_given():
    model = jaxem.models.mixture(jaxem.families.LinearRegression(), 1)
    line = {"weights": [1], "coefficients": [[2]], "intercepts": [1], "variances": [1]}
    for _ in range(3):
        # JAX reads such an aligned array in place.
        given = extended(np.ones((1, 1), np.float32), 100_000)
        data, _ = jaxem.sample(model, line, 0, given=given)
        given[:] = 7
        assert np.all(np.asarray(data["x"]) == 1)
    assert_close([np.mean(data["y"]), np.std(data["y"])], [3, 1], atol=0.02)
    with pytest.raises(ValueError, match="given holds no array"):
        jaxem.sample(model, line, 0, given={})
