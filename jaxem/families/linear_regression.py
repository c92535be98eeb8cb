"""The linear regression family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.constraints import Constraint, positive
from jaxem.families.ellipsoids import LOG_2PI, Ellipsoids, Moments, Whitened
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.regression import (
    Pairs,
    Regression,
    as_block,
    fit_groups,
    least_squares,
    predictors,
    squashed,
)
from jaxem.form import Kernel, Params, Setting, Statistics, ratio_or, smallest_count
from jaxem.latents.discrete import Posterior
from jaxem.rows import Survey


class Residuals(NamedTuple):
    """The weight of the observed outcomes, (K,), and the moments of x and the residual from the lines given.

    Those of x and y would lose a close fit's residual variance to cancellation.
    """

    observed: Array
    moments: Moments
    coefficients: Array
    intercepts: Array


class Noise(NamedTuple):
    """Variances from the data: the floor, and those of x, (P,), and y in the prior's pseudo-rows."""

    floor: Array
    covariates: Array
    outcome: Array


@dataclass(frozen=True)
class LinearRegression(Regression):
    """Normal outcomes about lines, with `coefficients` (K, P), `intercepts` (K,) and `variances` (K,).

    A fit adds to every variance a floor just above the rounding of y. The conjugate prior adds
    `prior_strength` pseudo-rows in which y does not depend on x, with the columns' variances divided by K².
    """

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"variances": positive}

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Pairs, z: Array) -> Array:
        own = {name: jnp.asarray(params[name])[z][None] for name in ("coefficients", "intercepts", "variances")}
        return _score(own, as_block(x))[0][0, 0] + self.base(as_block(x))[0]

    def draw(self, params: Params, key: Array, z: Array, predictor: Array) -> Array:
        return predictor + jnp.sqrt(params["variances"][z]) * jax.random.normal(key, dtype=predictor.dtype)

    def fill(self, params: Params, x: Pairs, probabilities: Array, gaps: int) -> Pairs:
        return {"x": x["x"], "y": (probabilities * predictors(params, x["x"])).sum(0)}

    def views(self, data: Pairs, weights: Array) -> Array:
        # Lines may be parallel, may cross, or may each hold in a region of their own.
        pulls, regions = self.embed(data, weights), jnp.pad(squashed(data["x"], weights), ((0, 0), (1, 0)))
        return jnp.stack([pulls, pulls.at[:, 1:].set(0), pulls.at[:, 0].set(0), regions])

    def start(self, partition: Partition, given: Params, summary: Noise) -> dict[str, Array]:
        lines = fit_groups(partition, given, pull=1e-6)
        residuals = partition.data["y"][None] - predictors(lines, partition.data["x"])
        own = jnp.take_along_axis(residuals, partition.groups[None], axis=0).T
        return {**lines, "variances": partition.mean_squares(own, pull=0.1)[:, 0] + summary.floor}

    def summarize(self, survey: Survey, num_values: int) -> Noise:
        square, limits = survey.variances["y"] + survey.means["y"] ** 2, jnp.finfo(survey.total.dtype)
        floor = jnp.maximum((32 * limits.eps) ** 2 * jnp.where(square > 0, square, 1), 64 * limits.tiny)
        return Noise(floor, survey.variances["x"] / num_values**2, survey.variances["y"] / num_values**2)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        num_components, size = params["coefficients"].shape
        zeros = jnp.zeros((num_components, size + 1), params["variances"].dtype)
        frame, previous = Ellipsoids(zeros, Ellipsoids.embed(zeros[:1] + 1)), setting.previous
        pivot = frame.pivot(previous and Statistics(previous.values.observed, previous.values.moments))

        def block(x: Pairs) -> tuple[Array, Callable[[Posterior], tuple]]:
            scores, residuals = _score(params, x)

            def accumulate(posterior: Posterior) -> tuple:
                shares = jnp.where(jnp.isnan(x["y"])[None], 0, posterior.responsibilities)
                covariates = jnp.broadcast_to(jnp.nan_to_num(x["x"]).T[None], (num_components, size, len(x["y"])))
                joined = jnp.concatenate([covariates, residuals[:, None]], axis=1)
                white = Whitened(joined, zeros[:, :1], size + 1, lambda _: 0.0)
                return posterior.counts, frame.sums(white, shares, shares, pivot)

            return scores + setting.offsets[:, None], accumulate

        def finish(raw: tuple) -> tuple[Statistics, Array]:
            counts, sums = raw
            moments, accurate = frame.moments(sums, pivot)
            return Statistics(
                counts, Residuals(sums[0], moments, params["coefficients"], params["intercepts"])
            ), accurate

        def cancellation(stats: Statistics) -> Array:
            means, spreads = stats.values.moments
            sizes = jnp.sqrt(means**2 + jnp.abs(linalg.diagonal(spreads)))[:, :-1]
            terms = jnp.abs(params["intercepts"]) + (jnp.abs(params["coefficients"]) * sizes).sum(1)
            return lax.stop_gradient(terms * lax.rsqrt(params["variances"]))

        return Kernel(block, finish, 3 * zeros.size, cancellation)

    def penalty(self, params: Params, summary: Noise) -> Array:
        return 0.5 * summary.floor / params["variances"]

    def log_prior(self, params: Params, summary: Noise) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        variances, errors = params["variances"], _prior_errors(params["coefficients"], summary)
        return -0.5 * prior_strength(params) * (jnp.log(variances) + errors / variances).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        variances, errors = params["variances"], _mean_squared_errors(params, stats.values)
        return -0.5 * stats.values.observed @ (jnp.log(variances) + errors / variances)

    def maximize(self, params: Params, stats: Statistics, summary: Noise, held: frozenset[str]) -> Params:
        old, strength = stats.values, prior_strength(params)
        occupied = old.observed > smallest_count(old.observed.dtype)
        new = {name: params[name] for name in ("coefficients", "intercepts")}
        if "coefficients" not in held:
            moments = _with_prior(old, strength, summary) if PRIOR_STRENGTH in params else old.moments
            new["coefficients"] = old.coefficients + least_squares(moments, "intercepts" not in held)
        if "intercepts" not in held:
            new["intercepts"] += jnp.where(occupied, _mean_residuals(new, old), 0)
        errors = old.observed * _mean_squared_errors(new, old) + stats.counts * summary.floor
        errors += strength * _prior_errors(new["coefficients"], summary)
        return {**new, "variances": ratio_or(errors, old.observed + strength, params["variances"])}

    def collapsed(self, params: Params, summary: Noise) -> Array:
        return self.penalty(params, summary) > 0.125


