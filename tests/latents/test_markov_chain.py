"""Inference in a hidden chain, on each way of packing it into lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special

import jaxem
from tests.chains import enumerated, log_of, path_scores, potentials, recursion, sticky
from tests.helpers import assert_close, assert_derivatives, compilations

pytestmark = pytest.mark.usefixtures("unoptimized")

HMM = jaxem.models.hmm(jaxem.families.Gaussian("diag"), 3)
# Its data are the log emissions themselves.
TABLE = jaxem.Model(lambda params, x, z: x[z], jaxem.MarkovChain(2))
LEFT_TO_RIGHT = {"initial": [1.0, 0.0], "transitions": [[0.9, 0.1], [0.0, 1.0]]}


def random_params(rng):
    """With zeros among the probabilities."""
    table = rng.dirichlet(np.ones(3), 4) * (rng.random((4, 3)) > 0.3) + 0.1 * np.eye(3)[[0, 1, 2, 0]]
    table /= table.sum(1, keepdims=True)
    emissions = {"means": 2 * rng.normal(size=(3, 1)), "covariances": rng.uniform(0.3, 2, (3, 1))}
    return {"initial": table[3], "transitions": table[:3], **emissions}


@pytest.mark.parametrize(
    ("lengths", "exact"),
    [([1, 2, 6, 5], enumerated), ([700, 1, 40, 3, 1200], recursion)],
    ids=["whole", "cut"],
)
def test_inference(lengths, exact):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        params, sequences = random_params(rng), [2 * rng.normal(size=(n, 1)) for n in lengths]
        sequences[2][3] = np.nan
        questions = jaxem.log_likelihood, jaxem.posterior, jaxem.pair_posterior, jaxem.predict, jaxem.filtered
        answers = [question(HMM, params, sequences) for question in questions]
        for x, evidence, marginals, pairs, path, filtered in zip(sequences, *answers, strict=True):
            *truth, best = exact(*potentials(params, x))
            assert_close([evidence, marginals, np.asarray(pairs)[1:]], truth, rtol=1e-5, atol=2e-5)
            assert not np.asarray(pairs)[0].any()
            assert path_scores(*potentials(params, x), np.asarray(path)) == pytest.approx(best, abs=1e-4)
            half = len(x) // 2
            assert_close(np.asarray(filtered)[half], exact(*potentials(params, x[: half + 1]))[1][-1])


def test_paths_are_drawn_from_the_posterior(rng):
    params, x = random_params(rng), 2 * rng.normal(size=(500, 1))
    marks = np.eye(3)[np.asarray(jaxem.sample_posterior(HMM, params, x, 0, 1000))]
    pairs, truth = np.einsum("tni,tnj->tij", marks[:-1], marks[1:]) / 1000, recursion(*potentials(params, x))[2]
    assert (np.abs(pairs - truth) <= 5 * np.sqrt((truth + 1e-3) / 1000)).all()
    assert not pairs[:, params["transitions"] == 0].any()


def test_the_only_reachable_state_is_the_unlikely_one():
    assert jaxem.log_likelihood(TABLE, LEFT_TO_RIGHT, np.array([[-200.0, 0.0]])) == -200


@pytest.mark.parametrize("dips", [[0], [2500], [10, 11, 3000, 3001]])
def test_a_state_that_fell_far_behind_can_return(rng, dips):
    emissions = rng.normal(size=(6000, 2)) - [0, 1]
    emissions[dips, 0] = -300
    logs = [log_of(LEFT_TO_RIGHT[name]) for name in ("initial", "transitions")]
    evidence, marginals, pairs, _ = recursion(*logs, emissions)
    assert_close(jaxem.log_likelihood(TABLE, LEFT_TO_RIGHT, emissions)[0], evidence, rtol=1e-5)
    assert_close(jaxem.posterior(TABLE, LEFT_TO_RIGHT, emissions), marginals, atol=1e-4)
    stepped = jaxem.step(TABLE, LEFT_TO_RIGHT, emissions)["transitions"]
    assert_close(stepped[0], pairs[:, 0].sum(0) / pairs[:, 0].sum(), atol=1e-6)
    assert stepped[1, 0] == 0


def test_two_million_steps_keep_their_total(rng):
    normalizers = rng.normal(-1.4, 0.7, 2_000_000).astype(np.float32)
    params = {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.2, 0.8]]}
    data, total = np.c_[normalizers, normalizers], normalizers.sum(dtype=np.float64)
    assert float(jaxem.log_likelihood(TABLE, params, data)[0]) == pytest.approx(total, rel=1e-6)
    assert float(jaxem.fit(TABLE, data, params, tol=0, max_steps=0).objective) == pytest.approx(total, rel=1e-6)


def test_an_impossible_sequence_spares_the_others(rng):
    sequences = [rng.normal(size=(n, 2)) for n in (3000, 20, 2980)]
    sequences[1][7] = -np.inf
    with pytest.raises(ValueError, match=r"infinite value.*step 7 of sequence 1"):
        jaxem.log_likelihood(TABLE, LEFT_TO_RIGHT, sequences)
    evidence, marginals = jax.jit(
        lambda data: (jaxem.log_likelihood(TABLE, LEFT_TO_RIGHT, data), jaxem.posterior(TABLE, LEFT_TO_RIGHT, data))
    )(sequences)
    assert evidence[1] == -np.inf
    assert np.isnan(marginals[1]).all()
    for i in (0, 2):
        truth = recursion(*map(log_of, LEFT_TO_RIGHT.values()), sequences[i])
        assert_close([evidence[i], marginals[i]], list(truth[:2]), atol=1e-4)


def test_every_way_to_hold_sequences(rng):
    params, lengths = random_params(rng), np.array([1, 2, 37, 0, 15])
    sequences = [rng.normal(size=(n, 1)) for n in lengths]
    joined, real = np.concatenate(sequences), np.arange(40) < lengths[:, None]
    padded = np.full((5, 40, 1), np.inf)
    padded[real] = joined
    expected = np.concatenate(jaxem.posterior(HMM, params, sequences))
    traced = jax.jit(lambda data, lengths: jaxem.posterior(HMM, params, data, lengths=lengths))
    for posterior in (lambda data, lengths: jaxem.posterior(HMM, params, data, lengths=lengths), traced):
        assert_close(posterior(joined, lengths), expected)
        batch = np.asarray(posterior(padded, lengths))
        assert_close(batch[real], expected)
        assert np.isnan(batch[~real]).all()
    equal = joined[:54].reshape(3, 18, 1)
    assert_close(jaxem.posterior(HMM, params, equal), np.stack(jaxem.posterior(HMM, params, list(equal))))
    ragged = jaxem.log_likelihood(HMM, params, [[0.5], [1.0, 2.0]])
    assert_close(ragged, jaxem.log_likelihood(HMM, params, [0.5, 1.0, 2.0], lengths=[1, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [5, 4]}, "lengths must sum to the 10 rows"),
        ({"lengths": [11, -1]}, "not negative"),
        ({"lengths": [5, 5], "weights": np.ones(10)}, "weights must have shape .2,., to match the sequences"),
        ({"lengths": [5, 5], "weights": [1, -1]}, "not be negative.*sequence 1"),
        ({"groups": np.zeros(10)}, "groups has no meaning"),
        ({"labels": np.full(10, 3)}, "labels must be integers from 0 to 2"),
    ],
)
def test_bad_sequences_are_refused(rng, options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.log_likelihood(HMM, random_params(rng), np.zeros((10, 1)), **options)


def test_new_lengths_rarely_compile(rng):
    params = random_params(rng)
    with compilations() as names:
        for length in rng.integers(50, 99, 30):
            jaxem.predict(HMM, params, rng.normal(size=(length, 1)))
    assert len(names) <= 4


def log_emission(params, x, z):
    return norm.logpdf(x["y"], params["means"][z], 1.0)


def log_transition(params, x, previous, z):
    return jax.nn.log_sigmoid((2 * z - 1) * (params["odds"][previous] + params["slope"] * x["u"]))


def log_initial(params, x, z):
    return jax.nn.log_sigmoid((2 * z - 1) * params["first"])


DRIVEN = jaxem.Model(log_emission, jaxem.MarkovChain(2, log_initial, log_transition), fixed="first")
DRIVEN_START = {"means": np.array([0.0, 2.0]), "odds": np.array([-1.0, 1.0]), "slope": 0.3, "first": 0.5}


def driven_truth(params, data):
    signs = np.array([-1, 1])
    moves = special.log_expit(signs * (params["odds"][:, None] + params["slope"] * data["u"][:, None, None]))
    emissions = -0.5 * (data["y"][:, None] - params["means"]) ** 2 - 0.5 * np.log(2 * np.pi)
    return recursion(special.log_expit(signs * params["first"]), moves, emissions)


def test_transitions_of_your_own_reach_the_maximum(rng):
    data = {"y": rng.normal(size=600) + 2.5 * sticky(rng, 600, 0.8), "u": rng.normal(size=600)}
    data["u"][0] = np.nan
    result = jaxem.fit(DRIVEN, data, DRIVEN_START)
    assert result.converged
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), result.params)
    evidence, marginals, _, _ = driven_truth(params, data)
    assert_close([result.log_likelihood, jaxem.posterior(DRIVEN, params, data)], [evidence, marginals])
    for name in ("means", "odds", "slope"):
        low, high = (driven_truth(params | {name: params[name] + h}, data)[0] for h in (-1e-4, 1e-4))
        assert abs(high - low) / 2e-4 < 0.05


def test_derivatives_ignore_the_padding(rng):
    lengths, params = np.array([900, 3, 1000]), random_params(rng)
    real = (np.arange(1000) < lengths[:, None])[..., None]

    def loss(inputs):
        data = jnp.where(real, inputs["x"], jnp.nan)
        start = {**params, "means": inputs["means"]}
        return jaxem.step(HMM, start, data, lengths=lengths, weights=inputs["weights"])["means"].sum()

    assert_derivatives(loss, {"x": rng.normal(size=(3, 1000, 1)), "means": params["means"], "weights": np.ones(3)})


@pytest.mark.parametrize("forgets", [True, False])
def test_many_states_in_a_long_sequence(rng, forgets):
    """Two closed sets of states never forget the start, and one of them falls far behind before it returns."""
    size, emissions = 8, rng.normal(size=(3000, 8))
    moves = rng.dirichlet(np.ones(size), size) * (1 if forgets else np.kron(np.eye(2), np.ones((4, 4))))
    emissions[100, :4] -= 300
    emissions[2000, 4:] -= 600
    params = {"initial": np.full(size, 1 / size), "transitions": moves / moves.sum(1, keepdims=True)}
    model, logs = jaxem.Model(TABLE.log_joint, jaxem.MarkovChain(size)), [log_of(part) for part in params.values()]
    path, filtered = (np.asarray(question(model, params, emissions)) for question in (jaxem.predict, jaxem.filtered))
    evidence, marginals, _, best = recursion(*logs, emissions)
    assert_close(jaxem.posterior(model, params, emissions), marginals, atol=1e-3)
    assert path_scores(*logs, emissions, path) == pytest.approx(best, abs=1e-3)
    assert float(jaxem.log_likelihood(model, params, emissions)[0]) == pytest.approx(evidence, abs=1e-2)
    for step in (99, 1000, 2999):
        assert_close(filtered[step], recursion(*logs, emissions[: step + 1])[1][-1], atol=1e-4)


@pytest.mark.parametrize(("stay", "clarity"), [(0.5, 1), (0.999, 0.1), (1, 0.01)])
def test_smoothing_however_slowly_a_chain_forgets(rng, stay, clarity):
    size, lengths = 8, [2000, 1, 999]
    emissions, moves = clarity * rng.normal(size=(3000, size)), rng.dirichlet(np.ones(size), size)
    params = {"initial": rng.dirichlet(np.ones(size)), "transitions": stay * np.eye(size) + (1 - stay) * moves}
    model, logs = jaxem.Model(TABLE.log_joint, jaxem.MarkovChain(size)), [log_of(part) for part in params.values()]
    expected = [recursion(*logs, own)[1] for own in np.split(emissions, np.cumsum(lengths)[:-1])]
    assert_close(jaxem.posterior(model, params, emissions, lengths=lengths), np.concatenate(expected), atol=1e-4)
