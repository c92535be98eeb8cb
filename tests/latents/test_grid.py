"""The grid that all rows share, against float64, and its retreat to the adaptive rule."""

import jax
import numpy as np
import pytest
from scipy import special

import jaxem
from jaxem.engine import expectation, intake, surrogate
from tests.latents import real_models as real

pytestmark = pytest.mark.usefixtures("unoptimized")

MODEL = jaxem.Model(real.two_parameter_logistic, jaxem.Quadrature(15))


@jax.jit
def e_step(problem, params):
    found = expectation.expect(problem, params)
    return found.belief.state[2], found.objective, surrogate.q_gradient(problem, params, found)


@pytest.mark.parametrize("outlier", [False, True])
def test_evidence_and_gradient(rng, outlier):
    slopes, places = rng.uniform(0.5, 1.5, 32), rng.normal(size=32)
    x = (rng.random((1024, 32)) < special.expit(slopes * (rng.normal(size=(1024, 1)) - places))).astype(float)
    weights = rng.integers(3, size=1024).astype(float)
    if outlier:
        # This row's posterior lies beyond the grid, and the sample that places the grid skips it.
        x[1], weights[1] = 1.4, 1
    taken = intake.take_in(MODEL, {"discrimination": slopes, "difficulty": places}, x, weights=weights)
    on_grid, evidence, gradient = e_step(taken.problem, taken.params)

    grid = np.linspace(-8, 24, 1601)
    logits = slopes * (grid[:, None] - places)
    joint = x @ logits.T - np.logaddexp(0, logits).sum(1) - grid**2 / 2 - np.log(2 * np.pi) / 2
    residuals = special.softmax(joint, axis=1) @ special.expit(logits) - x
    assert on_grid != outlier
    np.testing.assert_allclose(evidence, weights @ real.on_grid(joint, grid)[0], rtol=1e-6)
    np.testing.assert_allclose(gradient["difficulty"], weights @ residuals * slopes / weights.sum(), atol=2e-6)
