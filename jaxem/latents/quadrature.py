"""Adaptive Gauss-Hermite quadrature, and Laplace's method, which is the rule of one point.

The nodes follow the mode and the curvature, so they move with the parameters. A short rule feels that, and its
expectations get a correction for it. For one point that is the fully exponential Laplace approximation (Tierney,
Kass and Kadane, 1989). The gradient of Q is then exactly that of the approximate log-likelihood.
"""

import functools
from dataclasses import dataclass, field
from numbers import Integral
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import linalg, trees
from jaxem.latents.grid import Grid, lay_grid
from jaxem.latents.integrand import Integrand
from jaxem.latents.latent import Answer, Inferred, Normal, Subject, Term
from jaxem.latents.modes import Peak, apply, find_peaks, times_covariance
from jaxem.latents.real import Belief, Cloud, Correction, Finding, LogLatent, Real, bend, rises
from jaxem.rows import Rows
from jaxem.tracing import differentiated_as, shortcut, without_derivatives
from jaxem.trees import PyTree

# NumPy's weights underflow not far beyond this.
_MOST_POINTS = 300
_MOST_NODES = 1 << 20
# A longer rule hardly feels where its nodes lie, and is spared the third derivatives.
_MOST_CORRECTED_POINTS = 10


class _Integral(NamedTuple):
    """The posteriors without a correction, and their nodes in units of the peaks' widths, (U, P, d)."""

    peak: Peak
    log_evidence: Array
    cloud: Cloud
    units: Array

    @property
    def cancelled(self) -> Array:
        """The size of what cancels in the evidence. Far from the origin, the rounding of z itself shows."""
        _, _, size, root, whitener, *_ = self.peak
        collinearity = ((root**2).sum(2) * (whitener**2).sum(1)).sum(1)
        return size + collinearity + apply(jnp.abs(whitener), jnp.abs(self.peak.mode)).sum(1)


@dataclass(frozen=True)
class Quadrature(Real):
    """A real z of few entries, integrated on `num_points` nodes along each, about each posterior's own mode.

    `log_latent(params, z)` counts once for each group of rows, or else once a row.
    """

    num_points: int
    shape: tuple[int, ...] = ()
    log_latent: LogLatent | None = None
    _order: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.num_points, Integral) or not 1 <= self.num_points <= _MOST_POINTS:
            raise ValueError(f"num_points must be an integer from 1 to {_MOST_POINTS}, but it is {self.num_points!r}.")
        if int(self.num_points) ** min(self.size, 64) > _MOST_NODES:
            raise ValueError(
                f"num_points={self.num_points} along each of {self.size} dimensions makes too many nodes. "
                "Use fewer points, or Laplace or MonteCarlo."
            )

    def num_nodes(self, rows: Rows) -> int:
        return self.num_points**self.size

    def grid_for(self, subject: Subject, params: PyTree) -> Grid | None:
        """Return the nodes that all rows may share, if there can be any."""
        if self.size > 1 or self.num_points <= _MOST_CORRECTED_POINTS or subject.rows.units or subject.statistics:
            return None

        def score(params: PyTree, x: PyTree, z: Array) -> Array:
            # An expansion has no 0 log 0 to guard against, and a guard would cost it features.
            return jnp.asarray(subject.log_joint(params, x, z.reshape(self.shape)), z.dtype) + self._of_unit(params, z)

        return lay_grid(score, params, subject.rows)

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        rows, grid = subject.rows, self.grid_for(subject, params)
        adaptive = jax.jit(lambda: self._conclude(subject, params, self._adapt(subject, params)))
        if grid is None:
            return adaptive()
        tried = without_derivatives(lambda: grid.total(rows))

        def on_grid() -> tuple[Inferred, Array, bool]:
            # Derivatives belong in this branch: those of a failed attempt may be NaN.
            sums, blank = differentiated_as(tried, grid.total(rows)), trees.zeros_like(jax.eval_shape(adaptive))
            return blank._replace(evidence=sums.evidence, cancelled=tried.cancelled), sums.features, True

        inferred, features, used = shortcut(
            grid.is_accurate(rows, tried), on_grid, lambda: (adaptive(), jnp.zeros_like(tried.features), False)
        )
        return inferred._replace(belief=inferred.belief._replace(state=(grid, features, used)))

    def terms(self, subject: Subject, belief: Belief) -> list[Term]:
        terms = super().terms(subject, belief)
        if belief.state is None:
            return terms
        grid, features, used = belief.state
        return [grid.term(subject.rows, features, used), *(term._replace(active=~used) for term in terms)]

    def _adapt(self, subject: Subject, params: PyTree) -> Finding:
        def infer(integrand: Integrand, _: None) -> Finding:
            peak, log_evidence, cloud, _units = integral = self._integrate(integrand)
            if self.num_points <= _MOST_CORRECTED_POINTS:
                cloud = cloud._replace(correction=_correction(integrand, integral), level=None)
            return Finding(
                log_evidence, integral.cancelled, _with_flanks(cloud, peak) if self.num_points == 1 else cloud
            )

        return self._over_units(subject, params, infer, self.num_nodes(subject.rows))

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        def describe(integrand: Integrand, _: None) -> tuple[Array, Normal]:
            peak, log_evidence, cloud, _units = self._integrate(integrand)
            return log_evidence, cloud.moments() if self.num_points > 1 else Normal(peak.mode, peak.root @ peak.root.mT)

        return self._as_answer(*self._over_units(subject, params, describe, self.num_nodes(subject.rows)))

    def _integrate(self, integrand: Integrand) -> _Integral:
        peak = find_peaks(integrand, self.size, self._order)
        points, log_weights = (jnp.asarray(table, peak.mode.dtype)[None] for table in _rule(self.num_points, self.size))
        points = jnp.broadcast_to(points, (len(peak.mode), *points.shape[1:]))
        nodes, heights = peak.mode[:, None], jnp.zeros_like(peak.height)[:, None]
        if self.num_points > 1:
            nodes += apply(peak.root, points)
            # Rounding moves the nodes of a narrow, distant posterior. Weighed where they fell, a normal stays exact.
            points = lax.stop_gradient(apply(peak.whitener, nodes - peak.mode[:, None]))
            heights, nodes = rises(integrand, nodes, peak.mode)
        defined = peak.curved & jnp.isfinite(peak.height)
        heights = jnp.where(defined[:, None], heights, 0)
        scores = heights + log_weights + (points**2).sum(2) / 2
        total, probabilities = jax.nn.logsumexp(scores, 1), jax.nn.softmax(scores, 1)
        log_evidence = peak.height + (total + jnp.log(linalg.diagonal(peak.root)).sum(1))
        log_evidence = jnp.where(defined | (peak.height == -jnp.inf), log_evidence, jnp.nan)
        level = peak.height + (probabilities * jnp.where(probabilities > 0, heights, 0)).sum(1)
        return _Integral(peak, log_evidence, Cloud(nodes, probabilities, None, lax.stop_gradient(level)), points)


