import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import jaxem
from jaxem import constraints
from tests import helpers
from tests.chains import sticky

pytestmark = pytest.mark.usefixtures("unoptimized")

POISSONS = jaxem.models.mixture(jaxem.families.Poisson(), 2)


def inverse_hessian(function, point, steps):
    """Minus the inverse Hessian, from float64 central differences."""
    moves = np.diag(np.broadcast_to(steps, len(point)))
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    table = [[sum(s * t * function(point + s * a + t * b) for s, t in signs) for a in moves] for b in moves]
    return moves @ np.linalg.inv(-np.array(table) / 4) @ moves


def poisson_covariance(params, x, weights):
    def total(point):
        return weights @ np.log(stats.poisson.pmf(x[:, None], point[:2]) @ [point[2], 1 - point[2]])

    point = np.r_[np.ravel(params["rates"]), params["weights"][0]].astype(float)
    jacobian = np.r_[np.eye(3), [[0, 0, -1]]]
    return jacobian @ inverse_hessian(total, point, 1e-4) @ jacobian.T


def test_linkage():
    def log_joint(theta, x, z):
        return jnp.log(jnp.where(z == 0, (x == 0) / 2, jnp.array([theta, 1 - theta, 1 - theta, theta])[x] / 4))

    model = jaxem.Model(log_joint, jaxem.Discrete(2), constraints=constraints.unit_interval)
    error = jaxem.standard_errors(model, 0.6268215, np.arange(4), weights=[125, 18, 20, 34])
    np.testing.assert_allclose(error, 0.051467, atol=1e-6)


def test_death_notices(reference):
    table, _ = reference("death_notices")
    x, weights = table.to_numpy(float).T
    result = jaxem.fit(POISSONS, x, {"rates": [1.0, 3.0]}, weights=weights)
    expected = poisson_covariance(result.params, x, weights)
    np.testing.assert_allclose(jaxem.parameter_covariance(POISSONS, result, x, weights=weights), expected, rtol=2e-3)


def test_boundaries_and_what_they_leave_undetermined():
    x = np.arange(10.0)
    weights = np.round(1000 * stats.binom.pmf(x, 9, 0.3))
    mean = weights @ x / weights.sum()
    for small in (1e-9, 1e-20, 0):
        params = {"weights": [1.0, small], "rates": [mean, 6.0]}
        with pytest.warns(jaxem.FitWarning, match=r"weights'\]: on a boundary"):
            errors = jaxem.standard_errors(POISSONS, params, x, weights=weights)
        assert np.isnan(errors["weights"]).all()
        np.testing.assert_allclose(errors["rates"][:, 0], [np.sqrt(mean / weights.sum()), np.nan], rtol=1e-4)


def test_identical_components_and_points_that_are_no_maximum():
    x = np.arange(10.0)
    weights = np.round(1000 * stats.binom.pmf(x, 9, 0.3))
    params = {"weights": [0.3, 0.7], "rates": np.full(2, weights @ x / weights.sum())}
    with pytest.warns(jaxem.FitWarning, match="not identified"):
        assert np.isnan(jaxem.standard_errors(POISSONS, params, x, weights=weights)["weights"]).all()
    with pytest.warns(jaxem.FitWarning, match="from a maximum"):
        jaxem.standard_errors(POISSONS, {"weights": [0.3, 0.7], "rates": [2.0, 4.0]}, x, weights=weights)


@pytest.mark.parametrize(
    ("scale", "offset"), [*(pytest.param(scale, 0, marks=pytest.mark.exhaustive) for scale in (1, 1e-6)), (1e6, 3e9)]
)
def test_gaussians_in_any_units(rng, scale, offset):
    model, x = jaxem.models.gaussian_mixture(2), helpers.blobs(rng, gap=2.5)[0]
    params = helpers.gaussian_start([[0, 0], [2.5, 2.5]])
    for _ in range(500):
        params = helpers.gaussian_step(params, x)

    def unpack(point):
        covariances = point[[0, 1, 1, 2, 3, 4, 4, 5]].reshape(2, 2, 2)
        return {"covariances": covariances, "means": point[6:10].reshape(2, 2), "weights": [point[10], 1 - point[10]]}

    point = np.r_[params["covariances"].ravel()[[0, 1, 3, 4, 5, 7]], params["means"].ravel(), params["weights"][0]]
    covariance = inverse_hessian(lambda point: helpers.gaussian_log_likelihood(unpack(point), x), point, 1e-4)
    expected = unpack(np.sqrt(np.diag(covariance)))
    params |= {"means": params["means"] * scale + offset, "covariances": params["covariances"] * scale**2}
    errors = jaxem.standard_errors(model, params, x * scale + offset)
    np.testing.assert_allclose(errors["covariances"], expected["covariances"] * scale**2, rtol=2e-3)
    np.testing.assert_allclose(errors["means"], expected["means"] * scale, rtol=2e-3)
    np.testing.assert_allclose(errors["weights"], expected["weights"][0], rtol=2e-3)


def regression(params, row, z):
    line = params["slope"] * row["x"] + params["level"] + params["a"] * params["b"] * row["w"]
    return norm.logpdf(row["y"], line, params["scale"])


