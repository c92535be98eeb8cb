"""The kernels against float64: on the card if there is one, and otherwise in Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxem.form import Linear
from tests.hopper import ON_CARD

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need a newer Pallas")

# Ragged rows; one group and several; features in one strip and two, of each depth.
SHAPES = [(300, 40, 20), (700, 190, 130), (129, 161, 64)]


@pytest.fixture
def blocks(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxem.hopper import blocks, kernels

    # Few programs make each go round its buffers several times.
    monkeypatch.setattr(kernels, "_PROCESSORS", 2)
    if ON_CARD:
        yield blocks
        return

    def product(left, right):
        return sum(left[i][...].astype("f") @ right[j][...].astype("f") for i, j in [(1, 0), (0, 1), (0, 0)])

    # The interpreter knows neither of registers nor of operands in them.
    monkeypatch.setattr(plgpu, "set_max_registers", lambda *args, **kwargs: None)
    monkeypatch.setattr(kernels, "product", product)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(out_of_bounds_reads="uninitialized")):
        yield blocks


def linear(natural):
    return Linear(None, natural, 0.0, lambda x: jnp.concatenate([jnp.ones_like(x[:1]), x]))


def problem(rng, n, d, k):
    scales = 10.0 ** rng.uniform(-6, 6, d)
    x = (rng.normal(size=(n, d)) * scales).astype(np.float32)
    natural = (rng.normal(size=(k, 1 + d)) * np.r_[1, 3 / scales / d**0.5]).astype(np.float32)
    return x, natural, np.c_[np.ones(n), x]


@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_evidence_and_sums(blocks, rng, n, d, k):
    (x, natural, table), weights = problem(rng, n, d, k), rng.integers(3, size=n).astype(np.float32) * 1e7
    natural[1, 0] -= 35
    evidence, sums = jax.jit(lambda x: blocks.softly(blocks.split(linear(natural), x), weights))(x)
    scores = natural @ table.T
    np.testing.assert_allclose(evidence, special.logsumexp(scores, 0), atol=1e-5)
    responsibilities = special.softmax(scores, 0) * weights
    errors = (np.asarray(sums) - responsibilities @ table) / (responsibilities @ np.abs(table))
    assert np.abs(errors).max() < 1e-5


@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_choices_with_a_tie(blocks, rng, n, d, k):
    x, natural, table = problem(rng, n, d, k)
    natural[3, 0] = 3
    expected = (natural[:-1] @ table.T).argmax(0)
    natural[-1] = natural[3]
    assert (expected == 3).any()
    np.testing.assert_array_equal(jax.jit(lambda x: blocks.choices(blocks.split(linear(natural), x)))(x), expected)


@pytest.mark.parametrize("double", [False, True])
def test_the_kernels_lower_for_the_card(double, rng):
    from jaxem.hopper import blocks

    def both(x, natural):
        operands = blocks.split(linear(natural), x)
        return blocks.softly(operands, x[:, 0]), blocks.choices(operands)

    with jax.enable_x64(double):
        lowered = jax.jit(both).trace(*problem(rng, *SHAPES[1])[:2]).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == 3
