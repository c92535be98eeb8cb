"""The constraints on the covariances of a state space model, whose maximum is often singular."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import linalg
from jaxem.constraints import _PositiveDefinite

# The least variance of an entry given those before it, in units of its rounding.
LEAST_RESOLVED = 256


@dataclass(frozen=True)
class Resolvable(_PositiveDefinite):
    """Positive definite, and no move takes a pivot below what the entries resolve.

    EM only creeps toward a singular matrix, but extrapolation would arrive.
    """

    def from_free(self, free: Array, anchor: Array, held: Array | None) -> Array:
        if held is None:
            here = self.to_free(lax.stop_gradient(anchor), None)
            rounding = jnp.finfo(free.dtype).eps * self.resolution(lax.stop_gradient(anchor), 0 * here, None)
            least = here + jnp.log(jnp.minimum(LEAST_RESOLVED * rounding, 1))
            free = jnp.where((linalg.identity_like(free) > 0) & (free < least), least, free)
        return super().from_free(free, anchor, held)


@dataclass(frozen=True)
class Semidefinite(Resolvable):
    """The same, but it may start out singular. An entry of no variance keeps none."""

    def violation(self, value: np.ndarray) -> str | None:
        variances = np.diagonal(value)
        slack = np.diag(np.where(variances == 0, 1, 4 * np.finfo(np.float32).eps * variances))
        if value[variances == 0].any() or super().violation(value + slack):
            return "must be symmetric and positive semidefinite"
        return None

    def on_boundary(self, value: Array) -> Array:
        certain = linalg.diagonal(value) == 0
        return certain[:, None] | certain[None]

    def resolution(self, value: Array, free: Array, held: Array | None) -> Array:
        return super().resolution(self._completed(value), free, held)

    def _encode(self, value: Array) -> Array:
        return super()._encode(self._completed(value))

    def _completed(self, value: Array) -> Array:
        return jnp.where(self.on_boundary(value), linalg.identity_like(value), value)