@dataclass(frozen=True)
class Laplace(Quadrature):
    """A real z of any size, whose posterior is taken for normal about its mode. That is exact if it is normal.

    `log_latent(params, z)` counts once for each group of rows, or else once a row.
    """

    num_points: int = field(default=1, init=False, repr=False)


def _with_flanks(cloud: Cloud, peak: Peak) -> Cloud:
    """Split the value at a single node in two, along its tangent. The mean stays, and the spread is information."""
    assert cloud.correction is not None
    turns = jnp.arange(peak.mode.size, dtype=peak.mode.dtype).reshape(peak.mode.shape)
    flank = lax.stop_gradient(apply(peak.root, jnp.sign(jnp.cos(turns**2))))[:, None]
    correction = cloud.correction._replace(shift=cloud.correction.shift + jnp.concatenate([flank, -flank], 1))
    return cloud._replace(probabilities=cloud.probabilities.repeat(2, 1) / 2, correction=correction)


@functools.cache
def _rule(num_points: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes, (P, d), and the log weights for integrals against exp(-|u|² / 2)."""
    points, weights = np.polynomial.hermite_e.hermegauss(num_points)
    digits = np.arange(num_points**size)[:, None] // num_points ** np.arange(size) % num_points
    return points[digits], np.log(weights)[digits].sum(1)


def _correction(integrand: Integrand, integral: _Integral) -> Correction:
    """Return how the rule's value follows the mode and the curvature, as these follow a change of the integrand."""
    peak, _, cloud, units = integral
    slopes = integrand.sum(lambda term, nodes: jax.vmap(jax.grad(term))(nodes), cloud.nodes, cost=units[0].size)
    slopes = jnp.where(cloud.probabilities[..., None] > 0, slopes, 0) * cloud.probabilities[..., None]
    # Under an exact rule, this and the sum of the slopes vanish: integrate by parts.
    defect = linalg.identity_like(peak.root) + units.mT @ apply(peak.root.mT, slopes)
    defect = linalg.symmetrize(jnp.tril(defect) - linalg.identity_like(defect) * defect / 2)
    spread = peak.root @ defect @ peak.root.mT
    skew = integrand.sum(
        lambda term, z, spread: jax.grad(lambda z: bend(term, z, spread))(z), peak.mode, spread, cost=spread[0].size
    )
    shift = times_covariance(peak.root, slopes.sum(1) + skew)
    return Correction(peak.mode, jnp.where(peak.level[:, None], shift, 0)[:, None], jnp.nan_to_num(spread))
