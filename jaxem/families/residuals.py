"""What regressions with normal noise share: the moments of their residuals, and the M-step that reads them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.families.ellipsoids import Ellipsoids, Moments, Whitened
from jaxem.families.regression import least_squares
from jaxem.form import Kernel, Setting, Statistics, ratio_or, smallest_count
from jaxem.latents.discrete import Posterior
from jaxem.trees import PyTree


class Lines(NamedTuple):
    """The `slopes`, (K, D, P), of D outcomes on P covariates, and their `intercepts`, (K, D)."""

    slopes: Array
    intercepts: Array


class Scored(NamedTuple):
    """A block's log densities (K, B), its `usable` rows (B,), its covariates (P, B) and its residuals (K, D, B)."""

    scores: Array
    usable: Array
    covariates: Array
    residuals: Array


class Scales(NamedTuple):
    """Variances from the data: the floor, (D,), and those of the prior's pseudo-rows, (P,) and (D,)."""

    floor: Array
    covariates: Array
    outcomes: Array

    @classmethod
    def of(cls, covariates: Array, outcomes: Array, means: Array, num_values: int) -> "Scales":
        """Return them from the columns' variances and the outcomes' means. The floor is just above their rounding."""
        square, limits = outcomes + means**2, jnp.finfo(outcomes.dtype)
        floor = jnp.maximum((32 * limits.eps) ** 2 * jnp.where(square > 0, square, 1), 64 * limits.tiny)
        return cls(floor, covariates / num_values**2, outcomes / num_values**2)

    def prior_scatter(self, lines: Lines) -> Array:
        """Return the mean square, (K, D, D), of the residuals of pseudo-rows, whose outcomes ignore the covariates."""
        spread = (lines.slopes * self.covariates[None, None]) @ lines.slopes.mT
        return spread + Ellipsoids.embed((self.outcomes + self.floor)[None])


class Residuals(NamedTuple):
    """The weight of the usable rows, (K,), and the moments of their covariates and their residuals from `lines`.

    Those of the outcomes themselves would lose a close fit's variance to cancellation.
    """

    observed: Array
    moments: Moments
    lines: Lines

    def scatter(self, lines: Lines) -> Array:
        """Return the mean square of other lines' residuals, (K, D, D). A long step's rounding is added, to err high."""
        transfer, spreads = self._transfer(lines), self.moments.spreads
        terms = (transfer**2 * linalg.diagonal(spreads)[:, None])[..., : lines.slopes.shape[2]]
        rounding = Ellipsoids.embed(16 * jnp.finfo(transfer.dtype).eps * jnp.abs(terms).sum(2))
        return linalg.symmetrize(transfer @ spreads @ transfer.mT) + rounding + Ellipsoids.square(self._means(lines))

    def refit(
        self, lines: Lines, counts: Array, scales: Scales, strength: Array | float, held: frozenset[str]
    ) -> tuple[Lines, Array]:
        """Return the best lines, and their summed squares, (K, D, D), with those of the prior and the floor."""
        if "coefficients" not in held:
            lines = lines._replace(slopes=self._best_slopes(strength * scales.covariates, "intercepts" not in held))
        if "intercepts" not in held:
            occupied = self.observed > smallest_count(self.observed.dtype)
            lines = lines._replace(intercepts=lines.intercepts + jnp.where(occupied[:, None], self._means(lines), 0))
        squares = self.observed[:, None, None] * self.scatter(lines) + strength * scales.prior_scatter(lines)
        return lines, squares + Ellipsoids.embed(counts[:, None] * scales.floor[None])

    def _best_slopes(self, ridge: Array, intercept: bool) -> Array:
        (means, spreads), slopes = self.moments, self.lines.slopes
        size, ridge = slopes.shape[2], ratio_or(jnp.ones_like(self.observed), self.observed, 1)[:, None] * ridge[None]
        gram = spreads[:, :size, :size] + Ellipsoids.embed(ridge)

        def change(mean: Array, crossed: Array) -> Array:
            moments = Moments(jnp.append(means[:, :size], mean[:, None], 1), jnp.append(gram, crossed[..., None], 2))
            return least_squares(moments, intercept)

        return slopes + jax.vmap(change, 1, 1)(means[:, size:], spreads[:, size:, :size] - ridge[:, None] * slopes)

    def _transfer(self, lines: Lines) -> Array:
        """Return the matrices that take the covariates and the old residuals to the new ones, intercepts aside."""
        change = self.lines.slopes - lines.slopes
        return jnp.concatenate([change, Ellipsoids.embed(jnp.ones_like(lines.intercepts))], axis=2)

    def _means(self, lines: Lines) -> Array:
        tilted = (self._transfer(lines) * self.moments.means[:, None]).sum(2)
        return tilted - (lines.intercepts - self.lines.intercepts)


def residual_kernel(
    lines: Lines, score: Callable[[PyTree], Scored], setting: Setting, precisions: Array, cancelled: Array | float = 0.0
) -> Kernel:
    """Return the kernel that sums `Residuals`. `precisions` (K, D) and `cancelled` (K,) are those of the noise."""
    num_components, num_outcomes, size = lines.slopes.shape
    zeros = jnp.zeros((num_components, size + num_outcomes), precisions.dtype)
    frame, previous = Ellipsoids(zeros, Ellipsoids.embed(zeros[:1] + 1)), setting.previous
    pivot = frame.pivot(previous and Statistics(previous.values.observed, previous.values.moments))

    def block(x: PyTree) -> tuple[Array, Callable[[Posterior], tuple]]:
        scores, usable, covariates, residuals = score(x)

        def accumulate(posterior: Posterior) -> tuple:
            shares = jnp.where(usable[None], posterior.responsibilities, 0)
            joined = jnp.concatenate([jnp.broadcast_to(covariates, (num_components, *covariates.shape)), residuals], 1)
            white = Whitened(joined, zeros[:, :1], zeros.shape[1], lambda _: 0.0)
            return posterior.counts, frame.sums(white, shares, shares, pivot)

        return scores + setting.offsets[:, None], accumulate

    def finish(raw: tuple) -> tuple[Statistics, Array]:
        counts, sums = raw
        moments, accurate = frame.moments(sums, pivot)
        return Statistics(counts, Residuals(sums[0], moments, lines)), accurate

    def cancellation(stats: Statistics) -> Array:
        means, spreads = stats.values.moments
        sizes = jnp.sqrt(means**2 + jnp.abs(linalg.diagonal(spreads)))[:, None, :size]
        terms = jnp.abs(lines.intercepts) + (jnp.abs(lines.slopes) * sizes).sum(2)
        return cancelled + lax.stop_gradient((terms * jnp.sqrt(precisions)).sum(1))

    return Kernel(block, finish, 3 * zeros.size, cancellation)
