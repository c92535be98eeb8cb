import jax
import numpy as np
import pytest
from scipy import special

import jaxem
from tests import helpers

pytestmark = pytest.mark.usefixtures("unoptimized")

ONE, TWO = (jaxem.models.gaussian_mixture(k, "diag") for k in (1, 2))


def test_criteria_follow_their_formulas(rng):
    x, weights = helpers.blobs(rng, gap=2)[0], rng.integers(3, size=400)
    params = helpers.gaussian_start([[0.0, 0], [2, 2]], "diag")
    scores = helpers.gaussian_scores(params, np.repeat(x, weights, axis=0), "diag")
    deviance, penalty = -2 * special.logsumexp(scores, axis=1).sum(), 9 * np.log(weights.sum())
    entropy = special.entr(special.softmax(scores, axis=1)).sum()
    found = [criterion(TWO, params, x, weights=weights) for criterion in (jaxem.aic, jaxem.bic, jaxem.icl)]
    np.testing.assert_allclose(found, deviance + np.array([18, penalty, penalty + 2 * entropy]), rtol=1e-6)
    np.testing.assert_allclose(jaxem.aic(TWO, params, x, weights=weights, fixed="means"), deviance + 10, rtol=1e-6)


def test_a_sequence_counts_its_steps(rng):
    model, sequences = jaxem.models.hmm(jaxem.families.Poisson(), 2), [rng.poisson(2, (n, 1)) for n in (5, 12)]
    params = {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.2, 0.8]], "rates": [1.0, 3.0]}
    deviance = -2 * jaxem.log_likelihood(model, params, sequences) @ np.array([3.0, 1])
    np.testing.assert_allclose(jaxem.bic(model, params, sequences, weights=[3, 1]), deviance + 5 * np.log(27), 1e-6)


def test_select_takes_the_lowest_sound_fit(rng):
    x = helpers.blobs(rng)[0]
    selection = jaxem.select({"one": ONE, "two": TWO}, x)
    assert (selection.model, selection.best) == (TWO, "two")
    np.testing.assert_allclose(
        selection.scores["one"], 400 * np.log(2 * np.pi * np.e * x.var(0)).sum() + 4 * np.log(400)
    )
    assert selection.scores["two"] == jaxem.bic(TWO, selection.result, x)
    assert str(selection).splitlines()[2].split()[::5] == ["two", "best"]

    x[:200] = 0
    with pytest.warns(jaxem.FitWarning, match="Model 2 was left out: data has 400 rows"):
        selection = jaxem.select([ONE, TWO, jaxem.models.gaussian_mixture(401)], x, "aic")
    assert selection.model == ONE
    assert selection.candidates[1].score < selection.scores[0] < selection.scores[1]
    assert "collapsed" in str(selection)
    with pytest.warns(jaxem.FitWarning, match="collapsed"):
        assert jaxem.select([TWO], x).model == TWO


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "empty"),
        (ONE, {}, "list or a dict"),
        ([ONE], {"criterion": "dic"}, "criterion must be"),
        ([jaxem.models.kmeans(2)], {}, "no likelihood"),
        ([jaxem.models.factor_analysis(1)], {"criterion": "icl"}, "discrete latent"),
        ([ONE, TWO], {"weights": [1.0]}, "weights must have shape"),
        ([ONE, TWO], {"init": [None]}, "one start for each"),
    ],
)
def test_select_refuses(models, options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.select(models, np.zeros((4, 2)), **options)


MEAN = jaxem.Model(
    lambda mean, x, z: -0.5 * (x - mean) ** 2,
    jaxem.Discrete(1),
    statistics=lambda mean, x, z: (1.0, x),
    maximize=lambda mean, stats: stats[1][0] / stats[0][0],
)
ONE_STEP = {"tol": 0, "max_steps": 1}


@pytest.mark.parametrize(("weight", "size"), [(1, 40), (25, 1000), (1 / 40, 40)])
def test_bootstrap_resamples_the_total_of_counts(rng, weight, size):
    x, weights = rng.normal(size=41), np.r_[np.full(40, weight), 0]
    x[40] = 1e6
    means = jaxem.bootstrap(MEAN, 0.0, x, 1000, weights=weights, **ONE_STEP).params
    np.testing.assert_allclose(means.std(), x[:40].std() / np.sqrt(size), rtol=0.08)
    np.testing.assert_array_equal(means[:50], jaxem.bootstrap(MEAN, 0.0, x, 50, weights=weights, **ONE_STEP).params)


def test_bootstrap_keeps_groups_whole(rng):
    levels = rng.normal(size=10)
    x, groups = np.tile(levels, 4), np.tile(list("abcdefghij"), 4)
    means = jaxem.bootstrap(MEAN, 0.0, x, 1000, groups=groups, **ONE_STEP).params
    np.testing.assert_allclose(means.std(), levels.std() / np.sqrt(10), rtol=0.08)
    with pytest.raises(ValueError, match="each of the 10 groups"):
        jaxem.bootstrap(MEAN, 0.0, x, groups=groups, weights=np.ones(40))
    with pytest.raises(ValueError, match="only one group"):
        jaxem.bootstrap(MEAN, 0.0, x, groups=np.zeros(40))


def test_bootstrap_keeps_the_labels_of_components(rng):
    x = helpers.two_normals(rng, gap=8)
    start = helpers.NORMAL_START | {"means": np.array([8.0, 0])}
    results = jaxem.bootstrap(helpers.CLOSED_NORMALS, start, x, 199, key=jax.random.key(1))
    assert results.converged.shape == (199,)
    np.testing.assert_allclose(results.params["means"].std(0), [x[::4].std() / 10, 300**-0.5], rtol=0.2)
