"""K normal distributions as maps to whitened coordinates y = L⁻¹ (x - μ), dense or along the axes.

Working in y is the careful path: nothing cancels, however far apart or however thin the components are. Missing
entries are integrated out exactly. Inside a block, observations lie on the last axis.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.form import Statistics, ratio_or, smallest_count
from jaxem.linalg import LOG_2PI

# With this few, a batch of tiny products costs more to set up than its arithmetic does.
_FEW_COLUMNS = 3


class Moments(NamedTuple):
    """Weighted means, (K, D), and the covariances about them, (K, D, D) or (K, D)."""

    means: Array
    spreads: Array


class Whitened(NamedTuple):
    """A block of B rows as each component sees it.

    Attributes:
        residuals: (K, D, B), the expectation of y given the observed entries.
        half_log_det: half the log determinant of the observed entries' covariance, (K, B) or (K, 1).
        observed: the number of observed entries, (1, B) or a scalar.
        hidden: maps responsibilities (K, B) to their sum of the covariance of y given the observed entries.
    """

    residuals: Array
    half_log_det: Array
    observed: Array | int
    hidden: Callable[[Array], Array | float]

    @property
    def distances(self) -> Array:
        """The squared Mahalanobis distances of the observed entries, (K, B)."""
        return (self.residuals**2).sum(1)

    @property
    def log_densities(self) -> Array:
        """The normal log densities of the observed entries, (K, B)."""
        return -0.5 * (self.distances + self.observed * LOG_2PI) - self.half_log_det


class Ellipsoids:
    """Normal distributions with means (K, D) and dense covariances (K, D, D), or (1, D, D) for all."""

    is_round = False

    def __init__(self, means: Array, covariances: Array) -> None:
        self.means = means
        factors = linalg.factor(covariances)
        self.covariances, self.roots, self.inverses = (
            jnp.broadcast_to(array, (*means.shape, means.shape[1])) for array in (covariances, *factors)
        )
        self.variances = linalg.diagonal(self.covariances)
        self.precisions = (self.inverses**2).sum(1)
        self.half_log_det = jnp.log(linalg.diagonal(self.roots)).sum(1)

    @staticmethod
    def square(vectors: Array) -> Array:
        """Return what vectors (K, D) add to a covariance."""
        return linalg.outer(vectors, vectors)

    @staticmethod
    def embed(variances: Array) -> Array:
        """Return the covariances that have these variances, (K, D), and no correlation."""
        return variances[:, :, None] * jnp.eye(variances.shape[1], dtype=variances.dtype)[None]

    @staticmethod
    def diagonal(covariances: Array) -> Array:
        """Undo `embed`."""
        return linalg.diagonal(covariances)

    @staticmethod
    def scatter(weights: Array, vectors: Array) -> Array:
        """Return the sums, weighted by (K, B), of the squares of vectors (K, D, B)."""
        weighted = weights[:, None] * vectors
        if vectors.shape[1] <= _FEW_COLUMNS:
            columns = range(vectors.shape[1])
            sums = {(i, j): (weighted[:, i] * vectors[:, j]).sum(1) for i in columns for j in columns[i:]}
            return jnp.stack([jnp.stack([sums[min(i, j), max(i, j)] for j in columns], 1) for i in columns], 1)
        return jnp.einsum("kdb,keb->kde", weighted, vectors)

    @classmethod
    def scatter_of(cls, weights: Array, rows: Array) -> Array:
        """Return the `scatter` of the same rows, (B, D), under each of the weights."""
        return lax.map(lambda own: cls.scatter(own[None], rows.T[None])[0], weights)

    def to_white(self, vectors: Array) -> Array:
        """Return L⁻¹ v for vectors (K, D, B)."""
        if vectors.shape[1] <= _FEW_COLUMNS:
            return functools.reduce(
                jnp.add, (self.inverses[:, :, j, None] * vectors[:, None, j] for j in range(vectors.shape[1]))
            )
        return linalg.lower_times(self.inverses, vectors)

    def from_white(self, vectors: Array) -> Array:
        """Return L y for vectors (K, D, B)."""
        return self.roots @ vectors

    def spreads_from_white(self, spreads: Array) -> Array:
        """Return L S Lᵀ."""
        return linalg.symmetrize(self.roots @ spreads @ self.roots.mT)

    def trace_with(self, spreads: Array) -> Array:
        """Return tr(Σ⁻¹ S), (K,)."""
        return (self.inverses @ spreads * self.inverses).sum((1, 2))

    def width(self, gaps: int) -> int:
        """Return about how many numbers `whiten` holds per row."""
        return self.means.size * (3 + 2 * gaps)

    def whiten(self, x: Array, gaps: int) -> Whitened:
        """Whiten rows (B, D), each with at most `gaps` missing entries."""
        size = self.means.shape[1]
        if gaps == 0:
            residuals = self.to_white(x.T[None] - self.means[:, :, None])
            return Whitened(residuals, self.half_log_det[:, None], size, lambda _: 0.0)
        missing = jnp.isnan(x.T)
        offsets = jnp.where(missing, 0, x.T)[None] - self.means[:, :, None]
        residuals = self.to_white(jnp.where(missing[None], 0, offsets))
        residuals, basis, log_volume = self._project_out(residuals, missing, gaps)

        def hidden(responsibilities: Array) -> Array:
            return jnp.einsum("kdtb,ketb->kde", responsibilities[:, None, None] * basis, basis)

        observed = size - missing.sum(0, keepdims=True).astype(x.dtype)
        return Whitened(residuals, self.half_log_det[:, None] + log_volume, observed, hidden)

    def _project_out(self, residuals: Array, missing: Array, gaps: int) -> tuple[Array, Array, Array]:
        """Remove from y the directions that the missing entries move it in, by modified Gram-Schmidt.

        The cost follows the number of missing entries in a row, not the number of their patterns.
        """
        picks = missing[:, None] & (missing.cumsum(0)[:, None] == jnp.arange(1, gaps + 1)[None, :, None])
        basis = jnp.einsum("ked,dtb->ketb", self.inverses, picks.astype(residuals.dtype))
        later = jnp.arange(gaps)[None, None, :, None]
        counts = missing.sum(0)

        def sweep(t: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            residuals, basis, log_volume = carry
            direction = basis[:, :, t]
            squared = jnp.where((counts > t)[None], (direction**2).sum(1), 1)
            unit = (direction * lax.rsqrt(squared)[:, None])[:, :, None]
            rest = basis - jnp.where(later > t, unit * (unit * basis).sum(1, keepdims=True), 0)
            residuals -= unit[:, :, 0] * (unit[:, :, 0] * residuals).sum(1, keepdims=True)
            return residuals, jnp.where(later == t, unit, rest), log_volume + 0.5 * jnp.log(squared)

        # In stretches, a derivative stores a few of the bases and not all. To repeat the last sweep changes nothing.
        length, recomputed = math.isqrt(gaps), functools.partial(jax.checkpoint, prevent_cse=False)

        @recomputed
        def stretch(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            return lax.fori_loop(0, length, recomputed(lambda t, carry: sweep(index * length + t, carry)), carry)

        return lax.fori_loop(0, -(-gaps // length), stretch, (residuals, basis, jnp.zeros_like(residuals[:, 0])))

    def expected_distances(self, moments: Moments) -> Array:
        """Return the mean squared Mahalanobis distance, (K,), of data with these moments."""
        offsets = self.to_white((moments.means - self.means)[:, :, None])
        return self.trace_with(moments.spreads) + (offsets**2).sum((1, 2))

    def cancellation(self) -> Array:
        """Return the size of the terms that cancel in a log density, (K,): large for nearly collinear columns."""
        return lax.stop_gradient((self.precisions * self.variances).sum(1) + jnp.abs(self.half_log_det))

    def pivot(self, previous: Statistics | None) -> Array:
        """Return the whitened point, (K, D), to take moments about: the mean of an earlier attempt, if any."""
        if previous is None:
            return jnp.zeros_like(self.means)
        means = previous.values.means
        known = (previous.counts > 0)[:, None] & jnp.isfinite(means)
        return lax.stop_gradient(self.to_white(jnp.where(known, means - self.means, 0)[:, :, None])[:, :, 0])

    def sums(
        self, white: Whitened, weights: Array, responsibilities: Array, pivot: Array
    ) -> tuple[Array, Array, Array]:
        """Return a block's sums of 1, y and y yᵀ about the pivot. `weights` may be rescaled responsibilities."""
        residuals = white.residuals - pivot[:, :, None]
        second = self.scatter(weights, residuals) + white.hidden(responsibilities)
        return weights.sum(1), (weights[:, None] * residuals).sum(2), second

    def moments(self, sums: tuple[Array, Array, Array], pivot: Array) -> tuple[Moments, Array]:
        """Turn the totals of `sums` into moments, and say whether the pivot was near enough to the mean."""
        counts, first, second = sums
        shift = ratio_or(first, counts[:, None], 0)
        spreads = ratio_or(second, counts.reshape(-1, *[1] * (second.ndim - 1)), 0) - self.square(shift)
        far = shift**2 > 30 * self.diagonal(spreads) + 1e-10 * (1 + pivot**2)
        means = self.means + self.from_white((pivot + shift)[:, :, None])[:, :, 0]
        accurate = ~(far & (counts > smallest_count(counts.dtype))[:, None]).any()
        return Moments(means, self.spreads_from_white(spreads)), accurate

    def fill(self, x: Array, probabilities: Array, gaps: int) -> Array:
        """Return the expectation of rows (B, D) given their observed entries and their posterior, (K, B)."""
        completed = self.means[:, :, None] + self.from_white(self.whiten(x, gaps).residuals)
        return (probabilities[:, None] * completed).sum(0).T


