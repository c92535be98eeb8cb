"""Sets that parameters live in, each with a map to free coordinates of the same shape.

Users see `positive`, `unit_interval`, `interval(low, high)`, `simplex`, `positive_definite` and `ordered`.
Leading axes are batch axes. An entry exactly on a boundary, such as a probability of zero, stays there.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import linalg

__all__ = ["Constraint", "interval", "ordered", "positive", "positive_definite", "simplex", "unit_interval"]

# How far a start may be from summing to one, or from symmetry: values typed to four decimals pass.
_SLACK = 5e-4


@dataclass(frozen=True)
class Constraint:
    """The real line, and the base of the other constraints.

    `held` marks the entries that must keep their value in `anchor`. None means that the user holds none.
    """

    event_ndim: ClassVar[int] = 0

    def violation(self, value: np.ndarray) -> str | None:
        """Say what a finite value must be, if it is outside the set."""
        return None

    def dimension(self, free: np.ndarray) -> int:
        """Return in how many directions a value can move if only the entries marked `free` may."""
        return int(free.sum())

    def on_boundary(self, value: Array) -> Array:
        """Mark the entries that have no finite free coordinate."""
        return jnp.zeros(value.shape, bool)

    def snap(self, value: Array) -> Array:
        """Put on the boundary what rounding has carried past it, as it may a ratio of two equal sums."""
        return value

    def to_free(self, value: Array, held: Array | None) -> Array:
        """Return the free coordinates of a value."""
        return value

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        """Return the value at free coordinates. The caller restores held and boundary entries."""
        return free

    def inward(self, free: Array, held: Array | None) -> Array:
        """Return ±1, pointing away from the nearer boundary, for logarithmic coordinates, and 0 for others."""
        return jnp.zeros_like(free)

    def resolution(self, value: Array, free: Array, held: Array | None) -> Array:
        """Return how far rounding moves each free coordinate, in units of the dtype's epsilon."""
        return jnp.abs(free) + jnp.abs(self.inward(free, held))

    def spare(self, value: Array, pinned: Array) -> Array:
        """Mark coordinates that are not needed: the others reach every value that keeps the `pinned` entries."""
        return jnp.zeros(value.shape, bool)


@dataclass(frozen=True)
class Undeclared(Constraint):
    """For a closed form's result that has no declared constraint: where it sums to one, it goes on doing so.

    Otherwise extrapolation would find that it can raise the objective by inflating probabilities.
    """

    def snap(self, value: Array) -> Array:
        # It may be a probability. If it is not, it moves by no more than rounding.
        return _snapped(value, -math.inf, 1, 16 * jnp.finfo(value.dtype).eps)

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        if not anchor.ndim or held is not None:
            return free
        return free / jnp.where(self._normalized(anchor), free.sum(-1, keepdims=True), 1)

    def spare(self, value: Array, pinned: Array) -> Array:
        if not value.ndim:
            return super().spare(value, pinned)
        return simplex.spare(value, pinned) & self._normalized(value) & ~pinned.any()

    def _normalized(self, value: Array) -> Array:
        sums_to_one = jnp.abs(value.sum(-1, keepdims=True) - 1) < 16 * jnp.finfo(value.dtype).eps
        return sums_to_one & (value >= 0).all(-1, keepdims=True)


@dataclass(frozen=True)
class _Positive(Constraint):
    def violation(self, value: np.ndarray) -> str | None:
        return "must be positive" if (value < 0).any() else None

    def on_boundary(self, value: Array) -> Array:
        return value <= 0

    def to_free(self, value: Array, held: Array | None) -> Array:
        return jnp.log(jnp.where(value > 0, value, 1))

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        return jnp.exp(free)

    def inward(self, free: Array, held: Array | None) -> Array:
        return jnp.ones_like(free)


@dataclass(frozen=True)
class _Simplex(_Positive):
    event_ndim: ClassVar[int] = 1

    def violation(self, value: np.ndarray) -> str | None:
        if (value < 0).any() or (np.abs(value.sum(-1) - 1) > _SLACK).any():
            return "must lie on the simplex: not negative, and summing to 1 along the last axis"
        return None

    def dimension(self, free: np.ndarray) -> int:
        return int(np.maximum(free.sum(-1) - 1, 0).sum())

    def snap(self, value: Array) -> Array:
        return unit_interval.snap(value)

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        pinned = self.on_boundary(anchor) if held is None else held | self.on_boundary(anchor)
        remaining = jnp.maximum(1 - jnp.where(pinned, anchor, 0).sum(-1, keepdims=True), 0)
        return remaining * jax.nn.softmax(jnp.where(pinned, -1e30, free))

    def spare(self, value: Array, pinned: Array) -> Array:
        return jax.nn.one_hot(jnp.where(pinned, -1, value).argmax(-1), value.shape[-1], dtype=bool)