def _score(params: Params, x: Pairs) -> tuple[Array, Array]:
    """Return the log densities and the residuals, both (K, B), and zero where y is missing."""
    missing, variances = jnp.isnan(x["y"])[None], params["variances"][:, None]
    residuals = jnp.where(missing, 0, jnp.nan_to_num(x["y"])[None] - predictors(params, x["x"]))
    return jnp.where(missing, 0, -0.5 * (residuals**2 / variances + jnp.log(variances) + LOG_2PI)), residuals


def _mean_residuals(lines: Params, old: Residuals) -> Array:
    means = old.moments.means
    tilt = ((lines["coefficients"] - old.coefficients) * means[:, :-1]).sum(1)
    return means[:, -1] - (tilt + (lines["intercepts"] - old.intercepts))


def _mean_squared_errors(lines: Params, old: Residuals) -> Array:
    """Return those of other lines, (K,). What a long step loses to rounding is added, to err high."""
    change, spreads = old.coefficients - lines["coefficients"], old.moments.spreads
    vector = jnp.concatenate([change, jnp.ones_like(change[:, :1])], axis=1)
    rounding = 16 * jnp.finfo(change.dtype).eps * (change**2 * linalg.diagonal(spreads)[:, :-1]).sum(1)
    variances = jnp.einsum("ki,kij,kj->k", vector, spreads, vector) + rounding
    return jnp.maximum(variances, 0) + _mean_residuals(lines, old) ** 2


def _prior_errors(coefficients: Array, summary: Noise) -> Array:
    return summary.outcome + summary.floor + coefficients**2 @ summary.covariates


def _with_prior(old: Residuals, strength: Array | float, summary: Noise) -> Moments:
    """Add the prior's ridge to the moments, as far as `least_squares` reads them."""
    ridge = ratio_or(jnp.ones_like(old.observed), old.observed, 1)[:, None] * strength * summary.covariates[None]
    spreads = old.moments.spreads.at[:, :-1, :-1].add(Ellipsoids.embed(ridge))
    return old.moments._replace(spreads=spreads.at[:, :-1, -1].add(-ridge * old.coefficients))
