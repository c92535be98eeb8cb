"""The vector autoregression family, for hidden Markov models."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import Constraint, positive_definite
from jaxem.families.ellipsoids import Ellipsoids, safely_definite
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition, prior_strength
from jaxem.families.regression import fit_groups, squashed
from jaxem.families.residuals import Lines, Scales, Scored, residual_kernel
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or
from jaxem.linalg import LOG_2PI
from jaxem.rows import Survey


@dataclass(frozen=True)
class Autoregressive(Family):
    """yₜ is normal about `intercepts` (K, D) + Σᵢ `coefficients[:, i - 1]` (K, order, D, D) yₜ₋ᵢ, with `covariances`.

    The likelihood is conditional: a step counts only if it and its lags are whole, so the first `order` steps of a
    sequence, and those at or just after a gap, say nothing. The floor and the prior are those of `LinearRegression`.
    A row is the window (order + 1, D), newest first.
    """

    order: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.order, int) or self.order < 1:
            raise ValueError(f"order must be a positive integer, but it is {self.order!r}.")

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"covariances": positive_definite}

    @property
    def shapes(self) -> Shapes:
        return {"intercepts": ("K", "D"), "coefficients": ("K", self.order, "D", "D"), "covariances": ("K", "D", "D")}

    @property
    def lags(self) -> int:
        return self.order

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        own = {name: jnp.asarray(params[name])[z][None] for name in ("coefficients", "intercepts", "covariances")}
        return _score(own, _noise(own), x[None]).scores[0, 0]

    def sample(self, params: Params, key: Array, z: Array, given: Array | None) -> Array:
        mean = params["intercepts"][z]
        if given is not None:
            mean += _slopes(params)[z] @ given.ravel()
        return mean + _noise(params).roots[z] @ jax.random.normal(key, mean.shape, mean.dtype)

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        means = _predictions(params, x[:, 1:].reshape(len(x), -1).T)
        return x.at[:, 0].set((probabilities[:, None] * means).sum(0).T)

    def views(self, data: Array, weights: Array) -> Array:
        # Regimes may differ in drift, in noise, in persistence or in level.
        data, weights = lax.stop_gradient((data, weights))
        residuals = _residuals(_fit_groups(Partition.whole(data, weights), {}), data)[0].T
        residuals = squashed(jnp.where(_usable(data)[:, None], residuals, jnp.nan), weights)
        level = squashed(data[:, 1], weights)
        return jnp.stack([residuals, jnp.abs(residuals), residuals * level, level])

    def start(self, partition: Partition, given: Params, summary: Scales) -> dict[str, Array]:
        lines = _fit_groups(partition, given)
        shares = jnp.where(_usable(partition.data)[None], partition.shares + 0.02 * partition.weights[None], 0)
        scatters = Ellipsoids.scatter(shares, _residuals(lines, partition.data))
        spreads = ratio_or(scatters, shares.sum(1)[:, None, None], Ellipsoids.embed(summary.outcomes[None]))
        return {**lines, "covariances": safely_definite(spreads + Ellipsoids.embed(summary.floor[None]))}

    def summarize(self, survey: Survey, num_values: int) -> Scales:
        return Scales.of(jnp.tile(survey.variances[0], self.order), survey.variances[0], survey.means[0], num_values)

    def origin(self, survey: Survey, held: frozenset[str]) -> Array | None:
        # About another origin, a held intercept would have to follow the coefficients.
        level = jnp.where(survey.means[0] ** 2 > 16 * survey.variances[0], survey.means[0], 0)
        return None if "intercepts" in held else jnp.broadcast_to(level, survey.means.shape)

    def translate(self, params: Params, shift: Array) -> Params:
        return {**params, "intercepts": params["intercepts"] + (shift[:1] - _slopes(params) @ shift[1:].ravel())}

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        noise = _noise(params)
        score = functools.partial(_score, params, noise)
        return residual_kernel(_lines(params), score, setting, noise.precisions, noise.cancellation())

    def penalty(self, params: Params, summary: Scales) -> Array:
        return 0.5 * _noise(params).precisions @ summary.floor

    def log_prior(self, params: Params, summary: Scales) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        return prior_strength(params) * _mean_scores(params, summary.prior_scatter(_lines(params))).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        return stats.values.observed @ _mean_scores(params, stats.values.scatter(_lines(params)))

    def maximize(self, params: Params, stats: Statistics, summary: Scales, held: frozenset[str]) -> Params:
        strength = prior_strength(params)
        (slopes, intercepts), squares = stats.values.refit(_lines(params), stats.counts, summary, strength, held)
        spreads = ratio_or(squares, (stats.values.observed + strength)[:, None, None], params["covariances"])
        return {
            "coefficients": _as_coefficients(slopes),
            "intercepts": intercepts,
            "covariances": safely_definite(spreads),
        }

    def collapsed(self, params: Params, summary: Scales) -> Array:
        return self.penalty(params, summary) > 0.125


def _slopes(params: Params) -> Array:
    """Return the coefficients as (K, D, order D)."""
    coefficients = jnp.asarray(params["coefficients"]).swapaxes(1, 2)
    return coefficients.reshape(*coefficients.shape[:2], -1)


def _lines(params: Params) -> Lines:
    return Lines(_slopes(params), params["intercepts"])


def _as_coefficients(slopes: Array) -> Array:
    return slopes.reshape(*slopes.shape[:2], -1, slopes.shape[1]).swapaxes(1, 2)


def _noise(params: Params) -> Ellipsoids:
    return Ellipsoids(jnp.zeros_like(params["intercepts"]), jnp.asarray(params["covariances"]))


def _usable(x: Array) -> Array:
    return ~jnp.isnan(x).any((1, 2))


def _lags(x: Array) -> Array:
    return jnp.nan_to_num(x[:, 1:].reshape(len(x), -1).T)


def _predictions(params: Params, lags: Array) -> Array:
    return _slopes(params) @ lags + params["intercepts"][:, :, None]


def _residuals(params: Params, x: Array) -> Array:
    """Return (K, D, B), with zeros for the steps that are not usable."""
    return jnp.where(_usable(x)[None, None], jnp.nan_to_num(x[:, 0].T)[None] - _predictions(params, _lags(x)), 0)


def _score(params: Params, noise: Ellipsoids, x: Array) -> Scored:
    usable, residuals = _usable(x), _residuals(params, x)
    constants = noise.half_log_det[:, None] + 0.5 * x.shape[2] * LOG_2PI
    scores = jnp.where(usable[None], -0.5 * (noise.to_white(residuals) ** 2).sum(1) - constants, 0)
    return Scored(scores, usable, _lags(x), residuals)


def _mean_scores(params: Params, scatter: Array) -> Array:
    """Return the mean log densities, (K,), up to a constant, of residuals with these mean squares."""
    noise = _noise(params)
    return -noise.half_log_det - 0.5 * noise.trace_with(scatter)


def _fit_groups(partition: Partition, given: Params) -> dict[str, Array]:
    windows = jnp.where(_usable(partition.data)[:, None, None], partition.data, jnp.nan)

    def one(y: Array, known: Params) -> dict[str, Array]:
        pairs = {"x": windows[:, 1:].reshape(len(y), -1), "y": y}
        return fit_groups(partition._replace(data=pairs), known, pull=1e-3)

    known = {"coefficients": _slopes(given)} if "coefficients" in given else {}
    known |= {"intercepts": given["intercepts"]} if "intercepts" in given else {}
    lines = jax.vmap(one, 1, 1)(windows[:, 0], known)
    return {**lines, "coefficients": _as_coefficients(lines["coefficients"])}
