"""The rows-last layout computes what `jax.vmap` computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import linalg, stats

from jaxem import lanes
from tests.helpers import assert_close


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

FUNCTIONS = {
    "normal": lambda p, x, z: stats.norm.logpdf(x["real"], p["m"][z], p["s"][z]).sum(),
    "t": lambda p, x, z: stats.t.logpdf(x["real"], 3 + p["s"][z, 0], p["m"][z]).sum(),
    "poisson": lambda p, x, z: stats.poisson.logpmf(x["count"], p["s"][z]).sum(),
    "mvn": lambda p, x, z: stats.multivariate_normal.logpdf(x["real"], p["m"][z], p["c"] @ p["c"].T),
    "solve": lambda p, x, z: (linalg.solve_triangular(p["c"], x["real"] - p["m"][z], lower=True) ** 2).sum(),
    "lookup": lambda p, x, z: p["m"][z, x["count"][0]] + p["s"][z, x["count"]].sum() / (1 + x["count"][1] // 2),
    "network": lambda p, x, z: jax.nn.log_softmax(jax.nn.relu(p["c"] @ x["real"]) * p["m"][z])[x["count"][0]],
    "masked": lambda p, x, z: jnp.where(x["count"] > z, x["real"] / p["s"][z], p["m"][0, 0]).sum(),
    "outer": lambda p, x, z: ((x["real"][:, None] - p["c"]) ** 2 * x["real"][None] ** 2).sum() + x["real"] @ x["real"],
    "branch": lambda p, x, z: jax.lax.cond(x["count"][0] > 1, lambda: p["m"][z] @ x["real"], lambda: p["s"][z, 0]),
    "custom": lambda p, x, z: doubled_gradient(x["real"] * p["m"][z]).sum(),
    "constant": lambda p, x, z: p["m"][z].sum(),
    "data": lambda p, x, z: x["real"][0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, rng):
    params = {
        "m": rng.normal(size=(3, 4)),
        "s": 1 + rng.random((3, 4)),
        "c": np.eye(4) + 0.3 * rng.random((4, 4)),
    }
    x = {"real": jnp.asarray(rng.normal(size=(32, 4))), "count": jnp.asarray(rng.integers(4, size=(32, 4)))}
    function, weights = FUNCTIONS[name], rng.normal(size=(3, 32))

    def run(over_rows):
        def total(params):
            table = jax.vmap(lambda z: over_rows(params, z))(jnp.arange(3))
            return (weights * table).sum(), table

        return jax.jit(jax.grad(total, has_aux=True))(params)

    expected = run(lambda p, z: jax.vmap(function, (None, 0, None))(p, x, z))
    assert_close(run(lambda p, z: lanes.over_rows(function, p, x, z, for_gradient=True)), expected, atol=1e-4)
