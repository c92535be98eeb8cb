"""Tests that need four devices. `test_devices.py` runs them in a process of their own."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxem
from tests import chains, helpers, tied
from tests.helpers import assert_close, gaussian_start

pytestmark = pytest.mark.usefixtures("unoptimized")

MODEL = jaxem.models.gaussian_mixture(2, "diag")
START = gaussian_start([[0.0, 1.0], [3.0, 3.0]], "diag")
X = helpers.blobs(np.random.default_rng(0), 40_000, gap=4)[0].astype(np.float32)


def spread(array, kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(("a", "b"))))


def stepped(data, start=START, model=MODEL, **options):
    return jaxem.fit(model, data, start, tol=0, max_steps=1, **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_data_matches_the_textbook(kind):
    data = spread(X, kind)
    result, expected = stepped(data), helpers.gaussian_step(START, X, "diag")
    assert_close(result.params, expected)
    with jax.set_mesh(data.sharding.mesh):
        values = jaxem.log_likelihood(MODEL, result.params, data)
        assert_close(values + 0 * data[:, 0], np.logaddexp(*helpers.gaussian_scores(expected, X, "diag").T))
    assert values.sharding.is_equivalent_to(data.sharding, 1)


def largest_crossing(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    crossing = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", text)
    return max(math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", " ".join(crossing)))


def test_uneven_rows_have_the_same_start_and_fit(rng):
    x, weights = X[::4][:-1].copy(), rng.uniform(0.5, 2, 9999)
    x[:3000], weights[:3000] = np.inf, 0
    for steps in (0, 3):
        expected, result = (jaxem.fit(MODEL, x, weights=weights, tol=0, max_steps=steps, devices=n) for n in (None, 4))
        assert_close(result.params, expected.params, rtol=1e-5)
        assert_close(result.log_likelihood, expected.log_likelihood, rtol=1e-5)
    assert len(result.params["means"].devices()) == 4


def test_only_statistics_and_samples_cross():
    def means(data, weights):
        return stepped(data, None, weights=weights).params["means"]

    assert largest_crossing(means, spread(X), spread(np.ones(len(X), np.float32))) <= 4096 * 2


def test_derivative_in_the_data_under_jit():
    def loss(x):
        return jaxem.step(MODEL, START, x)["means"][0].sum()

    x = spread(X[::100], AxisType.Explicit)
    with jax.set_mesh(x.sharding.mesh):
        gradient = jax.jit(jax.grad(loss))(x)
    assert_close(gradient, jax.grad(loss)(X[::100]), rtol=1e-3, atol=1e-6)


def test_gradient_m_step_on_fewer_rows_than_fill_the_shards():
    x = np.array([-1.0, 0.5, 3.0, 4.5, 6.0])
    result = stepped(x, helpers.NORMAL_START, helpers.NORMALS, devices=jax.devices())
    assert_close(result.params, helpers.normal_step(helpers.NORMAL_START, x), rtol=2e-3)


def test_sequences(rng):
    model = jaxem.models.hmm(jaxem.families.Gaussian("diag"), 2)
    start = {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.2, 0.8]], "means": [[0.0], [2.0]]}
    start["covariances"] = np.ones((2, 1))
    data = [rng.normal(size=(n, 1)) + 3 * chains.sticky(rng, n)[:, None] for n in (1, 70, 37, 150, 9)]
    assert_close(stepped(data, start, model, devices=3).params, jaxem.step(model, start, data))


def test_groups(rng):
    x, groups = X[::400], rng.integers(20, size=100)
    assert_close(jaxem.step(MODEL, START, spread(x), groups=groups), jaxem.step(MODEL, START, x, groups=groups))


@pytest.mark.parametrize("name", tied.names("groups"))
def test_whole_units_give_the_same_start_and_fit(name):
    case = tied.CASES[name]
    case = case if case.model.init is None else case._replace(start=None)
    assert_close(case.call(tied.fitted, devices=4), case.call(tied.fitted), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", tied.names("hmm"))
def test_nothing_of_each_row_or_unit_crosses(name):
    case, count, length = tied.CASES[name], 12_000, 5
    shape = (count, length) if "lengths" in case.beside else (count * length,)
    data = jax.tree.map(lambda leaf: spread(np.resize(np.float32(leaf), shape + leaf.shape[1:])), case.data)
    groups = np.arange(count * length) // length if "groups" in case.beside else None
    weights = spread(np.ones(count, np.float32)) if "lengths" in case.beside else None

    def step(data, weights):
        return jaxem.step(case.model, case.start, data, weights=weights, groups=groups)

    assert largest_crossing(step, data, weights) <= 2048


def as_one_sequence(name):
    case = tied.CASES[name]
    return case._replace(beside={key: value for key, value in case.beside.items() if key == "labels"})


def many_states(count=8):
    """A chain that never forgets: its states go round a ring, and nearly all look alike."""
    start = {"initial": np.arange(1, count + 1) / (count * (count + 1) / 2), "covariances": np.ones((count, 1))}
    start |= {"transitions": np.roll(np.eye(count), 1, 1), "means": 0.01 * np.eye(count, 1)}
    return tied.Case(jaxem.models.hmm(jaxem.families.Gaussian("diag"), count), start, X[:20_000, :1], {})


def test_one_long_sequence_is_fitted_where_it_lies():
    case, x = as_one_sequence("hmm"), spread(X[:, :1])
    step = jax.jit(lambda x: case.call(jaxem.step, x))
    assert largest_crossing(step, x) <= 2048
    assert_close(step(x), case.call(jaxem.step, X[:, :1]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hmm", "covariates", "lags", "ssm", "system"])
def test_one_long_sequence_has_the_same_start_and_fit(name):
    case = as_one_sequence(name)
    case = case if case.model.init is None else case._replace(start=None)
    assert_close(case.call(tied.fitted, devices=4), case.call(tied.fitted), rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", [as_one_sequence("hmm"), many_states(), as_one_sequence("system")], ids=["hmm", "many states", "system"]
)
def test_answers_about_one_long_sequence(case):
    x = jnp.asarray(case.data[: len(case.data) // 4 * 4], jnp.float32)
    for function in (jaxem.log_likelihood, jaxem.posterior, jaxem.filtered, jaxem.predict, jaxem.pair_posterior):
        assert_close(case.call(function, spread(x)), case.call(function, x), atol=1e-3)
    assert_close(case.call(jaxem.forecast, spread(x), horizon=2), case.call(jaxem.forecast, x, horizon=2), atol=1e-3)


@pytest.mark.exhaustive
def test_a_long_linear_gaussian_sequence_that_begins_just_before_a_border(rng):
    """It is long enough for its rows to share their gains, and far enough from zero to be centred."""
    case = tied.CASES["ssm"]._replace(beside={"lengths": [34_990, 105_010], "weights": [1, 3]})
    names = "initial_covariance", "dynamics_covariance", "emission_covariance", "emission"
    start = {"initial_mean": [500, 500], "dynamics": [[0.5, 0.2], [-0.1, 0.6]], "dynamics_bias": [150, 250]}
    start |= {"emission_bias": [0, 0]} | dict.fromkeys(names, np.eye(2))
    x = np.float32(500 + rng.normal(size=(140_000, 2)) + rng.normal(size=(14_000, 2)).repeat(10, 0))
    case = case._replace(model=jaxem.models.linear_gaussian_ssm(2), start=start, data=x)
    assert largest_crossing(lambda x: case.call(jaxem.step, x), spread(x)) <= 4096
    assert_close(case.call(jaxem.step, spread(x)), case.call(jaxem.step))


@pytest.mark.exhaustive
def test_draws_of_one_long_sequence_go_on_from_shard_to_shard():
    case = many_states()
    paths = np.asarray(case.call(jaxem.sample_posterior, spread(case.data), key=0, n=200))
    assert (np.diff(paths, axis=0) % 8 == 1).all()
    assert_close(np.bincount(paths[0], minlength=8) / 200, case.call(jaxem.posterior)[0], atol=0.1)


@pytest.mark.exhaustive
def test_derivatives_through_one_long_sequence():
    case, x = as_one_sequence("hmm"), jnp.asarray(X[::5, :1])
    slope = jax.jit(jax.grad(lambda x: case.call(jaxem.step, x)["transitions"][0, 1]))
    assert_close(slope(spread(x)), slope(x), rtol=1e-3, atol=1e-8)


@pytest.mark.exhaustive
def test_derivatives_through_one_long_linear_gaussian_sequence():
    case, x = as_one_sequence("system"), jnp.asarray(X[::5, :1])
    slope = jax.grad(lambda params, x: jaxem.log_likelihood(case.model, params, x).sum())
    assert_close(slope(case.start, spread(x)), slope(case.start, x), rtol=1e-3)


@pytest.mark.exhaustive
def test_what_happens_in_one_shard_reaches_the_others():
    """A state that underflows in the first shard is the only one that can explain the last; then none can."""
    model, x = jaxem.models.hmm(jaxem.families.Poisson(), 2), np.zeros((20_000, 1), np.float32)
    params = {"initial": [0.5, 0.5], "transitions": np.eye(2), "rates": [[0.0], [0.02]]}
    x[-1] = 1
    assert_close(jaxem.posterior(model, params, spread(x)), np.tile([0.0, 1.0], (len(x), 1)), atol=1e-3)
    assert np.isnan(jaxem.posterior(model, params | {"rates": np.zeros((2, 1))}, spread(x))).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "shape"), [("hmm", (400, 50)), ("lags", (4, 8192)), ("ssm", (400, 50)), ("ssm", (4, 70_000))]
)
def test_traced_lengths(name, shape, rng):
    case, lengths = tied.CASES[name], np.r_[0, rng.integers(shape[1], size=shape[0] - 1)].astype(np.int32)
    x = np.where(np.arange(shape[1])[None] < lengths[:, None], np.resize(np.float32(case.data), shape), np.inf)[
        ..., None
    ]

    def step(x, lengths):
        return jaxem.step(case.model, case.start, x, lengths=lengths)

    def answers(x, lengths):
        functions = jaxem.log_likelihood, jaxem.predict
        return [jnp.nan_to_num(each(case.model, case.start, x, lengths=lengths), nan=-1) for each in functions]

    assert largest_crossing(step, spread(x), spread(lengths)) <= 4096
    for function in (step, answers):
        assert_close(jax.jit(function)(spread(x), spread(lengths)), function(x, lengths), rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hmm", "row weights"])
def test_answers_and_derivatives_of_whole_units(name):
    case, x = tied.CASES[name], jnp.asarray(tied.CASES[name].data, jnp.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    shards = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows" if len(x) % 2 == 0 else None)))
    for function in (jaxem.log_likelihood, jaxem.posterior, jaxem.impute):
        assert_close(case.call(function, shards), case.call(function, x))
    slope = jax.jit(jax.grad(lambda x: case.call(jaxem.step, x)["means"].sum()))
    assert_close(slope(shards), slope(x), rtol=1e-3, atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hmm", "groups"])
def test_a_bad_row_of_whole_units_is_named_as_on_one_device(name):
    case, messages = tied.CASES[name], set()
    for devices in (None, 4):
        with pytest.raises(ValueError, match="infinite value") as error:
            case.call(tied.fitted, np.where(np.arange(tied.SIZE)[:, None] > 4000, np.inf, case.data), devices=devices)
        messages.add(str(error.value))
    assert len(messages) == 1


@pytest.mark.exhaustive
def test_fewer_groups_than_devices():
    x = np.r_[X[:2000], X[-2000:], np.full((2000, 2), np.inf)]
    beside = {"groups": np.arange(6000) // 2000, "weights": np.arange(6000) < 4000}
    assert_close(stepped(x, devices=4, **beside).params, stepped(x, **beside).params)


@pytest.mark.parametrize("name", [None, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("ssm", "laplace"))])
def test_a_stream_on_devices(name, monkeypatch):
    monkeypatch.setattr(jaxem.scale.reader, "PIECE_BYTES", 1 << 15)
    if name is None:
        result = stepped(jaxem.Stream(lambda i: X[7000 * i : 7000 * (i + 1)], 6), devices=3)
        assert_close(result.params, helpers.gaussian_step(START, X, "diag"))
    else:
        case = tied.CASES[name]
        assert_close(case.call(tied.fitted, case.stream(), devices=4), case.call(tied.fitted), rtol=1e-3)


def test_each_device_fetches_its_own_pieces_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(jaxem.scale.reader, "PIECE_BYTES", 1 << 15)
    monkeypatch.setattr(jaxem.scale.files, "_LEAST_MAPPED_BYTES", 1)
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    step = jax.jit(lambda means: stepped(mapped, START | {"means": means}, devices=4).params)
    assert "callback" in step.lower(START["means"]).as_text()
    assert largest_crossing(step, START["means"]) <= 2048 * 2
    assert_close(step(START["means"]), helpers.gaussian_step(START, X, "diag"))


@pytest.mark.exhaustive
def test_a_stream_on_devices_while_another_mesh_is_set():
    with jax.set_mesh(spread(X).sharding.mesh):
        result = stepped(jaxem.Stream(np.split(X, 5).__getitem__, 5), devices=4)
    assert_close(result.params, helpers.gaussian_step(START, X, "diag"))


def test_a_chunk_that_fails_on_devices_is_named(monkeypatch):
    monkeypatch.setattr(jaxem.scale.reader, "PIECE_BYTES", 1 << 15)
    reads = []

    def read(i):
        reads.append(i)
        if i == 3 and reads.count(3) > 4:
            raise FileNotFoundError("no such file")
        return X[7000 * i : 7000 * (i + 1)]

    with pytest.raises(OSError, match=r"chunk 3 .* no such file"):
        stepped(jaxem.Stream(read, 6), devices=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [jaxem.models.kmeans(3), jaxem.models.factor_analysis(1)], ids=["kmeans", "factors"])
def test_other_models_have_the_same_start_and_fit(model):
    x = np.c_[X, X[::-1]][:9001]
    for data in (x, np.where(np.arange(x.size).reshape(x.shape) % 7 == 0, np.nan, x)):
        assert_close(tied.fitted(model, None, data, devices=4), tied.fitted(model, None, data), rtol=1e-3)


def test_kmeans():
    means = np.array([[0.0, 1.0], [3.0, 3.0]])
    nearest = ((X[:, None] - means) ** 2).sum(2).argmin(1)
    result = jaxem.step(jaxem.models.kmeans(2), {"means": means}, spread(X))
    assert_close(result["means"], np.stack([X[nearest == k].mean(0, np.float64) for k in range(2)]))


def test_a_bad_row_is_named():
    with pytest.raises(ValueError, match=r"infinite value.* row 39999, column 1"):
        stepped(spread(jnp.asarray(X).at[-1, 1].set(jnp.inf)))


@pytest.mark.parametrize("devices", [0, 5, [], "cpu", True])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="devices must"):
        stepped(X, devices=devices)