@dataclass(frozen=True)
class _Interval(Constraint):
    low: float
    high: float

    def violation(self, value: np.ndarray) -> str | None:
        outside = (value < self.low) | (value > self.high)
        return f"must lie in the interval [{self.low:g}, {self.high:g}]" if outside.any() else None

    def on_boundary(self, value: Array) -> Array:
        return (value <= self.low) | (value >= self.high)

    def snap(self, value: Array) -> Array:
        return _snapped(value, self.low, self.high, 256 * jnp.finfo(value.dtype).eps * max(-self.low, self.high))

    def to_free(self, value: Array, held: Array | None) -> Array:
        inside = jnp.where(self.on_boundary(value), 0.5 * (self.low + self.high), value)
        return jnp.log(inside - self.low) - jnp.log(self.high - inside)

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        return jnp.clip(self.low + (self.high - self.low) * jax.nn.sigmoid(free), self.low, self.high)

    def inward(self, free: Array, held: Array | None) -> Array:
        return jnp.where(free > 0, -1, 1).astype(free.dtype)

    def resolution(self, value: Array, free: Array, held: Array | None) -> Array:
        return 1 + jnp.abs(free) + jnp.abs(value) / jnp.minimum(value - self.low, self.high - value)


@dataclass(frozen=True)
class _HalfLine(Constraint):
    """The values on one side of `bound`: above it if `side` is 1, below it if -1."""

    bound: float
    side: int

    def violation(self, value: np.ndarray) -> str | None:
        if (self.side * (value - self.bound) < 0).any():
            return f"must be at {'least' if self.side > 0 else 'most'} {self.bound:g}"
        return None

    def on_boundary(self, value: Array) -> Array:
        return self.side * (value - self.bound) <= 0

    def to_free(self, value: Array, held: Array | None) -> Array:
        return positive.to_free(self.side * (value - self.bound), held)

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        return self.bound + self.side * jnp.exp(free)

    def inward(self, free: Array, held: Array | None) -> Array:
        return jnp.ones_like(free)

    def resolution(self, value: Array, free: Array, held: Array | None) -> Array:
        return jnp.abs(free) + jnp.abs(value) * jnp.exp(-free)


@dataclass(frozen=True)
class _Coupled(Constraint):
    """A constraint whose map mixes the entries of a vector or matrix.

    No such map can leave single entries in place. A partly held vector or matrix therefore serves as its own
    coordinates and is NaN outside the set, which every safeguarded step refuses.
    """

    def _encode(self, value: Array) -> Array:
        raise NotImplementedError

    def _decode(self, free: Array) -> Array:
        raise NotImplementedError

    def _logarithmic(self, free: Array) -> Array:
        raise NotImplementedError

    def _complete(self, free: Array, anchor: Array, held: Array) -> Array:
        raise NotImplementedError

    def _partly(self, held: Array) -> Array:
        return held.any(tuple(range(-self.event_ndim, 0)), keepdims=True)

    def to_free(self, value: Array, held: Array | None) -> Array:
        free = self._encode(value)
        return free if held is None else jnp.where(self._partly(held), value, free)

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        if held is None:
            return self._decode(free)
        partly = self._partly(held)
        raw = self._complete(jnp.where(partly, free, anchor), anchor, held)
        inside = ~self._partly(~jnp.isfinite(self._encode(jax.lax.stop_gradient(raw))))
        return jnp.where(partly, jnp.where(inside, raw, jnp.nan), self._decode(jnp.where(partly, 0, free)))

    def inward(self, free: Array, held: Array | None) -> Array:
        logarithmic = self._logarithmic(free)
        return logarithmic if held is None else jnp.where(self._partly(held), 0, logarithmic)


