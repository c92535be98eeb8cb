"""The mode of each unit's posterior, by a Newton's method that assumes no scale, no concavity and no support."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import linalg, trees
from jaxem.latents.integrand import Density, Integrand
from jaxem.tracing import without_derivatives

_MAX_STEPS = 200


class Peak(NamedTuple):
    """The highest point of each of U posteriors.

    Attributes:
        mode: (U, d).
        height: log p(x, mode), which is not finite if no possible z was found.
        size: the total size of the terms of the height.
        root, whitener: (U, d, d) an upper triangle R, where R Rᵀ is the covariance that the curvature implies, and R⁻¹.
        curved: whether the curvature implies one. If not, R is the identity.
        level: whether the slope vanishes, as it need not at a kink or at the edge of the support.
    """

    mode: Array
    height: Array
    size: Array
    root: Array
    whitener: Array
    curved: Array
    level: Array


class _Point(NamedTuple):
    """A `Peak` wherever z is, with the gradient and the full step from there."""

    peak: Peak
    gradient: Array
    step: Array

    @property
    def aim(self) -> Array:
        return (self.gradient * self.step).sum(1)


class _Search(NamedTuple):
    """The next step is `stretch` full ones, but it aims at no more gain than `reach`: a bound that has no unit."""

    point: _Point
    stretch: Array
    reach: Array
    done: Array
    steps: Array


def find_peaks(integrand: Integrand, size: int, order: int) -> Peak:
    """Return the peaks for a z of `size` entries, with implicit derivatives up to an `order`."""
    point = without_derivatives(lambda: _search(integrand, size))
    found = point.peak
    mode, converged = found.mode, found.curved & (point.aim < _tolerance(found.mode))
    # Each step at a fixed curvature makes one more order of derivatives right.
    for _ in range(order):
        gradient = integrand.sum(lambda term, z: jax.grad(term)(z), mode)
        gradient -= jnp.where(converged[:, None], 0, lax.stop_gradient(gradient))
        mode += jnp.where(found.level[:, None], times_covariance(found.root, gradient), 0)
    return _expand(integrand, mode).peak._replace(level=found.level)


def rough_peaks(integrand: Integrand, size: int) -> Peak:
    """Return the peaks to a small part of their width. This has no derivatives."""
    return _search(integrand, size).peak


def apply(matrices: Array, vectors: Array) -> Array:
    """Multiply each unit's vectors, (U, ..., d), by its matrix, (U, d, d)."""
    if matrices.shape[-1] > 4:
        return jnp.einsum("uij,u...j->u...i", matrices, vectors)
    # On so few entries, written-out terms fuse with their neighbours and a batched product does not.
    matrices = jnp.expand_dims(matrices, range(1, vectors.ndim - 1))
    return functools.reduce(jnp.add, (matrices[..., j] * vectors[..., j, None] for j in range(matrices.shape[-1])))


def times_covariance(roots: Array, vectors: Array) -> Array:
    """Return R Rᵀ v for each unit."""
    return apply(roots, apply(roots.mT, vectors))


def _tolerance(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps) ** 0.75


def _expand(integrand: Integrand, z: Array) -> _Point:
    def derivatives(term: Density, z: Array) -> tuple[Array, ...]:
        def first(z: Array) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(term)(z)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(first, has_aux=True)(z)
        return value, jnp.abs(value), gradient, -hessian

    height, size, gradient, precision = integrand.sum(derivatives, z, cost=z.shape[1] ** 2 + 2)
    curved = jnp.isfinite(jnp.stack(linalg.factor(lax.stop_gradient(precision)))).all((0, 2, 3))
    lower, inverse = linalg.factor(jnp.where(curved[:, None, None], precision, linalg.identity_like(precision)))
    bends = jnp.fmax(jnp.abs(linalg.diagonal(precision)), (1e-2 * gradient) ** 2)
    step = jnp.where(curved[:, None], times_covariance(inverse.mT, gradient), gradient / jnp.where(bends > 0, bends, 1))
    rounding = (bends * (4 * jnp.finfo(z.dtype).eps * z) ** 2).sum(1)
    level = curved & ((gradient * step).sum(1) < 1e-2 + rounding)
    return _Point(Peak(z, height, size, inverse.mT, lower.mT, curved, level), gradient, step)


