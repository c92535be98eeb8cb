"""The default ascent, when its estimate of the curvature is far off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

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

    hill = ascent.Hill(jax.value_and_grad(gain), gain, jax.grad(gain), chart, lambda _: information, jnp.array(1e-6))
    return chart.params(ascent.climb(hill, 1e-2).position)["scale"]


def test_an_outlier_does_not_freeze_a_scale():
    """Among 4000 rows, its squared score makes the step in the log scale too short to represent."""
    assert scale_after_climb(4e5, np.array([1e-20, 4000 * 1e10])) > 3


def test_a_wild_step_in_one_coordinate_does_not_stop_another():
    assert scale_after_climb(0.01, np.array([1e-36, 1.0])) < 1


def two_normals(params, x, z):
    return jnp.log(params["weights"][z]) + norm.logpdf(x, params["means"][z], params["scales"][z])


CONSTRAINTS = {"weights": jaxem.constraints.simplex, "scales": jaxem.constraints.positive}
GENERAL = jaxem.Model(two_normals, jaxem.Discrete(2), constraints=CONSTRAINTS, automatic=False)


@pytest.mark.parametrize(("count", "size"), [(3, 1e3), (20, 1e3), (3, 1e6), (20, 1e6), (20, 1e8)])
def test_a_step_among_outliers_is_that_of_em(count, size, rng):
    x = np.r_[size * rng.normal(size=count), rng.normal(size=2000 - count) + 5 * (np.arange(2000 - count) % 2)]
    start = {"weights": np.array([0.5, 0.5]), "means": np.array([-1.0, 4.0]), "scales": np.array([1.5, 2.0])}
    shares = special.softmax(stats.norm.logpdf(x[:, None], start["means"], start["scales"]), 1)
    means = x @ shares / shares.sum(0)
    scales = np.sqrt((shares * (x[:, None] - means) ** 2).sum(0) / shares.sum(0))
    found = jaxem.step(GENERAL, start, x)
    np.testing.assert_allclose(found["scales"], scales, rtol=0.01)
    np.testing.assert_allclose((found["means"] - means) / scales, 0, atol=0.01)
    np.testing.assert_allclose(found["weights"], shares.mean(0), atol=2e-3)


@pytest.mark.parametrize("error", [1e-2, 3e-3, 1e-3, 3e-4, 1e-4])
def test_a_component_on_one_outlier_goes_on_shrinking(error, rng):
    """Its one small score makes the step in its mean far too long. To stand still would pass for convergence."""
    start = {"weights": np.array([0.9995, 0.0005]), "means": np.array([0, 1e6 + error * 1e4]), "scales": [1.0, 1e4]}
    assert jaxem.step(GENERAL, start, np.r_[1e6, rng.normal(size=1999)])["scales"][1] < 5e3
