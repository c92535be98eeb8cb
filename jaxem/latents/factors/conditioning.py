"""The posterior of the factors, given the observed entries of a block of rows.

With y = (x - mean) / √ψ and W = loadings / √ψ, its mean is the least-squares solution of [W; I] z = [y; 0]. A noise
variance near zero makes W huge, and the normal equations would then lose the other columns to rounding. Inside a
block, rows lie on the last axis; it has length one in what all rows share.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.linalg import LOG_2PI
from jaxem.tracing import shortcut
from jaxem.trees import PyTree


class Conditioned(NamedTuple):
    """B rows of D columns, with K factors.

    Attributes:
        means, covariances: of z, (K, B) and (K, K, B).
        residuals: the expected noise, (D, B); zero where missing.
        leverages: its variance, (D, B); zero where missing.
        seen: one where observed and zero where missing, (D, B) or (1, 1).
    """

    log_evidence: Array
    means: Array
    covariances: Array
    residuals: Array
    leverages: Array
    seen: Array


class _Solution(NamedTuple):
    means: Array
    covariances: Array
    leverages: Array
    half_log_det: Array


class Whitening:
    """The parameters in units of the noise, for rows that are all complete or that may have `gaps`."""

    def __init__(self, params: PyTree, gaps: bool) -> None:
        self.mean, self.gaps = params["mean"], gaps
        self.deviations = jnp.broadcast_to(jnp.sqrt(params["noise_variances"]), self.mean.shape)
        self.loadings = params["loadings"] / self.deviations[:, None]
        self._shared = _orthonormalized(self.loadings.T[:, :, None])

    @property
    def width(self) -> int:
        """About how many numbers `condition` holds per row."""
        size, count = self.loadings.shape
        return (size + count) * count if self.gaps else 2 * (size + count)

    @property
    def cancellation(self) -> Array:
        """The size of the terms that cancel in a row's log density."""
        return len(self.mean) + jnp.abs(jnp.log(self.deviations)).sum() + jnp.linalg.norm(self.loadings)

    def condition(self, x: Array) -> Conditioned:
        """Condition on rows (B, D)."""
        deviations = self.deviations[:, None]
        if self.gaps:
            seen = (~jnp.isnan(x.T)).astype(x.dtype)
            y = seen * (jnp.nan_to_num(x.T) - self.mean[:, None]) / deviations
            mild = (self.loadings**2).sum(1).max() < jnp.finfo(x.dtype).eps ** -0.36
            solution = shortcut(mild, lambda: self._by_normal_equations(y, seen), lambda: self._row_by_row(y, seen))
        else:
            seen, y = jnp.ones((1, 1), x.dtype), (x - self.mean[None]).T / deviations
            top, bottom, half_log_det = self._shared
            means = bottom[..., 0].T @ (top[..., 0] @ y)
            solution = _Solution(means, _gram(bottom), (top**2).sum(0), half_log_det)
        means, covariances, leverages, half_log_det = solution
        residuals = seen * (y - self.loadings @ means)
        constant = (seen * (jnp.log(deviations) + 0.5 * LOG_2PI)).sum(0) + half_log_det
        evidence = -0.5 * ((residuals**2).sum(0) + (means**2).sum(0)) - constant
        return Conditioned(evidence, means, covariances, deviations * residuals, deviations**2 * leverages, seen)

    def _by_normal_equations(self, y: Array, seen: Array) -> _Solution:
        size, count = self.loadings.shape
        squares = linalg.outer(self.loadings, self.loadings).reshape(size, -1)
        precisions = (squares.T @ seen).reshape(count, count, -1) + jnp.eye(count, dtype=y.dtype)[:, :, None]
        roots, inverses = linalg.factor(jnp.moveaxis(precisions, -1, 0))
        covariances = _gram(jnp.moveaxis(inverses, 0, -1))
        means = (covariances * (self.loadings.T @ y)[None]).sum(1)
        # One step of refinement, from residuals that are far smaller than y.
        means += (covariances * (self.loadings.T @ (y - seen * (self.loadings @ means)) - means)[None]).sum(1)
        leverages = seen * (squares @ covariances.reshape(count**2, -1))
        return _Solution(means, covariances, leverages, jnp.log(linalg.diagonal(roots)).sum(1))

    def _row_by_row(self, y: Array, seen: Array) -> _Solution:
        top, bottom, half_log_det = _orthonormalized(self.loadings.T[:, :, None] * seen[None])
        means = (bottom * (top * y[None]).sum(1, keepdims=True)).sum(0)
        return _Solution(means, _gram(bottom), (top**2).sum(0), half_log_det)


def _gram(vectors: Array) -> Array:
    """Return the sums of the outer products of vectors (K, K, B), which lie along axis 1."""
    return (vectors[:, :, None] * vectors[:, None]).sum(0)


def _orthonormalized(columns: Array) -> tuple[Array, Array, Array]:
    """Factor [W; I] = Q R, given the columns of W, (K, D, B). Return those of W R⁻¹ and of R⁻¹, and log det R."""
    count, size, batch = columns.shape
    identity = jnp.broadcast_to(jnp.eye(count, dtype=columns.dtype)[:, :, None], (count, count, batch))
    places = jnp.arange(count)[:, None, None]

    def sweep(basis: Array, j: Array) -> tuple[Array, Array]:
        length = jnp.linalg.norm(basis[j], axis=0)
        unit = (basis[j] / length[None])[None]
        rest = basis - jnp.where(places > j, (unit * basis).sum(1, keepdims=True), 0) * unit
        return jnp.where(places == j, unit, rest), jnp.log(length)

    # Gram-Schmidt loses orthogonality with the condition number, and a second round restores it.
    basis, logs = lax.scan(sweep, jnp.concatenate([columns, identity], 1), jnp.tile(jnp.arange(count), 2))
    return basis[:, :size], basis[:, size:], logs.sum(0)
