"""The multinomial family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.constraints import Constraint, simplex
from jaxem.families.binomial import draw_binomial
from jaxem.families.categorical import dirichlet_log_prior, proportions
from jaxem.families.family import Family, Offence, Partition, first_offence, prior_strength
from jaxem.families.independent import COUNTS, is_count
from jaxem.families.saddlepoint import deviance, log_or_zero, saturated
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, cancellation_limit, ratio_or, safe_log
from jaxem.latents.discrete import IMPOSSIBLE, Posterior
from jaxem.tracing import shortcut

Scorer = Callable[[Array, Array, Array, Array], Array]


@dataclass(frozen=True)
class Multinomial(Family):
    """Rows of counts over D categories, given each row's own total, with `probs` (K, D).

    A row with missing counts has no known total. It is multinomial over the categories observed, given their
    total. The conjugate prior adds `prior_strength` counts, spread evenly over the categories.

    Attributes:
        num_trials: the total of a simulated row, unless `sample` is `given` one for each. Fits ignore it.
    """

    num_trials: int | None = None

    def __post_init__(self) -> None:
        if self.num_trials is not None and (not isinstance(self.num_trials, Integral) or self.num_trials < 0):
            raise ValueError(f"num_trials must be a count or None, but it is {self.num_trials!r}.")

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"probs": simplex}

    @property
    def shapes(self) -> Shapes:
        return {"probs": ("K", "D")}

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        probs, x = jnp.asarray(params["probs"])[z][None], jnp.reshape(x, (1, -1))
        counts, seen = _entries(x)
        score = _by_entry(probs, counts, seen, _exposures(probs, counts, seen))[0, 0]
        return jnp.where(score < 0.1 * IMPOSSIBLE, -jnp.inf, score) + self.base(x)[0]

    def base(self, x: Array) -> Array:
        counts, seen = _entries(x)
        constants = saturated(counts).sum(0) - saturated(counts.sum(0))
        return jnp.where((seen | jnp.isnan(x.T)).all(0), constants, -jnp.inf)

    def offence(self, data: Array) -> Offence | None:
        return first_offence(data, np.isnan(data) | np.asarray(is_count(data)), COUNTS)

    def sample(self, params: Params, key: Array, z: Array, given: Array | None) -> Array:
        total = self.num_trials if given is None else given
        if total is None or jnp.size(total) != 1:
            raise ValueError("A multinomial needs totals to sample: pass given=, (n,), or Multinomial(num_trials).")
        probs = params["probs"][z]

        def draw(left: Array, category: tuple[Array, Array]) -> tuple[Array, Array]:
            count = draw_binomial(category[0], left, category[1])
            return left - count, count

        shares = jnp.minimum(ratio_or(probs, lax.cumsum(probs, reverse=True), 0), 1)
        keys = jax.random.split(key, len(probs))
        return lax.scan(draw, jnp.asarray(total, probs.dtype).reshape(()), (keys, shares))[1]

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        return (probabilities * _exposures(params["probs"], *_entries(x))).T @ params["probs"]

    def embed(self, data: Array, weights: Array) -> Array:
        counts = jnp.abs(data) + 1e-3
        return jnp.sqrt(counts / jnp.nansum(counts, 1, keepdims=True))

    def centres(self, given: Params) -> Array | None:
        return jnp.sqrt(given["probs"]) if "probs" in given else None

    def start(self, partition: Partition, given: Params, summary: None) -> dict[str, Array]:
        return {"probs": proportions(jnp.abs(partition.means(partition.data)), 0.05, 0.0)}

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return _kernel(params["probs"], setting, _by_entry)

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel:
        # What cancels grows with a row's total, so only the block can tell whether a product will do.
        limit = 0.5 * cancellation_limit(params["probs"].dtype)

        def score(*arguments: Array) -> Array:
            small = (arguments[1].sum(0) < limit).all()
            return shortcut(small, lambda: _by_product(*arguments), lambda: _by_entry(*arguments))

        width = 2 * sum(params["probs"].shape)
        return _kernel(params["probs"], setting, score)._replace(width=width, cancellation=0.5 * limit)

    def log_prior(self, params: Params, summary: None) -> Array | float:
        return dirichlet_log_prior(params)

    def q(self, params: Params, stats: Statistics) -> Array:
        totals = stats.values.sum(1, keepdims=True)
        return -(totals * deviance(ratio_or(stats.values, totals, 0), params["probs"])).sum()

    def maximize(self, params: Params, stats: Statistics, summary: None, held: frozenset[str]) -> Params:
        return {"probs": proportions(stats.values, prior_strength(params), params["probs"])}


def _kernel(probs: Array, setting: Setting, score: Scorer) -> Kernel:
    """The statistics are the expected counts, (K, D), the missing ones included."""

    def block(x: Array) -> tuple[Array, Callable[[Posterior], tuple[Array, Array]]]:
        counts, seen = _entries(x)
        exposures = _exposures(probs, counts, seen) if setting.gaps else counts.sum(0, keepdims=True)

        def accumulate(posterior: Posterior) -> tuple[Array, Array]:
            sums = posterior.sum(counts)
            if setting.gaps:
                sums += probs * ((posterior.responsibilities * exposures) @ (~seen).astype(x.dtype).T)
            return posterior.counts, sums

        return score(probs, counts, seen, exposures) + setting.offsets[:, None], accumulate

    return Kernel(block, lambda sums: (Statistics(*sums), True), probs.size)


def _entries(x: Array) -> tuple[Array, Array]:
    seen = is_count(x.T)
    return jnp.where(seen, x.T, 0), seen


def _exposures(probs: Array, counts: Array, seen: Array) -> Array:
    """Return the total, (K, B), at which the observed categories would be expected to hold what they do."""
    totals = counts.sum(0, keepdims=True)
    return ratio_or(totals, probs @ seen.astype(probs.dtype), totals)


def _by_entry(probs: Array, counts: Array, seen: Array, exposures: Array) -> Array:
    return -jnp.where(seen[None], deviance(counts[None], probs[:, :, None] * exposures[:, None]), 0).sum(1)


def _by_product(probs: Array, counts: Array, seen: Array, exposures: Array) -> Array:
    totals = counts.sum(0, keepdims=True)
    entropy = -(counts * log_or_zero(ratio_or(counts, totals, 0))).sum(0, keepdims=True)
    return safe_log(probs) @ counts + entropy + totals * log_or_zero(ratio_or(exposures, totals, 0))