def test_a_distant_covariate_is_not_mistaken_for_an_unidentified_product(rng):
    model = jaxem.Model(regression, jaxem.Discrete(1), constraints={"scale": constraints.positive})
    x, w, noise = rng.normal(size=(3, 300)).astype(np.float32).astype(float)
    x = (2000 + x).astype(np.float32).astype(float)
    design, y = np.c_[x, np.ones(300), w], 0.5 * (x - 2000) + w + noise
    (slope, level, product), squares, *_ = np.linalg.lstsq(design, y)
    scale = np.sqrt(squares[0] / 300)
    params = {"slope": slope, "level": level, "a": 2.0, "b": product / 2 + 1e-4, "scale": scale}
    data = {"x": x, "w": w, "y": y}
    errors = scale * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    expected = {"slope": errors[0], "level": errors[1], "a": np.nan, "b": np.nan, "scale": scale / np.sqrt(600)}
    with pytest.warns(jaxem.FitWarning, match=r"params\['a'\], params\['b'\]: not identified"):
        found = jaxem.standard_errors(model, params, data)
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], rtol=5e-3)


def test_held_entries_labels_and_groups_under_vmap(rng):
    groups, x = np.arange(120) // 3, rng.normal(size=120) + 2 * (np.arange(120) < 48)
    labels = np.where(np.arange(120) == 0, 1, -1)
    model = jaxem.Model(
        lambda params, x, z: norm.logpdf(x, params["means"][z], params["scale"]),
        jaxem.Discrete(2, log_latent=lambda params, z: jnp.log(params["weights"][z])),
        constraints={"weights": constraints.simplex},
        fixed="scale",
    )

    def total(point):
        scores = stats.norm.logpdf(x.reshape(40, 3, 1), [0, point[0]]).sum(1) + np.log([point[1], 1 - point[1]])
        return scores[0, 1] + special.logsumexp(scores[1:], axis=1).sum()

    point = optimize.minimize(lambda point: -total(point), [2.0, 0.6], method="Nelder-Mead", tol=1e-9).x
    errors = np.sqrt(np.diag(inverse_hessian(total, point, 1e-4)))
    params = {"means": np.array([0, point[0]]), "scale": 1.0, "weights": np.array([point[1], 1 - point[1]])}
    options = {"labels": labels, "groups": groups, "fixed": {"means": [True, False]}}
    found = jax.vmap(lambda w: jaxem.standard_errors(model, params, x, weights=w, **options))(
        jnp.ones((2, 40)) * jnp.array([[1.0], [4.0]])
    )
    expected = {"means": np.array([0, errors[0]]), "scale": 0.0, "weights": errors[[1, 1]]}
    helpers.assert_close(found, jax.tree.map(lambda leaf: np.stack([leaf, leaf / 2]), expected), 1e-3, 0)


def test_refusals():
    x = np.arange(10.0)
    with pytest.raises(ValueError, match="no likelihood"):
        jaxem.standard_errors(jaxem.models.kmeans(2), {"means": [2.0, 7.0]}, x)
    with pytest.raises(ValueError, match="not finite at params"):
        jaxem.standard_errors(POISSONS, {"weights": [0.5, 0.5], "rates": [0.0, 0.0]}, x, weights=x)
    params = {"weights": [0.5, 0.5], "rates": [2.0, 7.0]}
    assert not jaxem.parameter_covariance(POISSONS, params, x, weights=x, fixed=("weights", "rates")).any()


def test_a_rate_of_exactly_zero_spoils_no_other_error():
    """A zero-inflated Poisson, whose first component has 0 log 0 in it."""
    x, counts = np.arange(6), np.array([60, 14, 13, 8, 4, 1])

    def total(point):
        return counts @ np.log(point[0] * (x == 0) + (1 - point[0]) * stats.poisson.pmf(x, point[1]))

    share, rate = best = optimize.minimize(lambda point: -total(point), [0.5, 2], method="Nelder-Mead", tol=1e-8).x
    model = jaxem.Model(helpers.poisson_log_joint, jaxem.Discrete(2), constraints=helpers.POISSON_CONSTRAINTS)
    params = {"weights": np.array([share, 1 - share]), "rates": np.array([0, rate])}
    with pytest.warns(jaxem.FitWarning, match="on a boundary"):
        errors = jaxem.standard_errors(model, params, x, weights=counts)
    desired = np.sqrt(np.diag(inverse_hessian(total, best, 1e-4)))
    np.testing.assert_allclose([errors["weights"][0], *errors["rates"]], [desired[0], np.nan, desired[1]], rtol=1e-3)


@pytest.mark.parametrize("outlier", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_long_chain(rng, outlier):
    """A first step that fits only a state in which no sequence begins is too much for scaled probabilities."""
    model = jaxem.models.hmm(jaxem.families.Poisson(), 2)
    states = np.array([sticky(rng, 100, stay=0.9) for _ in range(50)])
    x = rng.poisson(2 + 3 * (states != states[:, :1])).astype(float)
    x[0, 0] += 150 * outlier

    def total(point):
        moves = np.log([[point[2], 1 - point[2]], [point[3], 1 - point[3]]])
        scores = stats.poisson.logpmf(x.T[:, :, None], point[:2])
        forward = scores[0] + [0, -np.inf]
        for step in scores[1:]:
            forward = np.logaddexp.reduce(forward[:, :, None] + moves, axis=1) + step
        return special.logsumexp(forward, axis=1).sum()

    limits = [(1, 3), (4, 6), (0.5, 0.99), (0.01, 0.5)]
    best = optimize.minimize(lambda point: -total(point), [2, 5, 0.9, 0.1], bounds=limits, tol=1e-12).x
    params = {"initial": [1.0, 0.0], "transitions": np.c_[best[2:], 1 - best[2:]], "rates": best[:2]}
    errors = jaxem.standard_errors(model, params, x[..., None], fixed="initial")
    desired = np.sqrt(np.diag(inverse_hessian(total, best, 1e-4)))
    np.testing.assert_allclose(np.r_[errors["rates"][:, 0], errors["transitions"][:, 0]], desired, rtol=1e-3)
