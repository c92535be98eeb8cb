"""The benchmarks compare like with like. Nothing here is timed, and no peer is imported."""

import math

import jax
import numpy as np
import pytest

import jaxem
from benchmarks.contenders import ours, plain
from benchmarks.report import Finding, Goal, verdict
from benchmarks.scores import agree, score
from benchmarks.tables import TABLES
from benchmarks.tasks import Task
from benchmarks.workers import Contender, Failure, TooCostly, Worker


@pytest.mark.parametrize("family", ["norm", "cauchy"])
@pytest.mark.exhaustive
def test_plain_adam_loop_takes_the_same_steps(family):
    task = Task(family, 300, 2, 3, steps=3)
    own, baseline = ours.adam(task)(), plain.adam(task)()
    for name, start in task.start().items():
        assert np.abs(baseline[name] - start).max() > 5e-3
        np.testing.assert_allclose(own[name], baseline[name], atol=1e-4)


def test_plain_gaussian_loop_takes_the_same_steps():
    task = Task("full", 300, 2, 3, steps=3)
    own, baseline = ours.textbook(task)(), plain.gradient(task)()
    for name in task.start():
        np.testing.assert_allclose(own[name], baseline[name], atol=1e-4)


@pytest.mark.parametrize("family", ["full", "diag", "cauchy", "poisson", "bernoulli", "categorical"])
def test_score_is_the_mean_log_likelihood(family):
    task = Task(family, 200, 2, 3)
    expected = jaxem.log_likelihood(ours.model_of(task), task.start(), task.data()).mean()
    assert score(task, task.start()) == pytest.approx(float(expected), rel=1e-5)


def test_kmeans_score_is_minus_the_mean_inertia():
    task = Task("kmeans", 200, 2, 3)
    distances = ((task.data()[:, None] - task.start()["means"]) ** 2).sum(2)
    assert score(task, task.start()) == pytest.approx(-distances.min(1).mean(), rel=1e-5)


@pytest.mark.parametrize("family", ["full", "diag"])
def test_invalid_parameters_agree_with_nothing(family):
    task = Task(family, 200, 2, 3)
    invalid = score(task, {**task.start(), "covariances": -task.start()["covariances"]})
    assert not agree(task, invalid, invalid)


def test_precision_does_not_change_the_task():
    single, double = Task("full", 50, 2, 3), Task("full", 50, 2, 3, dtype="float64")
    assert {leaf.dtype for leaf in jax.tree.leaves((double.data(), double.start()))} == {np.dtype("float64")}
    jax.tree.map(np.testing.assert_array_equal, (single.data(), single.start()), (double.data(), double.start()))


@pytest.mark.parametrize(
    ("figure", "goal", "expected"),
    [
        (1.9, Goal(2, 4), "miss"),
        (2.0, Goal(2, 4), "pass"),
        (4.0, Goal(2, 4), "pass, aim met"),
        (3.1, Goal(3, lower=True), "miss"),
        (2.9, Goal(3, lower=True), "pass"),
        (2.5, Goal(aim=2, lower=True), "short of the aim"),
        (math.nan, Goal(2), "not measured"),
    ],
)
def test_verdict(figure, goal, expected):
    assert verdict(Finding(figure, "", "", []), goal) == expected


def test_a_fast_but_worse_fit_misses():
    assert verdict(Finding(9.0, "", "", [], "worse inertia"), Goal(2)) == "miss: worse inertia"


def test_each_name_selects_one_row():
    names = [row.name for rows in TABLES.values() for row in rows]
    assert all(sum(other.startswith(name) for other in names) == 1 for name in names)


def test_worker_reports_an_error():
    with (
        Worker(Contender("none", "absent.fit")) as worker,
        pytest.raises(Failure, match="ModuleNotFoundError"),
    ):
        worker.prepare(Task("full", 50, 2, 3))


def test_worker_gives_up_on_an_endless_call():
    with Worker(Contender("endless", "plain.adam")) as worker:
        worker.prepare(Task("norm", 50, 2, 3, steps=10**9))
        with pytest.raises(TooCostly):
            worker.call(timeout=0.1)
