"""Streams of sequences and groups, and of rows with a real z, against the same data in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import jaxem
from jaxem.engine import piecewise
from jaxem.scale import reader
from tests import tied
from tests.helpers import assert_close
from tests.tied import CASES

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 1 << 14)


@pytest.fixture
def nothing_kept(monkeypatch):
    """Infer each piece again, as a long stream does."""
    jax.clear_caches()
    monkeypatch.setattr(piecewise, "MOST_KEPT", 0)
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", tied.names("ssm", "row weights"))
def test_a_step_with_nothing_kept(name, nothing_kept):
    case = CASES[name]
    assert_close(case.call(jaxem.step, case.stream()), case.call(jaxem.step), rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hmm", "ssm", "groups"])
def test_the_start_is_the_same(name):
    case = CASES[name]._replace(start=None)
    assert_close(case.call(tied.fitted, case.stream()), case.call(tied.fitted), rtol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["laplace", "system"])
def test_an_accelerated_fit_and_its_errors(name):
    case = CASES[name]
    found, expected = (case.call(tied.fitted, data, tol=None, max_steps=200) for data in (case.stream(), None))
    assert_close(found, expected, rtol=1e-3, atol=1e-3)
    case = case._replace(start=expected[0])
    assert_close(case.call(jaxem.standard_errors, case.stream()), case.call(jaxem.standard_errors), rtol=1e-2)


@pytest.mark.exhaustive
def test_monte_carlo_carries_its_chains_over():
    case = tied.MONTE_CARLO
    exact = case._replace(model=CASES["laplace"].model).call(tied.fitted, max_steps=8)
    assert_close(case.call(tied.fitted, case.stream(), max_steps=8), exact, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "name", ["groups", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("system", "hmm"))]
)
def test_answers(name):
    case = CASES[name]
    for function in (jaxem.posterior, jaxem.impute):
        assert_close(case.call(function, case.stream()), case.call(function), atol=1e-4)
    assert_close(case.call(jaxem.log_likelihood, case.stream()), case.call(jaxem.log_likelihood))


@pytest.mark.parametrize("lengths", [None, pytest.param([2, 4], marks=pytest.mark.exhaustive)])
def test_rows_of_no_weight_get_their_own_answers(lengths):
    case, x = CASES["hmm" if lengths else "groups"], np.array([4.0, 4, -3, -3, 4, -3])
    chunk = jaxem.Chunk(x, lengths=lengths, weights=[0, 2] if lengths else [0, 0, 1, 0, 2, 1])
    np.testing.assert_array_equal(jaxem.predict(case.model, case.start, jaxem.Stream(lambda i: chunk, 1)), x > 0)


@pytest.mark.exhaustive
def test_weights_within_a_group_bear_on_its_answers():
    case, x = CASES["groups"], np.array([[-5.0], [0.25], [np.nan]])
    stream = jaxem.Stream(lambda i: jaxem.Chunk(x, groups=[7, 7, 7], weights=[0, 2, 1]), 1)
    assert_close(jaxem.impute(case.model, case.start, stream), np.array([[-5.0], [0.25], [np.tanh(0.5)]]))


def test_chunks_of_empty_sequences_keep_their_places():
    case, x = CASES["hmm"], np.array([[0.5]])
    padding = jaxem.Chunk(np.ones((2, 3, 1)), lengths=[0, 0])
    chunks = [[x[:0]], [], x, x[:0], padding, jaxem.Chunk(x[:0], lengths=[0]), [x]]
    one = np.log(0.5 * norm.pdf(0.5, np.array([0.0, 2.0])).sum())
    found = jaxem.log_likelihood(case.model, case.start, jaxem.Stream(chunks.__getitem__, len(chunks)))
    assert_close(found, np.array([0, one, 0, 0, 0, one]))
    with pytest.raises(ValueError, match="lengths are all zero"):
        jaxem.log_likelihood(case.model, case.start, padding.data, lengths=padding.lengths)


def test_columns_in_another_order_are_refused():
    chunks = [pd.DataFrame({"a": [1.0], "b": [2.0]}), pd.DataFrame({"b": [2.0], "a": [1.0]})]
    with pytest.raises(ValueError, match=r"chunk 1 .* order \['b', 'a'\], but chunk 0"):
        jaxem.fit(CASES["groups"].model, jaxem.Stream(chunks.__getitem__, 2))


def test_labels_name_states_and_not_their_parts():
    stream = jaxem.Stream(lambda i: jaxem.Chunk(np.ones(3), labels=[0, 1, 2]), 1)
    with pytest.raises(ValueError, match="labels must be integers from 0 to 1"):
        jaxem.fit(jaxem.models.hmm(jaxem.families.Poisson(), 2, mixture=2), stream)


@pytest.mark.exhaustive
def test_forecasts_and_draws():
    case, x = CASES["hmm"], np.tile(CASES["hmm"].data[:500], (12, 1, 1))
    stream = jaxem.Stream(lambda i: x[4 * i : 4 * i + 4], 3)
    assert_close(*(jaxem.forecast(case.model, case.start, data, 2) for data in (stream, x)))
    paths = np.asarray(jaxem.sample_posterior(case.model, case.start, stream, 0, 50)).reshape(12, 500, 50)
    assert len({path.tobytes() for path in paths}) == 12
    assert_close(paths.mean((0, 2)), jaxem.posterior(case.model, case.start, x[0])[:, 1], atol=0.1)


@pytest.mark.exhaustive
def test_a_lone_row_takes_its_groups_weight():
    case, x = CASES["groups"], np.arange(5.0)
    chunks = [jaxem.Chunk(x[:3], groups=[0, 1, 0], weights=[1, 2]), jaxem.Chunk(x[3:], groups=[3, 2], weights=[3, 4])]
    expected = jaxem.log_likelihood(case.model, case.start, x, groups=[0, 1, 0, 3, 2], weights=[1, 2, 3, 4])
    assert_close(jaxem.log_likelihood(case.model, case.start, jaxem.Stream(chunks.__getitem__, 2)), expected)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"groups": ["b", "c", "c"]}, "Group b has rows in 2 chunks"),
        ({}, "some have none"),
        ({"groups": [1, 2, 2]}, "with text and some do not"),
        ({"groups": ["c", "d"]}, "chunk 1 .* groups must have shape"),
        ({"groups": ["c", "d", "d"], "weights": [1, 1, 1]}, "some for each row"),
    ],
)
def test_chunks_that_disagree_about_groups(beside, message):
    chunks = [jaxem.Chunk(np.ones(3), groups=["a", "b", "a"], weights=[1, 2]), jaxem.Chunk(np.ones(3), **beside)]
    with pytest.raises(ValueError, match=message):
        CASES["groups"].call(jaxem.step, jaxem.Stream(chunks.__getitem__, 2))


def test_online_em_refuses_groups():
    with pytest.raises(ValueError, match="independent rows"):
        jaxem.online_em(CASES["groups"].model, CASES["groups"].stream())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["covariates", "ssm", "laplace", "quadrature"])
def test_memory_does_not_grow_with_the_stream(name, nothing_kept):
    case = CASES[name]

    def temporary_bytes(count):
        def read(i):
            beside = {key: value + 1000 * i * (key == "groups") for key, value in case.beside.items()}
            return jaxem.Chunk(case.data, **beside)

        step = jax.jit(lambda start: jaxem.step(case.model, start, jaxem.Stream(read, count)))
        return (
            step.lower(jax.tree.map(jnp.asarray, case.start, is_leaf=lambda node: isinstance(node, list)))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary_bytes(200) - temporary_bytes(20) < 180 * tied.SIZE // 2
