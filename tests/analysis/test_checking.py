from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm

import jaxem
from jaxem import constraints
from tests import helpers
from tests.helpers import CLOSED_NORMALS, NORMAL_START, NORMALS

pytestmark = pytest.mark.usefixtures("unoptimized")

X = helpers.two_normals(np.random.default_rng(0), n=100)


def with_scales(change):
    def maximize(params, stats):
        best = helpers.normal_maximize(params, stats)
        return best | {"scales": change(params["scales"], best["scales"])}

    return replace(CLOSED_NORMALS, maximize=maximize)


def unsafe_log_joint(params, x, z):
    return helpers.normal_log_joint(params, x, z) + jnp.where(x > 0, 0 * jnp.sqrt(x * params["scales"][z]), 0)


@dataclass(frozen=True)
class Mistaken(jaxem.families.Gaussian):
    hook: str = "q"

    def log_density(self, params, x, z):
        return super().log_density(params, x, z) + 0.1 * (self.hook == "log_density") * x.sum()

    def q(self, params, stats):
        return super().q(params, stats) * (2 if self.hook == "q" else 1)


@pytest.mark.parametrize(
    ("model", "kind", "words"),
    [
        (with_scales(lambda old, best: 5 * best), "maximize", ["lowers Q", "params['scales']"]),
        (with_scales(lambda old, best: 1.03 * best), "maximize", ["params['scales']"]),
        (with_scales(lambda old, best: -best), "maximize", ["must be positive"]),
        (
            replace(CLOSED_NORMALS, statistics=lambda params, x, z: {"n": 1.0, "x": x, "xx": jnp.abs(x) ** 2.1}),
            "statistics",
            ["disagree with log_joint"],
        ),
        (replace(NORMALS, constraints={"scales": constraints.positive}), "constraint", ["weights", "simplex"]),
        (
            replace(NORMALS, constraints=dict.fromkeys(["weights", "scales"], constraints.positive)),
            "constraint",
            ["without bound", "simplex"],
        ),
        (replace(NORMALS, log_joint=unsafe_log_joint), "gradient", ["params['scales']"]),
        (replace(NORMALS, log_joint=lambda params, x, z: norm.logpdf(x, params["means"])), "definition", ["scalar"]),
    ],
)
def test_mistakes_are_explained(model, kind, words):
    report = jaxem.check_model(model, NORMAL_START, X)
    assert not report
    assert [finding.kind for finding in report.findings] == [kind]
    assert all(word in report.findings[0].message for word in words)
    assert str(report).startswith(f"Fault ({kind})")


@pytest.mark.parametrize(
    ("model", "note"),
    [
        (CLOSED_NORMALS, None),
        (with_scales(lambda old, best: (old + best) / 2), "maximize"),
        (replace(CLOSED_NORMALS, constraints=None), "constraint"),
    ],
)
def test_sound_models_pass(model, note):
    report = jaxem.check_model(model, NORMAL_START, X)
    assert report.ok
    assert {each.kind for each in report.notes} - {"speed"} == {note} - {None}


@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_slow_exact_step_is_not_a_wrong_one(rng, factor):
    def expect(variance, x):
        share = variance / (variance + 1)
        return norm.logpdf(x, 0, jnp.sqrt(variance + 1)), (1.0, (share * x) ** 2 + share)

    model = jaxem.Model(
        lambda variance, x, z: norm.logpdf(z, 0, jnp.sqrt(variance)) + norm.logpdf(x, z),
        jaxem.Exact(expect),
        constraints=constraints.positive,
        maximize=lambda variance, stats: factor * stats[1] / stats[0],
    )
    assert jaxem.check_model(model, 1.0, 1.1 * rng.normal(size=200)).ok == (factor == 1)


def test_what_slows_a_model_down_is_a_note():
    def log_joint(params, x, z):
        return jnp.log(params["weights"][z]) + cauchy.logpdf(x, params["means"][z], params["scales"][z])

    report = jaxem.check_model(replace(NORMALS, log_joint=log_joint, automatic=True), NORMAL_START, X)
    assert report.ok
    assert "Note (speed)" in str(report)
    assert "log1p" in report.notes[0].message


@pytest.mark.parametrize(("hook", "words"), [("none", None), ("q", "form's q"), ("log_density", "form's kernel")])
def test_forms_are_held_to_log_joint(hook, words):
    model = jaxem.models.mixture(Mistaken("diag", hook), 2)
    report = jaxem.check_model(model, helpers.gaussian_start([[0.0], [2.0]], "diag", 3), X)
    assert words in report.findings[0].message if words else report.ok


@pytest.mark.parametrize("wrong", [False, True])
def test_an_exact_e_step_on_one_row_of_counts(wrong):
    def split(t, counts):
        cells = jnp.array([2 + t, 1 - t, 1 - t, t]) / 4
        return counts @ jnp.log(cells), (counts[0] * t / (2 + t) + counts[3], counts[1] + counts[2])

    model = jaxem.Model(split, jaxem.Exact(split), maximize=lambda t, n: n[0] / (sum(n) + 5 * wrong))
    report = jaxem.check_model(model, 0.5, np.array([[125.0, 18, 20, 34]]))
    assert [finding.kind for finding in report.findings] == ["maximize"] * wrong


@pytest.mark.exhaustive
@pytest.mark.parametrize("factor", [1, 2])
def test_a_system_is_held_to_log_joint(factor):
    def system(noise):
        fixed = dict.fromkeys(["initial_covariance", "dynamics_covariance", "emission"], 1.0)
        return {**fixed, "dynamics": 0.5, "emission_covariance": noise}

    def log_joint(noise, x, z):
        return norm.logpdf(x, z[0], jnp.sqrt(factor * noise))

    model = jaxem.Model(log_joint, jaxem.LinearGaussian(system), constraints=constraints.positive)
    report = jaxem.check_model(model, 2.0, np.where(np.arange(len(X)) % 9 == 0, np.nan, X))
    assert ["system" in each.message for each in report.findings] == [True] * (factor - 1)
