"""The linear regression family."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint, positive
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.regression import Pairs, Regression, as_block, fit_groups, predictors, squashed
from jaxem.families.residuals import Lines, Scales, Scored, residual_kernel
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or
from jaxem.linalg import LOG_2PI
from jaxem.rows import Survey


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
    def shapes(self) -> Shapes:
        return {**super().shapes, "variances": ("K",)}

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Pairs, z: Array) -> Array:
        own = {name: jnp.asarray(params[name])[z][None] for name in ("coefficients", "intercepts", "variances")}
        return _score(own, as_block(x)).scores[0, 0] + self.base(as_block(x))[0]

    def draw(self, params: Params, key: Array, z: Array, predictor: Array) -> Array:
        return predictor + jnp.sqrt(params["variances"][z]) * jax.random.normal(key, dtype=predictor.dtype)

    def fill(self, params: Params, x: Pairs, probabilities: Array, gaps: int) -> Pairs:
        return {"x": x["x"], "y": (probabilities * predictors(params, x["x"])).sum(0)}

    def views(self, data: Pairs, weights: Array) -> Array:
        # Lines may be parallel, may cross, or may each hold in a region of their own.
        pulls, regions = self.embed(data, weights), jnp.pad(squashed(data["x"], weights), ((0, 0), (1, 0)))
        return jnp.stack([pulls, pulls.at[:, 1:].set(0), pulls.at[:, 0].set(0), regions])

    def start(self, partition: Partition, given: Params, summary: Scales) -> dict[str, Array]:
        lines = fit_groups(partition, given, pull=1e-6)
        residuals = partition.data["y"][None] - predictors(lines, partition.data["x"])
        own = jnp.take_along_axis(residuals, partition.groups[None], axis=0).T
        return {**lines, "variances": partition.mean_squares(own, pull=0.1)[:, 0] + summary.floor}

    def summarize(self, survey: Survey, num_values: int) -> Scales:
        return Scales.of(survey.variances["x"], survey.variances["y"][None], survey.means["y"][None], num_values)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return residual_kernel(_lines(params), lambda x: _score(params, x), setting, 1 / params["variances"][:, None])

    def penalty(self, params: Params, summary: Scales) -> Array:
        return 0.5 * summary.floor / params["variances"]

    def log_prior(self, params: Params, summary: Scales) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        return prior_strength(params) * _mean_scores(params, summary.prior_scatter(_lines(params))).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        return stats.values.observed @ _mean_scores(params, stats.values.scatter(_lines(params)))

    def maximize(self, params: Params, stats: Statistics, summary: Scales, held: frozenset[str]) -> Params:
        strength = prior_strength(params)
        (slopes, intercepts), squares = stats.values.refit(_lines(params), stats.counts, summary, strength, held)
        squares = jnp.maximum(squares[:, 0, 0], stats.counts * summary.floor)
        variances = ratio_or(squares, stats.values.observed + strength, params["variances"])
        return {"coefficients": slopes[:, 0], "intercepts": intercepts[:, 0], "variances": variances}

    def collapsed(self, params: Params, summary: Scales) -> Array:
        return self.penalty(params, summary) > 0.125


def _lines(params: Params) -> Lines:
    return Lines(params["coefficients"][:, None], params["intercepts"][:, None])


def _score(params: Params, x: Pairs) -> Scored:
    """Score a block. Where y is missing, the log density and the residual are zero."""
    usable, variances = ~jnp.isnan(x["y"]), params["variances"][:, None]
    residuals = jnp.where(usable[None], jnp.nan_to_num(x["y"])[None] - predictors(params, x["x"]), 0)
    scores = jnp.where(usable[None], -0.5 * (residuals**2 / variances + jnp.log(variances) + LOG_2PI), 0)
    return Scored(scores, usable, jnp.nan_to_num(x["x"]).T, residuals[:, None])


def _mean_scores(params: Params, scatter: Array) -> Array:
    """Return the mean log densities, (K,), up to a constant, of residuals with these mean squares, (K, 1, 1)."""
    return -0.5 * (jnp.log(params["variances"]) + jnp.maximum(scatter[:, 0, 0], 0) / params["variances"])