def _search(integrand: Integrand, size: int) -> _Point:
    dtype, num_units = integrand.rows.dtype, integrand.num_units
    starts, zeros = jnp.asarray(_starts(size), dtype), jnp.zeros((num_units, size), dtype)
    tolerance = _tolerance(zeros)

    def planned(point: _Point, stretch: Array, reach: Array) -> Array:
        return point.step * jnp.fmin(stretch, reach / point.aim)[:, None]

    def try_step(search: _Search) -> _Search:
        old, step = search.point, planned(search.point, search.stretch, search.reach)
        begun = jnp.isfinite(old.peak.height) & (search.steps > 0)
        new = _expand(integrand, jnp.where(begun[:, None], old.peak.mode + step, starts[search.steps][None]))
        before, after = (old.gradient * step).sum(1), (new.gradient * step).sum(1)
        gain, noise = new.peak.height - old.peak.height, 8 * jnp.finfo(dtype).eps * (1 + old.peak.size)
        # Near the mode, slopes are finer than heights.
        closer = old.peak.curved & new.peak.curved & (old.aim < 16) & (new.aim < 0.1 * old.aim) & (gain > -4)
        rose = (gain > jnp.maximum(noise, 1e-4 * before)) | ((gain >= -noise) & (before + after > 0)) | closer
        # The origin is a saddle of many a symmetric posterior.
        usable = new.peak.curved | (new.gradient != 0).all(1) | (search.steps > 0)
        usable &= jnp.isfinite(new.peak.height + new.aim)
        accepted = usable & (rose | ~begun) & ~search.done

        unusable = new.peak._replace(height=jnp.where(jnp.isfinite(new.peak.height), jnp.nan, new.peak.height))
        old = trees.select(search.steps == 0, new._replace(peak=unusable), old)
        point = jax.tree.map(lambda a, b: jnp.where(trees.along_rows(accepted, a), a, b), new, old)
        shorter = before * jnp.clip(jnp.nan_to_num(before / (before - after)), 0.1, 0.5)
        reach = jnp.where(begun, jnp.where(accepted, jnp.fmax(search.reach, 4 * before), shorter), jnp.inf)
        stretch = jnp.where(
            begun & accepted & (after > 0.3 * before) & (before < search.reach / 2), 2 * search.stretch, 1
        )
        still = (point.peak.mode + planned(point, stretch, reach) == point.peak.mode).all(1)
        arrived = still | (reach < tolerance) | (point.peak.curved & (point.aim < tolerance))
        done = jnp.where(jnp.isfinite(point.peak.height), arrived, search.steps + 1 >= len(starts))
        return _Search(point, stretch, reach, search.done | done, search.steps + 1)

    ones, no, matrices = jnp.ones(num_units, dtype), jnp.zeros(num_units, bool), linalg.outer(zeros, zeros)
    blank = _Point(Peak(zeros, ones, ones, matrices, matrices, no, no), zeros, zeros)
    return lax.while_loop(
        lambda search: ~search.done.all() & (search.steps < len(starts) + _MAX_STEPS),
        try_step,
        _Search(blank, ones, ones, no, jnp.zeros((), jnp.int32)),
    ).point


@functools.cache
def _starts(size: int) -> np.ndarray:
    """Return where to look for a possible z: at the origin, at many distances on both sides, and then at random."""
    powers = sorted([*range(-8, 13), -12, -16, -24, 15, 18, 22, 26], key=abs)
    ladder = np.array([sign * 0.7 * 2.0**power for power in powers for sign in (1, -1)])
    rng = np.random.default_rng(0)
    scattered = rng.normal(size=(64, size)) * 10 ** rng.uniform(-1, 2, (64, 1))
    return np.concatenate([np.zeros((1, size)), np.outer(ladder, np.linspace(1, 1.3, size)), scattered])
