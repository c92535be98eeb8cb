"""The programs of an eager fit are compiled side by side, and each only once."""

import threading

import jax
import numpy as np
import pytest

import jaxem
from tests.helpers import compilations

pytestmark = pytest.mark.usefixtures("unoptimized")


def shifted_normal(threads):
    """A model that no other test has compiled, and that notes where it is traced."""

    def log_joint(params, x, z):
        threads.add(threading.current_thread())
        return -0.5 * (x - params[z]) ** 2

    return jaxem.Model(
        log_joint,
        jaxem.Discrete(1),
        statistics=lambda params, x, z: (1.0, x),
        maximize=lambda params, stats: stats[1] / stats[0],
        automatic=False,
    )


@pytest.mark.parametrize(("double", "placed"), [(False, False), (True, False), (False, True)])
def test_each_program_is_compiled_once_under_the_settings_of_the_caller(double, placed, rng):
    threads, x = set(), rng.normal(size=40)
    with jax.enable_x64(double), compilations() as names:
        data = jax.device_put(x, jax.devices()[0]) if placed else x
        result = jaxem.fit(shifted_normal(threads), data, np.zeros(1), tol=0, max_steps=300)
    assert [names.count(f"jit({name})") for name in ("_begin", "_proceed", "_conclude")] == [1, 1, 1]
    assert threads == {threading.current_thread()}
    np.testing.assert_allclose(result.params, [x.mean()], atol=1e-14 if double else 1e-6)


def test_an_eager_derivative_in_a_value_that_the_model_closes_over(rng):
    x = rng.normal(3, size=40)

    def estimate(scale):
        model = jaxem.Model(
            lambda params, x, z: -0.5 * (x - scale * params[z]) ** 2,
            jaxem.Discrete(1),
            statistics=lambda params, x, z: (1.0, x),
            maximize=lambda params, stats: stats[1] / stats[0] / scale,
            automatic=False,
        )
        return jaxem.fit(model, x, np.zeros(1), tol=0, max_steps=2).params[0]

    np.testing.assert_allclose(jax.grad(estimate)(2.0), -x.mean() / 4, rtol=1e-5)
