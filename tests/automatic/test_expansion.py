"""An expansion against the function that it came from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

from jaxem.automatic import Expansion, expand
from tests.automatic.cases import CASES, DATA, PARAMS, D, K, N, normal
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("unoptimized")


def expansion_of(function, params=PARAMS, data=DATA):
    params, row = jax.eval_shape(lambda: jax.tree.map(jnp.asarray, (params, jax.tree.map(lambda x: x[0], data))))
    return expand(function, params, row, jnp.result_type(float))


def expanded_scores(expansion, params, data):
    centres = expansion.centres(data)
    return (
        expansion.natural(params, jnp.arange(K), centres) @ expansion.features(data, centres)
        + expansion.base(data)[None]
    )


def direct_scores(function, params, data):
    return jax.vmap(jax.vmap(function, (None, 0, None)), (None, None, 0))(params, data, jnp.arange(K))


def compare(function, params=PARAMS, data=DATA, tolerance=3e-5):
    """Compare the values, and the gradients of a weighted sum of the finite ones."""
    expansion = expansion_of(function, params, data)
    assert isinstance(expansion, Expansion), expansion
    weights = np.random.default_rng(0).random((K, N))

    def outcome(scores, params):
        values, pull_back = jax.vjp(scores, params)
        return jnp.maximum(values, -1e20), pull_back(jnp.where(values > -1e20, weights, 0))

    @jax.jit
    def both(params, data):
        return (
            outcome(lambda params: expanded_scores(expansion, params, data), params),
            outcome(lambda params: direct_scores(function, params, data), params),
        )

    for actual, desired in zip(*map(jax.tree.leaves, jax.device_get(both(params, data))), strict=True):
        assert_close(actual, desired, tolerance, tolerance * (1 + np.abs(desired[desired > -1e19]).max()))
    return expansion


@pytest.mark.parametrize("name", CASES)
def test_what_people_write(name):
    assert compare(CASES[name].function).size <= CASES[name].features


def random_function(rng):
    """Return a random expression of vectors (D,), of degree at most 4 in the data."""

    def choose(options):
        return options[rng.integers(len(options))]

    def of_params():
        name, change = choose(["means", "scales", "probs"]), choose([jnp.tanh, jnp.cos, jnp.exp, jnp.negative])
        return lambda p, x, z: change(p[name][z])

    def of_data():
        name, change = choose(["real", "unit", "counts", "flags"]), choose([jnp.sin, jnp.abs, jnp.flip])
        return lambda p, x, z: change(x[name].astype(float))

    def build(depth, degree):
        if degree == 0 or depth == 0:
            return of_data() if degree and rng.random() < 0.6 else of_params()
        a, b, c = build(depth - 1, degree), build(depth - 1, degree), of_params()
        half, other, order = build(depth - 1, degree // 2), build(depth - 1, degree // 2), rng.integers(D, size=D)
        return choose(
            [
                lambda *v: a(*v) + b(*v),
                lambda *v: a(*v) - 0.3 * b(*v),
                lambda *v: half(*v) * other(*v) + a(*v),
                lambda *v: (half(*v) - c(*v)) ** 2,
                lambda *v: a(*v) / (2 + c(*v) ** 2),
                lambda *v: a(*v)[order] + jnp.roll(b(*v), 1),
                lambda *v: jnp.cumsum(a(*v)).at[1].set(b(*v).mean()),
                lambda *v: jnp.pad(jnp.diff(a(*v)), (1, 0), constant_values=0.5),
                lambda *v: jnp.outer(half(*v), c(*v)).T @ other(*v),
                lambda p, x, z: p["covariances"][z] @ a(p, x, z),
                lambda p, x, z: jnp.where(x["real"] > 0, a(p, x, z), b(p, x, z)),
                lambda p, x, z: jnp.where((z == 1) | x["flags"], a(p, x, z), b(p, x, z)),
                lambda p, x, z: jnp.stack([a(p, x, z), b(p, x, z), c(p, x, z)])[z],
                lambda p, x, z: a(p, x, z) + jnp.sqrt(p["table"][z, 0][x["codes"]] + 1),
                lambda p, x, z: a(p, x, z) * jnp.log(x["positive"] / p["scales"][z]),
            ]
        )

    expression = build(3, 2)
    return lambda p, x, z: expression(p, x, z).sum()


@pytest.mark.parametrize("seed", range(8))
def test_random_expressions(seed):
    compare(random_function(np.random.default_rng(seed)))


def test_float64(x64):
    compare(CASES["sum of kinds"].function, tolerance=1e-12)


@pytest.mark.parametrize("name", ["normal", "full", "autoregression"])
def test_an_offset_does_not_cancel(name):
    compare(CASES[name].function, PARAMS | {"means": PARAMS["means"] + 1e4}, DATA | {"real": DATA["real"] + 1e4})


@pytest.mark.parametrize("shape", [(300,), (20, 20)])
def test_indices_of_a_narrow_type(shape):
    def function(table, x, z):
        return jax.lax.dynamic_slice(table[z], list(x), [1] * len(shape)).sum()

    rng = np.random.default_rng(0)
    compare(function, rng.normal(size=(K, *shape)), rng.integers(min(*shape, 256), size=(N, len(shape)), dtype="u1"))


def test_no_exposure_and_no_count_is_possible():
    function, data = CASES["exposure"].function, DATA | {"positive": DATA["positive"] * (np.arange(N) > 1)[:, None]}
    data["counts"] = np.r_[np.zeros((1, D)), DATA["counts"][1:] + 1]
    actual, desired = jax.jit(
        lambda *v: (expanded_scores(expansion_of(function, *v), *v), direct_scores(function, *v))
    )(PARAMS, data)
    assert np.isfinite(desired[:, :2]).tolist() == [[True, False]] * K
    assert_close(actual, desired)


def test_closed_over_tracers_keep_their_derivatives():
    def total(scores, shift):
        def function(p, x, z):
            return shift * normal(p, jnp.sin(shift * x["real"]), z).sum()

        return scores(function).sum()

    params, data = jax.tree.map(jnp.asarray, (PARAMS, DATA))
    actual = jax.jit(jax.grad(lambda s: total(lambda f: expanded_scores(expansion_of(f), params, data), s)))(1.3)
    assert_close(actual, jax.jit(jax.grad(lambda s: total(lambda f: direct_scores(f, params, data), s)))(1.3))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("poisson", {"counts": DATA["counts"] - 1}),
        ("poisson", {"scales": PARAMS["scales"] * (np.arange(D) > 0)}),
        ("binomial", {"probs": PARAMS["probs"].round()}),
        ("gamma", {"positive": DATA["positive"] - 1}),
        ("beta", {"shapes": PARAMS["shapes"] - 3}),
        ("categorical", {"codes": 2 * DATA["codes"] - 3}),
        ("normal", {"real": DATA["gappy"]}),
        ("log rates", {"means": PARAMS["means"] - 88, "positive": 1e37 * DATA["positive"]}),
    ],
)
def test_off_the_support_a_value_is_right_or_not_finite(name, changes):
    params, data = ({key: changes.get(key, value) for key, value in tree.items()} for tree in (PARAMS, DATA))
    function = CASES[name].function
    actual, desired = jax.jit(lambda *v: (expanded_scores(expansion_of(function), *v), direct_scores(function, *v)))(
        params, data
    )
    finite = np.isfinite(actual)
    assert not finite.all()
    assert_close(np.asarray(actual)[finite], np.asarray(desired)[finite])


@jax.custom_jvp
def xlogy(x, y):
    return x * jnp.log(y)


xlogy.defjvps(None, lambda dot, result, x, y: 2 * dot * x / y)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda p, x, z: stats.t.logpdf(x["y"], 3, p["means"][z, 0]), "log1p at .*test_expansion.py"),
        (lambda p, x, z: stats.laplace.logpdf(x["y"], p["means"][z, 0]), "abs"),
        (lambda p, x, z: stats.expon.logpdf(x["y"], p["means"][z, 0]), "lt"),
        (lambda p, x, z: jnp.exp(x["real"] @ p["means"][z]), "exp"),
        (lambda p, x, z: x["y"] / (x["y"] + p["means"][z, 0]), "div"),
        (lambda p, x, z: jnp.log(stats.norm.pdf(x["y"], p["means"][z, 0])), "exp"),
        (lambda p, x, z: jax.lax.stop_gradient(x["y"] * p["means"][z, 0]), "stop_gradient"),
        (lambda p, x, z: xlogy(x["y"], p["scales"][z, 0]), "xlogy, which has a custom derivative"),
        (lambda p, x, z: (x["y"] * p["means"][z, 0]).astype(int) * 1.0, "type int32"),
        (lambda p, x, z: (x["y"] * p["means"][z, 0]).astype(jnp.bfloat16) * 1.0, "type bfloat16"),
        (lambda p, x, z: jnp.resize(p["means"][z], 5000)[x["codes"][0]], "picks among more than"),
        (lambda p, x, z: jax.debug.print("{}", z) or x["y"], "side effect"),
    ],
)
def test_an_obstacle_is_named(function, cause):
    with pytest.raises(ValueError, match=cause):
        raise ValueError(expansion_of(function))


def test_one_sided_custom_derivatives_are_kept():
    def function(p, x, z):
        return x["y"] * xlogy(p["means"][z, 0], p["scales"][z, 0]) * jax.lax.stop_gradient(p["probs"][z, 0])

    compare(function)
