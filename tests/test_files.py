"""Memory-mapped arrays of sequences and groups, against the same arrays in memory."""

import jax
import numpy as np
import pytest

import jaxem
from jaxem.engine.intake import take_in
from jaxem.scale import files, reader
from jaxem.scale.entry import takes_any_data
from tests import tied
from tests.helpers import assert_close
from tests.tied import CASES, LENGTHS, SIZE

pytestmark = pytest.mark.usefixtures("unoptimized")

HMM, GROUPS = CASES["hmm"], CASES["groups"]
Y = np.float32(HMM.data[:, 0])
REAL = np.arange(LENGTHS.max())[None] < LENGTHS[:, None]
BATCH = np.full(REAL.shape, np.inf, np.float32)
BATCH[REAL] = Y


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """Return a function that puts arrays in files, which count as large."""
    monkeypatch.setattr(files, "_LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(reader, "PIECE_BYTES", 1 << 14)

    def on_file(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    return lambda data: jax.tree.map(on_file, data)


@takes_any_data
def is_streamed(model, params, data, **beside):
    return take_in(model, params, data, **beside).problem.rows.is_streamed


def assert_streamed_alike(case, data, functions):
    assert case.call(is_streamed, data)
    for function in functions:
        found, expected = case.call(function, data), case.call(function)
        assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, expected)
        assert_close(*jax.tree.map(np.nan_to_num, (found, expected)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("form", ["joined", "batch", "list"])
def test_sequences_are_streamed_and_answered_as_they_are_held(mapped, form):
    def held(values, batch):
        return {"joined": values, "batch": batch, "list": np.split(values, LENGTHS.cumsum()[:-1])}[form]

    labels = np.where(np.abs(BATCH) < 0.01, 1, -1)
    beside = {"labels": held(labels[REAL], labels), "weights": HMM.beside["weights"]}
    case = HMM._replace(data=held(Y, BATCH), beside=beside | ({} if form == "list" else {"lengths": LENGTHS}))
    data = mapped(case.data)
    assert_streamed_alike(case, data, [jaxem.log_likelihood, jaxem.impute])
    assert jax.tree.map(np.shape, case.call(jaxem.impute, data)) == jax.tree.map(np.shape, case.data)


@pytest.mark.parametrize("weights", ["groups", pytest.param("rows", marks=pytest.mark.exhaustive)])
def test_groups_that_mingle_only_with_their_neighbours_are_streamed(mapped, rng, weights):
    numbers = np.arange(SIZE) // 40 * 2 + rng.integers(2, size=SIZE)
    names = rng.permutation(numbers.max() + 1).astype(str)[numbers]
    count = SIZE if weights == "rows" else len(set(names))
    case = GROUPS._replace(data=Y, beside={"groups": names, "weights": rng.integers(3, size=count)})
    assert_streamed_alike(case, mapped(Y), [jaxem.log_likelihood, jaxem.impute])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hmm", "covariates", "lags", "ssm", "laplace", "quadrature"])
def test_the_start_and_the_fit_are_the_same(mapped, name):
    case = CASES[name]
    case = case if case.model.init is None else case._replace(start=None)
    if "groups" in case.beside:
        case = case._replace(beside=case.beside | {"groups": np.sort(case.beside["groups"])})
    assert_close(case.call(tied.fitted, mapped(case.data)), case.call(tied.fitted), rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
def test_a_slice_of_single_steps_is_not_taken_for_a_batch(mapped, rng):
    model = jaxem.Model(lambda params, x, z: -((x - z) ** 2).sum(), jaxem.MarkovChain(2))
    start = {name: HMM.start[name] for name in ("initial", "transitions")}
    case = tied.Case(model, start, rng.normal(size=(600, 2, 2)), {"lengths": np.r_[[10] * 10, [1] * 500]})
    assert_streamed_alike(case, mapped(case.data), [jaxem.log_likelihood])


def test_what_cannot_be_cut_is_loaded(mapped):
    data = mapped(Y)
    assert not is_streamed(HMM.model, HMM.start, data)
    assert not is_streamed(GROUPS.model, GROUPS.start, data, groups=np.arange(SIZE) % 100)


def test_mistakes_are_named_as_in_the_whole_file(mapped):
    data = mapped(Y)
    with pytest.raises(ValueError, match=f"lengths must sum to the {SIZE} rows"):
        jaxem.fit(HMM.model, data, lengths=LENGTHS[1:])
    with pytest.raises(ValueError, match=rf"weights must have shape \({len(LENGTHS)},\)"):
        jaxem.fit(HMM.model, data, lengths=LENGTHS, weights=np.ones(3))
    with pytest.raises(ValueError, match=rf"weights must have shape \({SIZE},\)"):
        jaxem.fit(GROUPS.model, data, groups=np.arange(SIZE) // 5, weights=np.ones(3))
    with pytest.raises(ValueError, match=r"begins at sequence \d+: labels must be"):
        jaxem.fit(HMM.model, data, lengths=LENGTHS, labels=np.arange(SIZE) // (SIZE - 1) * 2)


def test_a_stream_of_vectors_is_imputed_as_a_vector():
    x = np.array([-1, np.nan, 2], np.float32)
    stream = jaxem.Stream(lambda i: x[2 * i : 2 * i + 2], 3)
    assert_close(jaxem.impute(GROUPS.model, GROUPS.start, stream), np.array([-1.0, 0, 2]))
