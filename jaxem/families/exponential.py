"""The exponential family."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint, positive
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.independent import Independent
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or, safe_log
from jaxem.rows import Survey


class Durations(NamedTuple):
    """Means, (D,), from the data: the floor, and that of the prior's pseudo-rows."""

    floor: Array
    prior: Array


@dataclass(frozen=True)
class Exponential(Independent):
    """Independent waiting times, with `rates` (K, D).

    A component could collapse onto zeros, so a fit adds a tiny floor to every mean, at a penalty of the floor
    times the rate. The conjugate prior adds `prior_strength` rows at the column's mean.
    """

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"rates": positive}

    @property
    def shapes(self) -> Shapes:
        return {"rates": ("K", "D")}

    @property
    def requirement(self) -> str:
        return "an exponential outcome must not be negative"

    def supports(self, x: Array) -> Array:
        return x >= 0

    def scores(self, params: Params, x: Array) -> Array:
        rates = params["rates"][:, :, None]
        return safe_log(rates) - rates * x[None]

    def expected(self, params: Params) -> Array:
        return 1 / params["rates"]

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        rates = params["rates"][z]
        return jax.random.exponential(key, rates.shape, rates.dtype) / rates

    def embed(self, data: Array, weights: Array) -> Array:
        least = _least_positive(jnp.where(weights[:, None] > 0, data, 0), 1.0)
        return jnp.log(jnp.maximum(data, least[None]))

    def centres(self, given: Params) -> Array | None:
        return -jnp.log(given["rates"]) if "rates" in given else None

    def start(self, partition: Partition, given: Params, summary: Durations) -> dict[str, Array]:
        return {"rates": 1 / (jnp.abs(partition.means(partition.data)) + summary.floor[None])}

    def summarize(self, survey: Survey, num_values: int) -> Durations:
        means = jnp.where(survey.means > 0, survey.means, 1)
        limits = jnp.finfo(means.dtype)
        floor = float(limits.eps) ** 0.5 * 0.01 * _least_positive(survey.sample, means)
        return Durations(jnp.maximum(floor, 64 * limits.tiny), means)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        rates = params["rates"]
        return self.linear_kernel(setting, lambda x: x[None], -rates[:, None], safe_log(rates))

    def penalty(self, params: Params, summary: Durations) -> Array:
        return params["rates"] @ summary.floor

    def log_prior(self, params: Params, summary: Durations) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        scaled = params["rates"] * summary.prior[None]
        return prior_strength(params) * (safe_log(scaled) - scaled).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        sums, observed = stats.values
        return (observed * safe_log(params["rates"]) - sums[:, 0] * params["rates"]).sum()

    def maximize(self, params: Params, stats: Statistics, summary: Durations, held: frozenset[str]) -> Params:
        (sums, observed), strength = stats.values, prior_strength(params)
        totals = sums[:, 0] + stats.counts[:, None] * summary.floor[None] + strength * summary.prior[None]
        means = ratio_or(totals, observed + strength, 0)
        return {"rates": jnp.where(means > 0, 1 / jnp.where(means > 0, means, 1), params["rates"])}

    def collapsed(self, params: Params, summary: Durations) -> Array:
        return self.penalty(params, summary) > 0.25


def _least_positive(values: Array, fallback: Array | float) -> Array:
    least = jnp.where(values > 0, values, jnp.inf).min(0)
    return jnp.where(jnp.isfinite(least), least, fallback)
