"""The default ascent, when its estimate of the curvature is far off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from jaxem.engine import ascent
from jaxem.engine.coordinates import Chart, make_space

pytestmark = pytest.mark.usefixtures("unoptimized")


@jax.jit
def scale_after_climb(variance, information):
    """Fit a normal's scale from 2, along with a mean that has almost no weight and is all but at its best."""
    model = jaxem.Model(lambda *_: 0.0, jaxem.Discrete(1), constraints={"scale": jaxem.constraints.positive})
    start = {"mean": jnp.zeros(()), "scale": jnp.full((), 2.0)}
    chart = Chart(make_space(model, start, ()), start, jnp.float32)

    def q(position):
        return -1e-20 * (position[0] - 1) ** 2 / 2 - position[1] - variance * jnp.exp(-2 * position[1]) / 2

    def gain(position):
        return q(position) - q(chart.origin)

    hill = ascent.Hill(jax.value_and_grad(gain), gain, jax.grad(gain), chart, information, jnp.array(1e-6))
    return chart.params(ascent.climb(hill, 1e-2).position)["scale"]


def test_an_outlier_does_not_freeze_a_scale():
    """Among 4000 rows, its squared score makes the step in the log scale too short to represent."""
    assert scale_after_climb(4e5, np.array([1e-20, 4000 * 1e10])) > 3


def test_a_wild_step_in_one_coordinate_does_not_stop_another():
    assert scale_after_climb(0.01, np.array([1e-36, 1.0])) < 1