@dataclass(frozen=True)
class _PositiveDefinite(_Coupled):
    """Σ = U diag(d) Uᵀ with U unit lower triangular. The coordinates are U below the diagonal and log d on it."""

    event_ndim: ClassVar[int] = 2

    def violation(self, value: np.ndarray) -> str | None:
        if value.shape[-1] != value.shape[-2]:
            return f"must be square in its last two axes, but has shape {value.shape}"
        variances = np.diagonal(value, axis1=-2, axis2=-1).astype(np.float64)
        if (variances > 0).all():
            correlations = value / np.sqrt(variances[..., :, None] * variances[..., None, :])
            symmetric = (np.abs(correlations - correlations.mT) <= _SLACK).all()
            if symmetric and (np.linalg.eigvalsh(correlations) > 0).all():
                return None
        return "must be symmetric and positive definite"

    def dimension(self, free: np.ndarray) -> int:
        return int(np.tril(free & free.mT).sum())

    def spare(self, value: Array, pinned: Array) -> Array:
        return ~jnp.tril(~pinned.mT)

    def _encode(self, value: Array) -> Array:
        root, _ = linalg.factor(value)
        pivots = linalg.diagonal(root)[..., None, :]
        return jnp.where(linalg.identity_like(root) > 0, 2 * jnp.log(pivots), root / pivots)

    def _decode(self, free: Array) -> Array:
        unit = jnp.tril(free, -1) + linalg.identity_like(free)
        return linalg.symmetrize((unit * jnp.exp(linalg.diagonal(free))[..., None, :]) @ unit.mT)

    def _logarithmic(self, free: Array) -> Array:
        return linalg.identity_like(free)

    def _complete(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held | held.mT, anchor, jnp.tril(free) + jnp.tril(free, -1).mT)

    def resolution(self, value: Array, free: Array, held: Array | None) -> Array:
        # Nearly collinear columns amplify the rounding of the entries in the small pivots.
        root, inverse = linalg.factor(value)
        deviations = jnp.sqrt(linalg.diagonal(value))
        gain = (jnp.abs(inverse) * deviations[..., None, :]).sum(-1)
        pivots = linalg.diagonal(root)
        mixed = linalg.outer(gain * pivots, gain / pivots) + jnp.abs(free)
        return mixed if held is None else jnp.where(self._partly(held), jnp.abs(free), mixed)


@dataclass(frozen=True)
class _Ordered(_Coupled):
    """The coordinates are the first entry and the logarithms of the gaps."""

    event_ndim: ClassVar[int] = 1

    def violation(self, value: np.ndarray) -> str | None:
        return "must be ordered, rising along the last axis" if (np.diff(value) <= 0).any() else None

    def _encode(self, value: Array) -> Array:
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], -1)

    def _decode(self, free: Array) -> Array:
        value = jnp.concatenate([free[..., :1], jnp.exp(free[..., 1:])], -1).cumsum(-1)
        # Entries that rounding has merged would have no coordinates.
        return jnp.where((jnp.diff(value) > 0).all(-1, keepdims=True), value, jnp.nan)

    def _logarithmic(self, free: Array) -> Array:
        return jnp.ones_like(free).at[..., 0].set(0)

    def _complete(self, free: Array, anchor: Array, held: Array) -> Array:
        return jnp.where(held, anchor, free)

    def resolution(self, value: Array, free: Array, held: Array | None) -> Array:
        gaps = jnp.where(self.inward(free, held) > 0, jnp.exp(free), 1)
        return jnp.abs(free) + jnp.abs(value) / gaps


def _snapped(value: Array, low: float, high: float, slack: float) -> Array:
    excess = jax.lax.stop_gradient(value - jnp.clip(value, low, high))
    return value - jnp.where(jnp.abs(excess) <= slack, excess, 0)


def interval(low: float, high: float) -> Constraint:
    """Keep every entry between `low` and `high`. Either may be infinite."""
    if not low < high:
        raise ValueError(f"interval needs low < high, but got low={low} and high={high}.")
    if math.isinf(low):
        return Constraint() if math.isinf(high) else _HalfLine(float(high), -1)
    return _HalfLine(float(low), 1) if math.isinf(high) else _Interval(float(low), float(high))


positive: Constraint = _Positive()
unit_interval: Constraint = interval(0, 1)
simplex: Constraint = _Simplex()
positive_definite: Constraint = _PositiveDefinite()
ordered: Constraint = _Ordered()
