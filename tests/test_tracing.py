import jax
import jax.numpy as jnp
import numpy as np

from jaxem.tracing import differentiated_as


def test_a_twin_may_leave_the_mapped_axis_elsewhere():
    def doubled(x):
        return differentiated_as(2 * x, jax.lax.map(lambda row: 2 * row, x)).ravel()

    x = jnp.arange(18.0).reshape(2, 3, 3)
    for found in jax.jvp(jax.jit(jax.vmap(doubled)), (x,), (x,)):
        np.testing.assert_array_equal(found, 2 * x.reshape(2, 9))
