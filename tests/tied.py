"""Models whose rows hang together, on enough data to be divided, for the tests of streams and of shards."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxem
from tests import chains

_rng = np.random.default_rng(0)
LENGTHS = np.array([1, 0, *_rng.integers(1, 90, 120), 400, 2])
_ENDS, SIZE = LENGTHS.cumsum(), int(LENGTHS.sum())
_OWNERS = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
CUTS = [0, 5, 5, 70, 71, len(LENGTHS)]
_ROW_CUTS = np.append(0, _ENDS)[CUTS]
_X = _rng.normal(size=(SIZE, 1))
_Y = _rng.normal(size=(SIZE, 1)) + 3 * chains.sticky(_rng, SIZE)[:, None]
# Names are in no order, and groups are interleaved within each chunk.
_SHUFFLE = np.concatenate([_rng.permutation(np.arange(a, b)) for a, b in itertools.pairwise(_ROW_CUTS)])
_NAMES = _rng.permutation(len(LENGTHS))[_OWNERS][_SHUFFLE]
_LEVELS = (_rng.normal(size=len(LENGTHS))[_OWNERS] + _rng.normal(size=SIZE))[_SHUFFLE]
_COUNTS = _rng.integers(3, size=len(LENGTHS))
_COUNTS[:5] = 0


class Case(NamedTuple):
    model: jaxem.Model
    start: Any
    data: Any
    beside: dict[str, Any]

    def call(self, function, data=None, **options):
        """Call a function of (model, params, data), on the data in memory or on a stream of it."""
        beside = {} if isinstance(data, jaxem.Stream) else self.beside
        if function not in (jaxem.step, jaxem.log_likelihood, jaxem.standard_errors, fitted):
            beside = {name: value for name, value in beside.items() if name != "weights"}
        return function(self.model, self.start, self.data if data is None else data, **beside, **options)

    def stream(self):
        def read(i):
            rows, units = slice(*_ROW_CUTS[i : i + 2]), slice(*CUTS[i : i + 2])
            own = {name: value[rows if len(value) == SIZE else units] for name, value in self.beside.items()}
            if "groups" in own and len(self.beside.get("weights", ())) == len(set(_NAMES)):
                own["weights"] = self.beside["weights"][np.searchsorted(np.unique(_NAMES), np.unique(own["groups"]))]
            return jaxem.Chunk(jax.tree.map(lambda leaf: leaf[rows], self.data), **own)

        return jaxem.Stream(read, len(CUTS) - 1)


def names(*default):
    """Return all cases as parameters. Those not named run only in the exhaustive run."""
    return [pytest.param(name, marks=() if name in default else pytest.mark.exhaustive) for name in CASES]


def fitted(model, params, data, max_steps=2, **options):
    result = jaxem.fit(model, data, params, max_steps=max_steps, **{"tol": 0, **options})
    return result.params, result.log_likelihood


def _level(params, x, z):
    return norm.logpdf(x, params["mean"] + z, params["noise"])


def _spread(params, z):
    return norm.logpdf(z, 0, params["spread"])


def _mixed(latent):
    positive = jaxem.constraints.positive
    return jaxem.Model(_level, latent, constraints={"noise": positive, "spread": positive})


def _walk(params):
    one = jnp.ones((1, 1))
    noises = {f"{name}_covariance": params[name] * one for name in ("dynamics", "emission")}
    return {"initial_covariance": one, "dynamics": 0.9 * one, "emission": one, **noises}


def _exact(params, sums):
    return norm.logpdf(sums[1] / jnp.maximum(sums[0], 1), params), sums[1]


_GAUSSIAN = jaxem.families.Gaussian("diag")
_STATES = {"initial": [0.5, 0.5], "means": [[0.0], [2.0]], "covariances": np.ones((2, 1))}
_CHAIN = {**_STATES, "transitions": [[0.9, 0.1], [0.2, 0.8]]}
_LOGITS = {"transition_intercepts": [[-1.0], [1.0]], "transition_coefficients": np.zeros((2, 1, 1))}
_MIXTURE = {"weights": [0.5, 0.5], "means": [[-1.0], [1.0]], "covariances": np.ones((2, 1))}
_MIXED = {"mean": 0.5, "noise": 1.5, "spread": 2.0}
_SYSTEM = {name: np.eye(1) for name in ("initial_covariance", "dynamics_covariance", "emission_covariance", "emission")}
_SYSTEM |= {"initial_mean": [50.0], "dynamics": [[0.5]], "dynamics_bias": [25.0], "emission_bias": [-50.0]}
_GAPS = np.where(_rng.random(_Y.shape) < 0.1, np.nan, _Y)
_LABELS = np.where(np.arange(SIZE) % 50 == 0, _Y[:, 0] > 1.5, -1)
_LAGGED = {name: _CHAIN[name] for name in ("initial", "transitions")} | {"intercepts": _CHAIN["means"]}
_LAGGED |= {"coefficients": np.zeros((2, 1, 1, 1)), "covariances": np.ones((2, 1, 1))}
_IN_SEQUENCES, _IN_GROUPS = {"lengths": LENGTHS}, {"groups": _NAMES}

CASES = {
    "hmm": Case(jaxem.models.hmm(_GAUSSIAN, 2), _CHAIN, _GAPS, {**_IN_SEQUENCES, "weights": _COUNTS}),
    "covariates": Case(
        jaxem.models.hmm(_GAUSSIAN, 2, covariates=True), _STATES | _LOGITS, {"x": _X, "y": _Y}, _IN_SEQUENCES
    ),
    "lags": Case(
        jaxem.models.hmm(jaxem.families.Autoregressive(1), 2), _LAGGED, _Y, {**_IN_SEQUENCES, "labels": _LABELS}
    ),
    "ssm": Case(jaxem.models.linear_gaussian_ssm(1), _SYSTEM, _Y, {**_IN_SEQUENCES, "weights": _COUNTS}),
    "system": Case(
        jaxem.models.state_space(_walk, constraints=jaxem.constraints.positive),
        {"dynamics": 1.0, "emission": 2.0},
        _GAPS,
        _IN_SEQUENCES,
    ),
    "groups": Case(jaxem.models.mixture(_GAUSSIAN, 2), _MIXTURE, _LEVELS[:, None] + 0 * _GAPS, _IN_GROUPS),
    "row weights": Case(
        jaxem.models.mixture(_GAUSSIAN, 2), _MIXTURE, _LEVELS, {**_IN_GROUPS, "weights": _rng.integers(3, size=SIZE)}
    ),
    "laplace": Case(
        _mixed(jaxem.Laplace((), _spread)), _MIXED, _LEVELS, {**_IN_GROUPS, "weights": _COUNTS[1:].astype(float)}
    ),
    "exact": Case(
        jaxem.Model(lambda params, x, z: 0.0, jaxem.Exact(_exact, lambda x: jnp.stack([1, x]))),
        1.0,
        _LEVELS,
        _IN_GROUPS,
    ),
    "quadrature": Case(_mixed(jaxem.Quadrature(3, (), _spread)), _MIXED, _LEVELS, {}),
}
MONTE_CARLO = Case(_mixed(jaxem.MonteCarlo((), _spread)), _MIXED, _LEVELS, _IN_GROUPS)
