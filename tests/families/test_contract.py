"""What every family must do. Maxima are judged by SciPy's densities, in float64.

Compilation is nearly all the cost, so tests share shapes and which arguments they pass.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxem
from jaxem.latents.discrete import Posterior
from jaxem.rows import Survey
from tests.families.cases import CASES, MOST_ROWS
from tests.helpers import sampled

CLOSED_FORMS = [name for name, case in CASES.items() if case.family.remainder is None]


# One family for each kind of kernel and M-step has its fits tested in every run.
FITTED = pytest.mark.parametrize(
    "case",
    sampled(CASES, ["gaussian_full", "student_t", "poisson", "categorical", "gamma", "logistic_regression", "product"]),
    indirect=True,
)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def rows(data, index):
    return jax.tree.map(lambda leaf: leaf[index], data)


def shifted(case, dtype=np.float32):
    """Return valid parameters well away from the truth: each component a fifth of the way to the other."""
    return {
        name: 1.3 * value if name == "covariances" else (0.8 * value + 0.2 * value[::-1]).astype(dtype)
        for name, value in case.params(dtype).items()
    }


def steepest_slope(case, function, params, names):
    """Return the largest derivative of a function of the parameters along random moves of each one named."""
    params, rng, slopes = (
        jax.tree.map(lambda leaf: np.array(leaf, float), params),
        np.random.default_rng(0),
        [0.0],
    )
    for name in [*names] * 3:
        value, constraint = params[name], case.model().constraints.get(name)
        move = value * rng.normal(size=value.shape)
        if constraint is jaxem.constraints.simplex:
            move -= value * move.sum(-1, keepdims=True)
        if constraint is jaxem.constraints.positive_definite:
            move = (move + move.mT) / 2
        up, down = (function({**params, name: value + step * move}) for step in (1e-5, -1e-5))
        slopes.append(abs(up - down) / 2e-5)
    return np.max(slopes)


def test_density_and_both_paths_match_scipy(case):
    model, params, data = case.model(), case.params(), case.data(MOST_ROWS, missing=0.15)
    general = jaxem.Model(model.log_joint, model.latent, constraints=model.constraints, automatic=False)
    expected = special.logsumexp(case.log_joints(params, data), axis=1)
    np.testing.assert_allclose(jaxem.log_likelihood(model, params, data), expected, rtol=2e-6, atol=2e-5)
    few = jaxem.log_likelihood(general, params, rows(data, slice(200)))
    np.testing.assert_allclose(few, expected[:200], rtol=2e-6, atol=2e-5)


def test_parameter_count(case):
    assert jaxem.num_parameters(case.model(), case.params()) == case.dimensions + 1


@FITTED
def test_recovers_its_own_samples_from_its_own_start(case):
    data, truth = case.data(MOST_ROWS), case.params()
    result = case.fit(data)

    def mean_log_likelihood(params):
        return special.logsumexp(case.log_joints(params, data), axis=1).mean()

    assert result.converged
    np.testing.assert_allclose(result.log_likelihood / MOST_ROWS, mean_log_likelihood(result.params), rtol=2e-6)
    assert steepest_slope(case, mean_log_likelihood, result.params, truth) < 1e-3
    # Twice the gain over the truth is chi-squared. A wrong sampler makes it far larger.
    gain = 2 * MOST_ROWS * (mean_log_likelihood(result.params) - mean_log_likelihood(truth))
    assert 0 < gain < special.chdtri(case.dimensions + 1, 1e-4)


@FITTED
def test_weight_equals_repetition(case, rng):
    counts = rng.multinomial(MOST_ROWS, np.full(4000, 1 / 4000))
    data = case.data(MOST_ROWS)
    repeated = case.fit(rows(data, np.repeat(np.arange(4000), counts)))
    weighted = case.fit(data, np.pad(counts, (0, MOST_ROWS - 4000)))
    np.testing.assert_allclose(weighted.log_likelihood, repeated.log_likelihood, rtol=2e-6)
    np.testing.assert_allclose(np.sort(weighted.params["weights"]), np.sort(repeated.params["weights"]), atol=1e-3)


@FITTED
def test_steps_rise_with_weights_gaps_labels_a_prior_and_a_held_parameter(case, rng):
    model, data, weights = case.model(prior=True), case.data(missing=0.15), rng.uniform(0, 2, 200)
    labels = np.where(rng.random(200) < 0.5, case.labels(), -1)
    allowed = (labels[:, None] < 0) | (labels[:, None] == np.arange(2)[None])
    held, *free = case.truth if len(case.truth) > 1 else ("weights", *case.truth)

    def mean_log_likelihood(params):
        return weights @ special.logsumexp(case.log_joints(params, data), b=allowed, axis=1) / weights.sum()

    def step(params):
        return jaxem.step(model, params, data, weights=weights, labels=labels, fixed=held)

    # The prior is so faint that SciPy's likelihood must rise, and be level at the end.
    path = [{**shifted(case), "prior_strength": np.float32(1e-4)}]
    for _ in range(60):
        path.append(step(path[-1]))
    assert np.diff([mean_log_likelihood(params) for params in path[:20]]).min() > -1e-6
    np.testing.assert_array_equal(path[-1][held], path[0][held])
    assert steepest_slope(case, mean_log_likelihood, path[-1], free) < 1e-3
    pulled = step({**path[-1], "prior_strength": np.float32(20)})
    pulled = {**path[-1], **{name: pulled[name] for name in free}}
    assert mean_log_likelihood(pulled) < mean_log_likelihood(path[-1]) - 1e-4


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("case", CLOSED_FORMS, indirect=True)
def test_closed_form_for_every_subset_held(case, rng):
    """The free parameters maximize Q, prior and floor included, and an empty component keeps its own."""
    family, data, names = case.family, case.data(dtype=float, missing=0.15), list(case.truth)
    start, shares = shifted(case, float), rng.dirichlet([1, 1], 200).T
    subsets = [frozenset(s) for n in range(len(names)) for s in itertools.combinations(names, n)]
    means, variances = (jax.tree.map(lambda x, f=f: f(x, axis=0), data) for f in (np.nanmean, np.nanvar))
    survey = jax.device_put(Survey(200.0, means, variances, True, data))

    @jax.jit
    def update(params, shares):
        summary, kernel = (
            family.summarize(survey, 2),
            family.kernel(params, jaxem.Setting(jnp.zeros(2), gaps=2)),
        )
        scores, accumulate = kernel.block(survey.sample)
        stats = kernel.finish(accumulate(Posterior(scores, scores[0], shares, jnp.ones(200))))[0]

        def objective(params):
            penalty = family.penalty(params, summary)
            return (
                family.q(params, stats)
                + family.log_prior(params, summary)
                - (0 if penalty is None else stats.counts @ penalty)
            )

        closed = [family.maximize(params, stats, summary, held) for held in subsets]
        updated = [
            params | {name: new[name] for name in set(new) - held} for new, held in zip(closed, subsets, strict=True)
        ]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *updated)
        return (
            updated,
            jax.vmap(jax.grad(objective))(stacked),
            jax.grad(family.q)(params, stats),
        )

    def q(params):
        return (shares.T * case.log_joints(params, data)).sum() / 200

    updated, _, slopes = update({**start, "prior_strength": 0.0}, shares)
    for name in names:
        move = start[name] * (rng.normal(size=start[name].shape) if name == "probs" else 1)
        if family.constraints.get(name) is jaxem.constraints.simplex:
            move -= start[name] * move.sum(-1, keepdims=True)
        up, down = (q({**start, name: start[name] + step * move}) for step in (1e-6, -1e-6))
        np.testing.assert_allclose((slopes[name] * move).sum() / 200, (up - down) / 2e-6, atol=1e-7)
    assert all(q(params) > q(start) for params in jax.device_get(updated))

    gradients = jax.device_get(update({**start, "prior_strength": 3.0}, shares)[1])
    for (i, held), name in itertools.product(enumerate(subsets), names):
        gradient = gradients[name][i]
        if family.constraints.get(name) is jaxem.constraints.simplex:
            gradient = gradient - gradient.mean(-1, keepdims=True)
        if name not in held:
            np.testing.assert_allclose(gradient, 0, atol=1e-6, err_msg=f"{name}, with {set(held)} held")

    emptied = update({**start, "prior_strength": 0.0}, shares * [[1], [0]])[0][0]
    for name in set(names) - ({"covariances"} if family == jaxem.families.Gaussian("tied") else set()):
        np.testing.assert_allclose(emptied[name][1], start[name][1], rtol=1e-9)
