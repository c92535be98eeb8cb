"""Both derivatives of a fit of every built-in, in float32, against finite differences in float64."""

import itertools

import jax
import numpy as np
import pytest

import jaxem
from tests.families.cases import CASES
from tests.helpers import assert_derivatives, blobs, sampled

pytestmark = pytest.mark.filterwarnings("ignore::jaxem.FitWarning")

WAYS = {"implicit": {}, "steps": {"tol": 0, "max_steps": 2}}
ALWAYS = [
    *((name, "implicit") for name in ("poisson",)),
    *((name, "steps") for name in ("gaussian_tied", "categorical")),
]
COUNTS = {
    "poisson",
    "negative_binomial",
    "bernoulli",
    "binomial",
    "categorical",
    "multinomial",
    "logistic_regression",
    "product",
}


def score(result):
    return sum(jax.numpy.log1p(leaf**2).sum() for leaf in result.params.values()) + 0.01 * result.log_likelihood


@pytest.mark.parametrize("pair", sampled(itertools.product(CASES, WAYS), ALWAYS), ids="-".join)
def test_mixtures(pair, rng):
    name, case, options = pair[0], CASES[pair[0]], WAYS[pair[1]]
    # On fewer rows, one logistic component separates its own and has no maximum.
    size = 3000 if name == "logistic_regression" else 300
    data = case.data(size, np.float64)

    def loss(inputs):
        weights, stretch = inputs
        rows = jax.tree.map(lambda leaf: leaf.astype(weights.dtype), data)
        if name not in COUNTS:
            rows = jax.tree.map(lambda leaf: (leaf.T * (stretch if leaf.ndim == 1 else stretch[None])).T, rows)
        return score(jaxem.fit(case.model(), rows, case.params(), weights=weights, **options))

    assert_derivatives(loss, (0.5 + rng.random(size), np.ones(size)))


@pytest.mark.parametrize(
    "pair", sampled(itertools.product(["hard", "soft"], WAYS), [("hard", "implicit"), ("soft", "steps")]), ids="-".join
)
def test_kmeans(pair, rng):
    soft, options = pair[0] == "soft", WAYS[pair[1]]

    def loss(inputs):
        x, temperature = inputs
        start = {"temperature": temperature} if soft else None
        return score(jaxem.fit(jaxem.models.kmeans(2, soft=soft), x, start, **options))

    assert_derivatives(loss, (blobs(rng, 100, gap=3)[0], np.array(2.0)))


@pytest.mark.exhaustive
def test_a_dispersion_at_its_limit_gives_the_poisson_derivative(rng):
    x = np.r_[rng.binomial(6, 0.5, 100), rng.binomial(60, 0.5, 100)].astype(np.float32)
    model = CASES["negative_binomial"].model()
    gradient = jax.grad(lambda w: jaxem.fit(model, x, weights=w).params["means"].sum())(np.ones(200, np.float32))
    np.testing.assert_allclose(gradient, (x - np.repeat([x[:100].mean(), x[100:].mean()], 100)) / 100, atol=1e-3)
