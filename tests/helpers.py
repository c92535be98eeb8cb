"""Data, models and float64 textbook formulas that several test files share."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, poisson
from scipy import special, stats

import jaxem
from jaxem import constraints

COVARIANCES = ["full", "tied", "diag", "spherical"]


def blobs(rng, n=400, d=2, gap=6.0):
    """Two unit-variance groups, in group order."""
    z = np.arange(n) * 2 // n
    return rng.normal(size=(n, d)) + gap * z[:, None], z


def normal_log_joint(params, x, z):
    return jnp.log(params["weights"][z]) + norm.logpdf(x, params["means"][z], params["scales"][z]).sum()


def normal_statistics(params, x, z):
    return {"n": 1.0, "x": x, "xx": x**2}


def normal_maximize(params, stats):
    means = stats["x"] / stats["n"]
    scales = jnp.sqrt(stats["xx"] / stats["n"] - means**2)
    return {"weights": stats["n"] / stats["n"].sum(), "means": means, "scales": scales}


NORMAL_CONSTRAINTS = {"weights": constraints.simplex, "scales": constraints.positive}
# These two stand for the general path. tests/automatic has the fast one.
NORMALS = jaxem.Model(normal_log_joint, jaxem.Discrete(2), constraints=NORMAL_CONSTRAINTS, automatic=False)
CLOSED_NORMALS = jaxem.Model(
    normal_log_joint,
    jaxem.Discrete(2),
    constraints=NORMAL_CONSTRAINTS,
    statistics=normal_statistics,
    maximize=normal_maximize,
    automatic=False,
)
NORMAL_START = {
    "weights": np.array([0.5, 0.5]),
    "means": np.array([-1.0, 4.0]),
    "scales": np.array([2.0, 2.0]),
}


def two_normals(rng, n=400, gap=3.0):
    return rng.normal(size=n) + gap * (np.arange(n) % 4 == 0)


def poisson_log_joint(params, x, z):
    return jnp.log(params["weights"][z]) + poisson.logpmf(x, params["rates"][z])


POISSON_CONSTRAINTS = {"weights": constraints.simplex, "rates": constraints.positive}


def normal_step(params, x, weights=None, fixed=()):
    """One textbook step of a mixture of univariate normals."""
    scores = np.log(params["weights"]) + stats.norm.logpdf(x[:, None], params["means"], params["scales"])
    w = special.softmax(scores, axis=1) * (1 if weights is None else weights[:, None])
    new = {"weights": w.sum(0) / w.sum(), "means": x @ w / w.sum(0)}
    new.update({name: params[name] for name in fixed})
    scales = np.sqrt((w * (x[:, None] - new["means"]) ** 2).sum(0) / w.sum(0))
    return {"scales": scales, **new}


def normal_maximum(params, x, steps=20000, **options):
    for _ in range(steps):
        params, old = normal_step(params, x, **options), params
        if max(np.abs(params[name] - old[name]).max() for name in params) < 1e-13:
            break
    return params


def dense(params, covariance):
    """The covariances as (K, D, D) in float64."""
    k, d = np.shape(params["means"])
    given = np.asarray(params["covariances"], np.float64)
    if covariance in ("full", "tied"):
        return np.broadcast_to(given, (k, d, d))
    return given.reshape(k, -1, 1) * np.eye(d)


def gaussian_scores(params, x, covariance="full"):
    """log p(x, z), (N, K), with NaN entries left out."""
    x, means = np.asarray(x, np.float64), np.asarray(params["means"], np.float64)
    with np.errstate(divide="ignore"):
        scores = np.tile(np.log(np.asarray(params["weights"], np.float64)), (len(x), 1))
    patterns, which = np.unique(~np.isnan(x), axis=0, return_inverse=True)
    for k, matrix in enumerate(dense(params, covariance)):
        for i, seen in enumerate(patterns):
            if seen.any():
                root = stats.Covariance.from_cholesky(np.linalg.cholesky(matrix[np.ix_(seen, seen)]))
                scores[which == i, k] += stats.multivariate_normal(means[k, seen], root).logpdf(x[which == i][:, seen])
    return scores


def gaussian_log_likelihood(params, x, covariance="full"):
    return special.logsumexp(gaussian_scores(params, x, covariance), axis=1).sum()


def gaussian_step(params, x, covariance="full"):
    """One textbook step on complete data."""
    x = np.asarray(x, np.float64)
    w = special.softmax(gaussian_scores(params, x, covariance), axis=1)
    counts = w.sum(0)
    means = w.T @ x / counts[:, None]
    full = np.stack([(w[:, [k]] * (x - mean)).T @ (x - mean) / counts[k] for k, mean in enumerate(means)])
    diag = np.diagonal(full, axis1=1, axis2=2)
    kinds = {"full": full, "tied": np.average(full, 0, counts), "diag": diag, "spherical": diag.mean(1)}
    return {"weights": counts / counts.sum(), "means": means, "covariances": kinds[covariance]}


def gaussian_start(means, covariance="full", variance=1.0):
    k, d = np.shape(means)
    unit = {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }
    return {
        "weights": np.full(k, 1 / k),
        "means": np.asarray(means),
        "covariances": variance * unit[covariance],
    }


def by_first_mean(params):
    """Sort the components of a mixture with no shared parameter."""
    means = np.asarray(params["means"])
    order = np.argsort(means.reshape(len(means), -1)[:, 0])
    return {name: np.asarray(value)[order] for name, value in params.items()}


def assert_close(actual, desired, rtol=1e-4, atol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(desired)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True):
        np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False, err_msg=jax.tree_util.keystr(path))


def assert_monotone(result, slack=2e-6):
    history = np.asarray(result.history, np.float64)[: int(result.num_steps) + 1]
    assert np.isfinite(history).all()
    assert np.diff(history).min(initial=0) >= -slack * np.abs(history).max()


def assert_derivatives(loss, inputs, h=1e-5, rtol=3e-3):
    """Compare the float32 gradient with float64 finite differences, along a random direction in each input."""
    leaves, structure = jax.tree.flatten(inputs)
    gradients = jax.tree.leaves(jax.grad(loss)(jax.tree.map(lambda leaf: leaf.astype(np.float32), inputs)))
    for i, gradient in enumerate(map(np.asarray, gradients)):
        direction = np.random.default_rng(i).normal(size=gradient.shape)
        with jax.enable_x64(True):
            low, high = (
                float(loss(structure.unflatten([*leaves[:i], leaves[i] + t * direction, *leaves[i + 1 :]])))
                for t in (-h, h)
            )
        # Along a random direction, the typical slope is the gradient's length.
        slack = rtol * np.linalg.norm(gradient) + 2e-4
        assert abs((gradient * direction).sum() - (high - low) / (2 * h)) < slack, f"input {i}"


def agreement(labels, truth):
    """The share of rows on which two labellings into two groups agree, up to a swap."""
    same = np.mean(np.asarray(labels) == truth)
    return max(same, 1 - same)


def sampled(cases, always):
    """Parameters for a test, of which only some run unless the suite is exhaustive."""
    return [case if case in always else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def quiet_fit(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxem.FitWarning)
        return jaxem.fit(*args, **options)


@contextlib.contextmanager
def compilations():
    """Collect the names of the programs that XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
