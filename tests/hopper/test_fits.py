"""Fits that take the fused pass, against float64. Without the card, plain JAX stands in for the three kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxem
from benchmarks.accelerator.works import Work
from jaxem import hopper
from jaxem.engine import fusing
from jaxem.hopper import kernels
from tests.hopper import ON_CARD


@pytest.mark.skipif(ON_CARD, reason="this card can run them")
def test_the_kernels_are_off_unless_asked_for_and_then_need_the_card(monkeypatch):
    monkeypatch.delenv("JAXEM_HOPPER_KERNELS", raising=False)
    assert not hopper.is_enabled()
    monkeypatch.setenv("JAXEM_HOPPER_KERNELS", "1")
    with pytest.raises(ValueError, match="JAXEM_HOPPER_KERNELS needs a GPU"):
        hopper.is_enabled()


def by_group(table, slopes):
    joined = [high.astype("f") + low.astype("f") for high, low in (table, slopes.halves)]
    scores = joined[0] @ joined[1] * slopes.scales[None] + slopes.constants[None]
    return scores.reshape(len(scores), -1, kernels.group_size(scores.shape[1]))


def exponentiate(table, slopes):
    scores = by_group(table, slopes)
    powers = jnp.exp(scores - scores.max(2, keepdims=True))
    return scores.max(2).T, powers.sum(2).T, powers.reshape(len(scores), -1)


def choose(table, slopes):
    return by_group(table, slopes).max(2).T, by_group(table, slopes).argmax(2).T


def accumulate(table, powers, factors):
    weights = powers.T * jnp.repeat(factors, powers.shape[1] // len(factors), 0)
    return weights.sum(1), weights @ (table[0].astype("f") + table[1].astype("f"))


@pytest.fixture(scope="module")
def _card():
    with pytest.MonkeyPatch.context() as patch:
        jax.clear_caches()
        patch.setenv("JAXEM_HOPPER_KERNELS", "1")
        if not ON_CARD:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(hopper, "is_enabled", lambda: True)
            patch.setattr(lax, "platform_dependent", lambda *args, default, cuda=None, **_: (cuda or default)(*args))
            for stand_in in exponentiate, choose, accumulate:
                patch.setattr(kernels, stand_in.__name__, stand_in)
        yield


@pytest.fixture
def verdicts(_card, monkeypatch):
    """Whether each fused pass was accurate."""
    found, fused_sums = [], fusing.fused_sums

    def noted(*args):
        sums = fused_sums(*args)
        jax.debug.callback(lambda accurate: found.append(bool(accurate)), sums[2])
        return sums

    monkeypatch.setattr(fusing, "fused_sums", noted)
    jax.clear_caches()
    return found


def textbook(work, start, x, weights):
    """Return the means after one step, in float64."""
    x, means = x.astype(float), start["means"].astype(float)
    distances = (x**2).sum(1)[:, None] - 2 * x @ means.T + (means**2).sum(1)
    distances -= distances.min(1, keepdims=True)
    shares = distances == 0 if work.kind == "k-means" else np.exp(-distances / 4)
    shares = shares / shares.sum(1, keepdims=True) * weights[:, None]
    return shares.T @ x / shares.sum(0)[:, None]


@pytest.mark.parametrize(
    "work",
    [
        Work("spherical", 33_001, 20, 140),
        Work("k-means", 33_001, 20, 70),
        pytest.param(Work("diag", 33_001, 20, 40), marks=pytest.mark.exhaustive),
        pytest.param(Work("full", 33_001, 6, 40), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_step_with_weights_and_then_an_outlier(work, verdicts, rng):
    (x, start), weights = work.simulate(), rng.integers(3, size=work.n).astype(np.float32)
    for outlier, accurate in (0, True), (1e9, False):
        x[0, 0], weights[0] = outlier, 0
        verdicts.clear()
        means = jaxem.step(work.model(), start, x, weights=weights)["means"]
        np.testing.assert_allclose(means, textbook(work, start, x[1:], weights[1:]), atol=2e-5)
        jax.effects_barrier()
        assert verdicts == [accurate]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("_card")
def test_derivatives_and_vmap(rng):
    work = Work("spherical", 33_001, 20, 40)
    (x, start), ones = work.simulate(), np.ones(work.n)
    direction = rng.normal(size=x.shape).astype(np.float32)

    def means(x):
        return jaxem.step(work.model(), start, x)["means"]

    ends = [textbook(work, start, x.astype(float) + step * direction.astype(float), ones) for step in (-1e-5, 1e-5)]
    np.testing.assert_allclose(jax.jvp(means, (x,), (direction,))[1], (ends[1] - ends[0]) / 2e-5, atol=1e-4)
    expected = [textbook(work, start, each, ones) for each in (x, x + direction)]
    np.testing.assert_allclose(jax.jit(jax.vmap(means))(np.stack([x, x + direction])), expected, atol=2e-5)
