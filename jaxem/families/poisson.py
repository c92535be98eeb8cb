"""The Poisson family."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import Constraint, positive
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.independent import Independent, Tally, off_zero
from jaxem.families.saddlepoint import deviance, log_or_zero, saturated
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or, safe_log
from jaxem.rows import Survey


class PseudoCounts(NamedTuple):
    """The prior's share of a row, (D,), which holds at most one event, and the column's mean count."""

    shares: Array
    counts: Array

    @classmethod
    def of(cls, survey: Survey) -> "PseudoCounts":
        """Derive them from the data."""
        counts = jnp.where(survey.means > 0, survey.means, 1 / (1 + survey.total))
        return cls(1 / jnp.maximum(counts, 1), counts)

    def start(self, partition: Partition) -> Array:
        """Return each group's means, (K, D), kept off zero."""
        return jnp.maximum(partition.means(partition.data), 0) + 0.05 * (self.shares * self.counts)[None]

    def means(self, tally: Tally, strength: Array | float, previous: Array) -> Array:
        """Return each component's mean count, (K, D), the prior's included."""
        extra = strength * self.shares[None]
        return off_zero(ratio_or(tally.sums[:, 0] + extra * self.counts[None], tally.observed + extra, previous))


@dataclass(frozen=True)
class Poisson(Independent):
    """Independent counts, with `rates` (K, D).

    The conjugate prior is a gamma whose mode is the column's mean, worth `prior_strength` rows or events,
    whichever is less.
    """

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"rates": positive}

    @property
    def shapes(self) -> Shapes:
        return {"rates": ("K", "D")}

    def constants(self, x: Array) -> Array:
        return saturated(x)

    def scores(self, params: Params, x: Array) -> Array:
        return -deviance(x[None], params["rates"][:, :, None])

    def expected(self, params: Params) -> Array:
        return params["rates"]

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        return draw_poisson(key, params["rates"][z])

    def embed(self, data: Array, weights: Array) -> Array:
        return jnp.sqrt(jnp.abs(data))

    def centres(self, given: Params) -> Array | None:
        return jnp.sqrt(given["rates"]) if "rates" in given else None

    def start(self, partition: Partition, given: Params, summary: PseudoCounts) -> dict[str, Array]:
        return {"rates": summary.start(partition)}

    def summarize(self, survey: Survey, num_values: int) -> PseudoCounts:
        return PseudoCounts.of(survey)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self.rescored(self.fast_kernel(params, setting), params, setting)

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel:
        rates = params["rates"]
        # Measured from a typical rate, the logarithms are small and less cancels.
        centre = 1 + lax.stop_gradient(jax.nn.softmax(setting.offsets) @ rates)
        natural = safe_log(rates / centre[None])

        def common(x: Array) -> Array:
            return x - centre[:, None] - x * log_or_zero(x * (1 / centre)[:, None])

        kernel = self.linear_kernel(setting, lambda x: x[None], natural[:, None], centre[None] - rates, common)
        sizes = lax.stop_gradient(rates * jnp.abs(natural) + jnp.maximum(rates, centre[None]))
        return kernel._replace(cancellation=jnp.linalg.norm(sizes, axis=1))

    def log_prior(self, params: Params, summary: PseudoCounts) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        return -prior_strength(params) * (deviance(summary.counts[None], params["rates"]) @ summary.shares).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        sums, observed = stats.values
        return -(observed * deviance(ratio_or(sums[:, 0], observed, 0), params["rates"])).sum()

    def maximize(self, params: Params, stats: Statistics, summary: PseudoCounts, held: frozenset[str]) -> Params:
        return {"rates": summary.means(stats.values, prior_strength(params), params["rates"])}


def draw_poisson(key: Array, rates: Array) -> Array:
    """Draw counts, as floats."""
    small_key, large_key = jax.random.split(key)
    # JAX's sampler works in float32, where its acceptance test fails at large rates. There a normal corrected
    # for skewness (Cornish and Fisher) is within 1e-5 of the distribution function.
    normal = jax.random.normal(large_key, rates.shape, rates.dtype)
    large = jnp.round(rates + jnp.sqrt(rates) * normal + (normal**2 - 1) / 6)
    return jnp.where(rates < 2e3, jax.random.poisson(small_key, jnp.minimum(rates, 2e3)).astype(rates.dtype), large)