class AlignedEllipsoids(Ellipsoids):
    """Normal distributions with diagonal covariances: (K, D), or anything that broadcasts to it."""

    def __init__(self, means: Array, covariances: Array) -> None:
        self.means = means
        self.is_round = covariances.shape[1:] != means.shape[1:]
        self.covariances = self.variances = jnp.broadcast_to(covariances, means.shape)
        self.roots, self.inverses = jnp.sqrt(self.variances), lax.rsqrt(self.variances)
        self.precisions = 1 / self.variances
        self.half_log_det = jnp.log(self.roots).sum(1)

    @staticmethod
    def square(vectors: Array) -> Array:
        return vectors**2

    @staticmethod
    def embed(variances: Array) -> Array:
        return variances

    @staticmethod
    def diagonal(covariances: Array) -> Array:
        return covariances

    @staticmethod
    def scatter(weights: Array, vectors: Array) -> Array:
        return (weights[:, None] * vectors * vectors).sum(2)

    @classmethod
    def scatter_of(cls, weights: Array, rows: Array) -> Array:
        return weights @ rows**2

    def to_white(self, vectors: Array) -> Array:
        return self.inverses[:, :, None] * vectors

    def from_white(self, vectors: Array) -> Array:
        return self.roots[:, :, None] * vectors

    def spreads_from_white(self, spreads: Array) -> Array:
        return self.variances * spreads

    def trace_with(self, spreads: Array) -> Array:
        return (self.precisions * spreads).sum(1)

    def width(self, gaps: int) -> int:
        return self.means.size

    def whiten(self, x: Array, gaps: int) -> Whitened:
        if gaps == 0:
            return super().whiten(x, gaps)
        missing = jnp.isnan(x.T)
        offsets = jnp.where(missing, 0, x.T)[None] - self.means[:, :, None]
        seen = (~missing).astype(x.dtype)
        return Whitened(
            residuals=self.to_white(jnp.where(missing[None], 0, offsets)),
            half_log_det=jnp.log(self.roots) @ seen,
            observed=seen.sum(0, keepdims=True),
            hidden=lambda responsibilities: responsibilities @ (1 - seen).T,
        )


def safely_definite(covariances: Array) -> Array:
    """Raise the diagonal of each matrix (K, D, D) by the least share, if any, that survives rounding."""
    eps = jnp.finfo(covariances.dtype).eps
    diagonals = Ellipsoids.embed(linalg.diagonal(covariances))
    frozen, frozen_diagonals = lax.stop_gradient((covariances, diagonals))

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shares, failed = carry
        shares = jnp.where(failed, jnp.where(shares < 0, 0, jnp.maximum(4 * shares, 8 * eps)), shares)
        inverses = linalg.factor(frozen + shares[:, None, None] * frozen_diagonals)[1]
        inflation = ((inverses**2).sum(1) * linalg.diagonal(frozen)).max(1)
        return shares, ~((inflation < 0.25 / eps) & jnp.isfinite(inverses).all((1, 2))) & (shares < 1)

    start = jnp.full(len(covariances), -1, covariances.dtype)
    shares, _ = lax.while_loop(lambda carry: carry[1].any(), attempt, (start, start < 0))
    return covariances + shares[:, None, None] * diagonals
