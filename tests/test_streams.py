"""Streams and memory-mapped files, against the same data in memory and against float64 formulas."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from jaxem.scale import files, reader
from tests import chains, helpers, tied
from tests.helpers import assert_close, gaussian_start

pytestmark = pytest.mark.usefixtures("unoptimized")

MODEL = jaxem.models.gaussian_mixture(2, "diag")
START = gaussian_start([[0.0, 1.0], [3.0, 3.0]], "diag")
SIZE = 9001
X = helpers.blobs(np.random.default_rng(0), SIZE, gap=4)[0].astype(np.float32)
CUTS = [0, 1, 700, 700, 5000, 8990, SIZE]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 1 << 14)


def stream_of(data, cuts=CUTS, **columns):
    def read(i):
        part, own = jax.tree.map(lambda leaf: leaf[cuts[i] : cuts[i + 1]], (data, columns))
        return jaxem.Chunk(part, **own) if own else part

    return jaxem.Stream(read, len(cuts) - 1)


def two_steps(data, **options):
    return jaxem.fit(MODEL, data, START, tol=0, max_steps=2, **options)


def test_steps_match_the_textbook():
    result = two_steps(stream_of(X))
    expected = helpers.gaussian_step(helpers.gaussian_step(START, X, "diag"), X, "diag")
    assert_close(result.params, expected)
    assert_close(result.log_likelihood, helpers.gaussian_log_likelihood(expected, X, "diag").sum(), rtol=1e-6)


def test_other_chunks_compile_nothing_and_change_nothing(rng):
    first = two_steps(stream_of(X))
    with helpers.compilations() as compiled:
        for count in (1, 3, 40):
            cuts = [0, *np.sort(rng.integers(SIZE, size=count - 1)), SIZE]
            assert_close(two_steps(stream_of(X, cuts)).params, first.params, rtol=0, atol=0)
    assert not compiled


def test_own_start_with_weights_labels_gaps_and_an_offset(rng):
    x, weights = X + np.float32(1e3), rng.uniform(0.5, 2, SIZE)
    labels = np.where(rng.random(SIZE) < 0.01, np.arange(SIZE) * 2 // SIZE, -1)
    x[rng.random(x.shape) < 0.05] = np.nan
    x[:6000:2], weights[:6000:2] = np.inf, 0
    data = stream_of(x, weights=weights, labels=labels)
    for steps in (0, 3):
        expected = jaxem.fit(MODEL, x, weights=weights, labels=labels, tol=0, max_steps=steps)
        result = jaxem.fit(MODEL, data, tol=0, max_steps=steps)
        assert_close(result.params, expected.params, rtol=1e-5)
        assert_close(result.log_likelihood, expected.log_likelihood, rtol=1e-5)


def test_answers_for_each_row():
    scores = helpers.gaussian_scores(START, X, "diag")
    assert_close(jaxem.log_likelihood(MODEL, START, stream_of(X)), np.logaddexp(*scores.T))
    np.testing.assert_array_equal(jaxem.predict(MODEL, START, stream_of(X)), scores.argmax(1))


def test_gradient_m_step():
    x = X[:, 0]
    assert_close(
        jaxem.step(helpers.NORMALS, helpers.NORMAL_START, stream_of(x)),
        helpers.normal_step(helpers.NORMAL_START, x),
        rtol=2e-3,
    )


def test_summaries_of_an_exact_latent_in_float64(x64):
    latent = jaxem.Exact(lambda params, square: (-((square - params) ** 2), square), summarize=lambda x: x @ x)
    model = jaxem.Model(lambda params, x, z: 0.0, latent, maximize=lambda params, total: total / SIZE)
    x = X.astype(np.float64) + 1e-9
    assert_close(jaxem.step(model, 1.0, stream_of(x)), (x**2).sum(1).mean(), rtol=1e-13, atol=0)


def test_derivative_in_the_parameters_under_jit():
    def total(means, data):
        return jaxem.log_likelihood(MODEL, START | {"means": means}, data).sum()

    means = jnp.asarray(START["means"], jnp.float32)
    assert_close(jax.jit(jax.grad(lambda means: total(means, stream_of(X))))(means), jax.grad(total)(means, X), 1e-3)
    with pytest.raises(ValueError, match="no derivative in its data"):
        jax.grad(lambda scale: total(means, jaxem.Stream(lambda i: jaxem.Chunk(X, weights=scale), 1)))(1.0)


def test_a_mapped_file_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 5000)
    np.save(tmp_path / "x.npy", X)
    expected = two_steps(stream_of(X))
    with helpers.compilations() as compiled:
        assert_close(two_steps(np.load(tmp_path / "x.npy", mmap_mode="r")).params, expected.params, rtol=0, atol=0)
    assert not compiled
    changed = np.load(tmp_path / "x.npy", mmap_mode="c")
    changed[0] = 7
    two_steps(changed)
    assert (changed[0] == 7).all()


def test_reads_come_from_one_other_thread_that_ends():
    threads, chunks = set(), stream_of(X)

    def read(i):
        threads.add(threading.current_thread())
        return jnp.asarray(chunks.read(i))

    two_steps(jaxem.Stream(read, chunks.num_chunks))
    assert len(threads) == 1
    assert not threads.pop().is_alive()


def broken(fault, after):
    """Return a stream whose chunk 3 goes wrong once it has been read so often."""
    chunks, reads = stream_of(X), []

    def read(i):
        reads.append(i)
        return fault(chunks.read(i)) if i == 3 and reads.count(3) > after else chunks.read(i)

    return jaxem.Stream(read, chunks.num_chunks)


def vanish(chunk):
    raise FileNotFoundError("no such file")


@pytest.mark.parametrize(
    ("fault", "after", "error", "message"),
    [
        (vanish, 0, OSError, "chunk 3 .* no such file"),
        (vanish, 4, OSError, "chunk 3 .* no such file"),
        (lambda chunk: chunk[:, :1], 0, ValueError, "chunk 3 .* shapes"),
        (lambda chunk: chunk[1:], 4, ValueError, "chunk 3 .* 4299 rows in place of 4300"),
        (lambda chunk: chunk + 1, 1, ValueError, "chunk 3 .* other values"),
        (lambda chunk: None, 0, ValueError, "chunk 3 .* None"),
        (lambda chunk: chunk * np.inf, 0, ValueError, "chunk 3 .* infinite value.* row 0"),
        (lambda chunk: jaxem.Chunk(chunk, weights=[1.0]), 0, ValueError, "chunk 3 .* weights must have shape"),
        (lambda chunk: jaxem.Chunk(chunk, labels=np.full(4300, 2)), 0, ValueError, "chunk 3 .* labels must be"),
    ],
)
def test_a_bad_chunk_is_named(fault, after, error, message):
    with pytest.raises(error, match=message):
        two_steps(broken(fault, after))


def test_a_row_outside_the_support_is_named():
    counts = np.ones((SIZE, 1))
    counts[705] = -1
    with pytest.raises(ValueError, match=r"chunk 3 .* -1 in row 5"):
        jaxem.log_likelihood(
            jaxem.models.mixture(jaxem.families.Poisson(), 1), {"weights": [1], "rates": [[1]]}, stream_of(counts)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxem.Stream([X], 1), "read must be a function"),
        (lambda: jaxem.Stream(len, 0), "num_chunks"),
        (lambda: two_steps(jaxem.Stream(lambda i: X[:0], 2)), "no rows"),
        (lambda: two_steps(stream_of(X, weights=np.zeros(SIZE))), "all zero"),
        (lambda: two_steps(stream_of(X), weights=np.ones(SIZE)), "jaxem.Chunk"),
        (lambda: two_steps(stream_of(X), groups=np.ones(SIZE)), "jaxem.Chunk"),
        (lambda: jaxem.check_model(MODEL, START, stream_of(X)), "in memory"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


HMM = jaxem.models.hmm(jaxem.families.Gaussian("diag"), 2)
CHAIN = {
    "initial": np.array([0.5, 0.5]),
    "transitions": np.array([[0.9, 0.1], [0.2, 0.8]]),
    "means": np.array([[0.0], [2.0]]),
    "covariances": np.ones((2, 1)),
}


@pytest.mark.parametrize("longest", [60, 3000])
def test_sequences(rng, longest):
    lengths = np.array([1, 0, *rng.integers(1, 60, 100), longest, 2])
    x = rng.normal(size=(lengths.sum(), 1)) + 3 * chains.sticky(rng, lengths.sum())[:, None]
    sequences, weights, cuts = np.split(x, lengths.cumsum()[:-1]), rng.integers(3, size=104), [0, 5, 70, 104]
    weights[-2] = 1

    def read(i, weighted=False):
        own = slice(cuts[i], cuts[i + 1])
        return jaxem.Chunk(
            np.concatenate(sequences[own]), lengths=lengths[own], weights=weights[own] if weighted else None
        )

    assert_close(
        jaxem.step(HMM, CHAIN, jaxem.Stream(lambda i: read(i, True), 3)),
        jaxem.step(HMM, CHAIN, x, lengths=lengths, weights=weights),
    )
    for function in (jaxem.log_likelihood, jaxem.predict)[: 1 + (longest < 100)]:
        assert_close(function(HMM, CHAIN, jaxem.Stream(read, 3)), function(HMM, CHAIN, x, lengths=lengths))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [jaxem.models.kmeans(3), jaxem.models.factor_analysis(1)], ids=["kmeans", "factors"])
def test_other_models_have_the_same_start_and_fit(model):
    x = np.c_[X, X[::-1]]
    for data in (x, np.where(np.arange(x.size).reshape(x.shape) % 7 == 0, np.nan, x)):
        assert_close(tied.fitted(model, None, stream_of(data)), tied.fitted(model, None, data), rtol=1e-3)


@pytest.mark.exhaustive
def test_selection_and_standard_errors():
    models = [jaxem.models.gaussian_mixture(1, "diag"), MODEL]
    found, expected = (jaxem.select(models, data, "icl") for data in (stream_of(X), X))
    assert_close(found.scores, expected.scores)
    assert_close(*(jaxem.standard_errors(MODEL, expected.result, data) for data in (stream_of(X), X)), rtol=1e-3)


def test_online_em_ends_near_the_maximum(rng):
    """The rows are in group order, and one group is so small that batches must grow."""
    x = rng.normal(size=(60_000, 2)) * [1, 2] + 4 * (np.arange(60_000) < 1500)[:, None]
    best = START
    for _ in range(40):
        best = helpers.gaussian_step(best, x, "diag")
    found = jaxem.online_em(MODEL, x, START)
    assert helpers.gaussian_log_likelihood(found, x, "diag") > helpers.gaussian_log_likelihood(best, x, "diag") - 30
    # Three standard errors of the small group's variances.
    assert_close(found, best, rtol=0.11, atol=0.02)


def test_online_em_reads_each_chunk_once_a_pass(rng):
    reads, chunks = [], stream_of(rng.permutation(np.tile(X, (7, 1))), np.arange(0, 63_000, 3000))
    found = jaxem.online_em(MODEL, jaxem.Stream(lambda i: reads.append(i) or chunks.read(i), 20), START, passes=1)
    assert len(reads) <= 2 * 20 + 2
    assert_close(found["means"], np.array([[0, 0], [4, 4]]), atol=0.05)


def test_online_em_on_sorted_chunks_is_a_full_fit():
    with pytest.warns(jaxem.FitWarning, match="not alike"):
        found = jaxem.online_em(MODEL, stream_of(X), START)
    assert_close(found, helpers.gaussian_step(jax.device_get(found), X, "diag"))
