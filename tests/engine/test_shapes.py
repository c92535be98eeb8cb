"""Parameters that come without data are checked too."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxem
from benchmarks.accelerator.catalogue import catalogue
from jaxem import families, models
from tests.families.cases import CASES
from tests.helpers import NORMAL_START, NORMALS, assert_close, quiet_fit

CHAIN = {"initial": np.full(2, 0.5), "transitions": np.full((2, 2), 0.5)}
LOGITS = {"initial": np.full(2, 0.5), "transition_intercepts": [0.0, 0.0], "transition_coefficients": np.ones((2, 3))}
FACTORS = {"mean": np.zeros(3), "loadings": np.ones((3, 2))}
SYSTEM = dict.fromkeys(["initial_covariance", "dynamics", "dynamics_covariance"], np.eye(2))
SYSTEM |= dict.fromkeys(["initial_mean", "dynamics_bias"], np.zeros(2))
SYSTEM |= {"emission": np.ones((3, 2)), "emission_bias": np.zeros(3), "emission_covariance": np.eye(3)}
INPUTS = {"dynamics_inputs": np.ones((2, 4)), "emission_inputs": np.ones((3, 4))}
ZEROS = {"initial_mean", "dynamics_bias", "emission_bias", *INPUTS}
POISSON = families.Poisson()

BUILT_INS = {name: (case.model(), case.params()) for name, case in CASES.items()} | {
    "prior": (CASES["poisson"].model(prior=True), CASES["poisson"].params() | {"prior_strength": 1.0}),
    "product by key": (
        models.mixture(families.Product({"a": POISSON, "b": POISSON}), 2),
        {"weights": [0.5, 0.5], "a.rates": np.ones((2, 3)), "b.rates": np.ones((2, 4))},
    ),
    "k-means": (models.kmeans(2), {"means": np.ones((2, 3))}),
    "soft k-means": (models.kmeans(2, soft=True), {"means": np.ones((2, 3)), "temperature": 1.0}),
    "factors": (models.factor_analysis(2), FACTORS | {"noise_variances": np.ones(3)}),
    "PCA": (models.probabilistic_pca(2), FACTORS | {"noise_variances": 1.0}),
    "HMM": (models.hmm(POISSON, 2), CHAIN | {"rates": np.ones((2, 3))}),
    "nested": (models.hmm(POISSON, 2, mixture=4), CHAIN | {"weights": np.full((2, 4), 0.25), "rates": np.ones((8, 3))}),
    "driven": (models.hmm(POISSON, 2, covariates=True), LOGITS | {"rates": np.ones((2, 4))}),
    "autoregression": (
        models.hmm(families.Autoregressive(3), 2),
        CHAIN | {"intercepts": [0.0, 1.0], "coefficients": np.zeros((2, 3)), "covariances": [1.0, 2.0]},
    ),
    "state space": (models.linear_gaussian_ssm(2), SYSTEM),
    "with inputs": (models.linear_gaussian_ssm(2), SYSTEM | INPUTS),
}


def mistakes(params):
    """Yield wrong parameters, each with what its error must say."""
    yield params | {"extra": 1.0}, "unknown parameter, 'extra'"
    yield np.ones(3), "must be a dict"
    for name, value in params.items():
        if name not in ZEROS:
            yield {other: params[other] for other in params if other != name}, f"lacks '{name}'"
        value = np.atleast_1d(value)
        for wrong in (np.concatenate([value, value[:1]]), np.broadcast_to(value, (5, 5, *value.shape))):
            yield params | {name: wrong}, "has shape .* must have shape"


@pytest.mark.parametrize("name", BUILT_INS)
def test_wrong_names_and_shapes_are_refused(name):
    model, params = BUILT_INS[name]
    assert jaxem.num_parameters(model, params) > 0
    for wrong, message in mistakes(params):
        with pytest.raises(ValueError, match=message):
            jaxem.num_parameters(model, wrong)
        if "k-means" not in name:
            with pytest.raises(ValueError, match=message):
                jaxem.sample(model, wrong, 0, 3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("poisson", {"rates": np.ones((1, 2))}, r"params\['rates'\] has shape \(1, 2\), but .* \(2, D\)\."),
        ("gaussian_diag", {"covariances": np.ones((2, 1))}, r"\(2, 2\) beside params\['means'\]"),
        ("product", {"visits.rates": np.ones((1, 2))}, r"must have shape \(2, 1\)"),
        ("categorical", {"probs": np.full((2, 4, 2), 0.5)}, r"\(2, D, 3\)"),
        ("binomial", {"probs": np.full((2, 1), 0.5)}, r"must have shape \(2, 2\)"),
        ("product", {"visits.rates": np.ones((2, 2))}, r"must have shape \(2, 1\)"),
        ("with inputs", {"emission_inputs": np.ones((3, 1))}, r"\(3, 4\) beside params\['dynamics_inputs'\] and"),
    ],
)
def test_sizes_must_agree_under_jit_too(name, change, message):
    model, params = BUILT_INS[name]
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda params: jaxem.sample(model, params, 0, 3))(params | change)


def test_axes_of_length_one_may_be_left_out(unoptimized):
    model, params = models.gaussian_mixture(2), {"weights": [0.5, 0.5], "means": (0, 100), "covariances": [1, 1]}
    x, z = jax.jit(lambda: jaxem.sample(model, params, 0, 20))()
    assert x.shape == (20,)
    assert_close(x, 100.0 * z, atol=5)
    assert jaxem.num_parameters(model, params) == 5


@pytest.mark.parametrize(
    ("name", "change", "shapes"),
    [
        ("HMM", {"rates": [1.0, 2.0]}, (5,)),
        ("HMM", {"rates": [[1.0], [2.0]]}, (5, 1)),
        ("product by key", {"a.rates": (1, 2), "b.rates": np.ones((2, 1))}, {"a": (5,), "b": (5, 1)}),
        ("driven", {"rates": [1.0, 2.0], "transition_coefficients": [0.0, 0.0]}, {"x": (5, 1), "y": (5,)}),
    ],
)
def test_draws_have_an_axis_of_columns_if_the_parameters_do(name, change, shapes):
    (model, params), given = BUILT_INS[name], np.ones((5, 1)) if name == "driven" else None
    x, _ = jax.eval_shape(lambda: jaxem.sample(model, params | change, 0, 5, given=given))
    assert jax.tree.map(np.shape, x) == shapes


def test_a_system_is_drawn_without_its_biases(unoptimized):
    model, params = models.linear_gaussian_ssm(2), {name: SYSTEM[name] for name in SYSTEM.keys() - ZEROS}
    assert_close(jaxem.sample(model, params, 0, 3), jaxem.sample(model, SYSTEM, 0, 3))
    with pytest.raises(ValueError, match="lacks 'initial_mean'"):
        jaxem.num_parameters(model, params)


def test_a_built_in_with_another_start_may_have_more_parameters():
    model, params = BUILT_INS["HMM"]
    model = dataclasses.replace(model, init=None, log_prior=lambda params: -params["scale"] * params["rates"].sum())
    assert jaxem.num_parameters(model, params | {"scale": 1.0}) == 10
    assert jax.eval_shape(lambda: jaxem.sample(model, params | {"scale": 1.0}, 0, 5))[0].shape == (5, 3)
    with pytest.raises(ValueError, match="must have shape"):
        jaxem.num_parameters(model, params | {"rates": np.ones((3, 3))})


def test_a_subclass_may_have_other_parameters(unoptimized):
    class Shifted(families.Bernoulli):
        def sample(self, params, key, z, given):
            return params["shift"] + super().sample(params, key, z, given)

    model, params = models.mixture(Shifted(), 2), {"weights": [0.5, 0.5], "probs": [[0.0], [1.0]], "shift": 5.0}
    x, z = jaxem.sample(model, params, 0, 20)
    assert_close(x[:, 0], 5.0 + z)
    assert jaxem.num_parameters(model, params) == 4
    with pytest.raises(ValueError, match="'probs' has the wrong shape"):
        jaxem.sample(model, params | {"probs": [[0.5]], "shift": 0.0}, 0, 20)


def test_a_users_parameter_that_is_too_short_is_refused(unoptimized):
    def emit(params, key, z):
        return params["means"][z] + jax.random.normal(key)

    def draw(params, key):
        z = jax.random.choice(key, 2, p=params["weights"])
        return emit(params, key, z), z

    chain = jaxem.Model(lambda params, x, z: -((x - params["means"][z]) ** 2), jaxem.MarkovChain(2), sample=emit)
    for model, params in [(dataclasses.replace(NORMALS, sample=draw), NORMAL_START), (chain, CHAIN)]:
        with pytest.raises(ValueError, match="'means' has the wrong shape"):
            jaxem.sample(model, params | {"means": [1.0]}, 0, 3)
    with pytest.raises(ValueError, match="lacks 'means'"):
        jaxem.sample(chain, CHAIN, 0, 3)
    with pytest.raises(ValueError, match="'transitions' has shape"):
        jaxem.sample(chain, CHAIN | {"transitions": [[0.5, 0.5]], "means": [0.0, 1.0]}, 0, 3)


def test_draws_need_not_be_what_log_joint_reads():
    def log_joint(params, x, z):
        return -((x.get("y") - params["shift"][0] - z) ** 2)

    model = jaxem.Model(log_joint, jaxem.Discrete(2), prepare=lambda y: {"y": y}, sample=lambda params, key: (0.5, 1))
    assert jax.eval_shape(lambda: jaxem.sample(model, {"shift": [0.0]}, 0, 3))[0].shape == (3,)


def test_a_posterior_from_another_model_is_refused():
    x, params = np.arange(8.0), {"initial": [1.0], "transitions": [[1.0]], "rates": [1.0]}
    posterior = jaxem.e_step(models.hmm(POISSON, 1), params, x)
    with pytest.raises(ValueError, match=r"posterior.params\['initial'\] has shape \(1,\)"):
        jaxem.q_function(models.hmm(POISSON, 2), CHAIN | {"rates": [1.0, 2.0]}, x, posterior)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "entry"), catalogue(50).items(), ids=list(catalogue(50)))
def test_declared_shapes_are_those_of_the_start(name, entry):
    model, data = entry
    start = jax.eval_shape(lambda: quiet_fit(model, data, tol=0, max_steps=0).params)
    assert (model.form.shapes is None) == (name == "own state space")
    assert jaxem.num_parameters(model, jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5), start)) > 0
