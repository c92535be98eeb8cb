"""The logistic regression family."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.family import PRIOR_STRENGTH, Offence, Partition, first_offence, prior_strength
from jaxem.families.regression import Pairs, Regression, as_block, fit_groups, predictors
from jaxem.form import Params
from jaxem.latents.discrete import LogJoint
from jaxem.rows import Survey


@dataclass(frozen=True)
class LogisticRegression(Regression):
    """Outcomes of 0 or 1 whose log odds are linear, with `coefficients` (K, P) and `intercepts` (K,).

    The M-step is gradient ascent. The conjugate prior adds `prior_strength` pseudo-rows of even odds, spread
    over a sample of the covariates. Separable data has no maximum, so every row pays for a millionth of such
    a pseudo-row (less in float64), and a component that only this holds back is reported as collapsed.
    """

    shapes = Regression.shapes

    @property
    def remainder(self) -> LogJoint:
        return _score

    def log_density(self, params: Params, x: Pairs, z: Array) -> Array:
        return _score(params, x, z) + self.base(as_block(x))[0]

    def base(self, x: Pairs) -> Array:
        return jnp.where(_allowed(x["y"]), super().base(x), -jnp.inf)

    def offence(self, data: Pairs) -> Offence | None:
        y = data["y"][:, None]
        return super().offence(data) or first_offence(y, _allowed(y), "a logistic outcome must be 0 or 1", ("y",))

    def draw(self, params: Params, key: Array, z: Array, predictor: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(predictor)).astype(predictor.dtype)

    def fill(self, params: Params, x: Pairs, probabilities: Array, gaps: int) -> Pairs:
        return {"x": x["x"], "y": (probabilities * jax.nn.sigmoid(predictors(params, x["x"]))).sum(0)}

    def embed(self, data: Pairs, weights: Array) -> Array:
        # The residual itself would only part the zeros from the ones.
        return super().embed(data, weights)[:, 1:]

    def start(self, partition: Partition, given: Params, summary: Array) -> dict[str, Array]:
        # This is Newton's first step from even odds.
        working = {"x": partition.data["x"], "y": 4 * partition.data["y"] - 2}
        return fit_groups(partition._replace(data=working), given, pull=0.1)

    def summarize(self, survey: Survey, num_values: int) -> Array:
        return survey.sample["x"]

    def origin(self, survey: Survey, held: frozenset[str]) -> Pairs:
        return {**super().origin(survey, held), "y": jnp.zeros_like(survey.means["y"])}

    def penalty(self, params: Params, summary: Array) -> Array:
        return _floor(summary) * _surprise(params, summary)

    def log_prior(self, params: Params, summary: Array) -> Array | float:
        return -prior_strength(params) * _surprise(params, summary).sum() if PRIOR_STRENGTH in params else 0.0

    def collapsed(self, params: Params, summary: Array) -> Array:
        # Compare how hard the doubtful rows and the penalty resist a steeper predictor.
        sizes = jnp.abs(predictors(params, summary))
        return (sizes * jax.nn.sigmoid(-sizes)).sum(1) < 10 * _floor(summary) * sizes.sum(1)


def _allowed(y: Array) -> Array:
    return (y == 0) | (y == 1) | jnp.isnan(y)


def _score(params: Params, x: Pairs, z: Array) -> Array:
    own, x = (
        {name: jnp.asarray(params[name])[z][None] for name in ("coefficients", "intercepts")},
        as_block(x),
    )
    logit, y = predictors(own, x["x"])[0, 0], x["y"][0]
    return jnp.where(jnp.isnan(y), 0, jax.nn.log_sigmoid(jnp.where(y == 1, logit, -logit)))


def _surprise(params: Params, covariates: Array) -> Array:
    """Return the mean loss, (K,), on outcomes of even odds, above its least."""
    logits = predictors(params, covariates)
    return (jnp.logaddexp(0.5 * logits, -0.5 * logits) - jnp.log(2.0)).mean(1)


def _floor(covariates: Array) -> float:
    return 0.04 * float(jnp.finfo(covariates.dtype).eps) ** (2 / 3)
