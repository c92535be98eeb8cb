"""The negative binomial family."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint, positive
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.independent import Independent
from jaxem.families.poisson import PseudoCounts, draw_poisson
from jaxem.families.saddlepoint import deviance, saturated, stirling_error
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, safe_log
from jaxem.latents.discrete import LogJoint
from jaxem.rows import Survey


@dataclass(frozen=True)
class NegativeBinomial(Independent):
    """Independent counts of variance μ + α μ², with `means` μ and `dispersions` α, both (K, D).

    A dispersion of zero is the Poisson limit, which underdispersed data tends to. The means have a closed
    form, and the dispersions are raised by gradient ascent. The prior is `Poisson`'s pseudo-count, and √α /
    (1 + α) to the power of `prior_strength`.
    """

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"means": positive, "dispersions": positive}

    @property
    def shapes(self) -> Shapes:
        return {"means": ("K", "D"), "dispersions": ("K", "D")}

    @property
    def remainder(self) -> LogJoint:
        return self.score

    def constants(self, x: Array) -> Array:
        return saturated(x)

    def scores(self, params: Params, x: Array) -> Array:
        x, means, dispersions = x[None], params["means"][:, :, None], _dispersions(params)[:, :, None]
        sizes, inflation = 1 / dispersions, 1 + dispersions * means
        ratio, gap = (1 + dispersions * x) / inflation, (x - means) / inflation
        deviances = deviance(x, means * ratio, gap) + deviance(sizes, sizes * ratio, -gap)
        return stirling_error(sizes + x) - stirling_error(sizes) - 0.5 * jnp.log1p(dispersions * x) - deviances

    def expected(self, params: Params) -> Array:
        return params["means"]

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        rate_key, count_key = jax.random.split(key)
        dispersions = _dispersions(params)[z]
        factors = dispersions * jax.random.gamma(rate_key, 1 / dispersions, dtype=dispersions.dtype)
        return draw_poisson(count_key, params["means"][z] * factors)

    def embed(self, data: Array, weights: Array) -> Array:
        return jnp.log1p(jnp.abs(data))

    def centres(self, given: Params) -> Array | None:
        return jnp.log1p(given["means"]) if "means" in given else None

    def start(self, partition: Partition, given: Params, summary: PseudoCounts) -> dict[str, Array]:
        means = summary.start(partition)
        variances = partition.mean_squares(partition.data - means[partition.groups])
        # Near zero the likelihood is flat in the logarithm of a dispersion, so none starts there.
        return {
            "means": means,
            "dispersions": jnp.maximum(variances - means, 0.5 * means) / (means * (means + 0.1)),
        }

    def summarize(self, survey: Survey, num_values: int) -> PseudoCounts:
        return PseudoCounts.of(survey)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        zeros = jnp.zeros_like(params["means"])
        return self.linear_kernel(setting, lambda x: x[None], zeros[:, None], zeros)

    def log_prior(self, params: Params, summary: PseudoCounts) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        pseudo_row = self.scores(params, summary.counts[:, None])[:, :, 0] * summary.shares[None]
        spread = 0.5 * safe_log(params["dispersions"]) - jnp.log1p(params["dispersions"])
        return prior_strength(params) * (pseudo_row + spread).sum()

    def maximize(self, params: Params, stats: Statistics, summary: PseudoCounts, held: frozenset[str]) -> Params:
        return {"means": summary.means(stats.values, prior_strength(params), params["means"])}


def _dispersions(params: Params) -> Array:
    """Return the dispersions, with one that no count can tell from zero in place of zero."""
    # Any smaller, and the second derivative would overflow.
    return jnp.maximum(params["dispersions"], float(jnp.finfo(jnp.result_type(params["dispersions"])).eps) ** 1.4)
