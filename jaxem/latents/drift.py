"""Signs that z makes up for a parameter that is off, as the effects of a mixed model do for its mean."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.latents.integrand import scaled, unit_weights
from jaxem.latents.real import Cloud, Real
from jaxem.rows import Rows
from jaxem.tracing import value_and_grad
from jaxem.trees import PyTree

# As shares of the mean square of z: the squared mean of a z that is adrift or only aside, and a pinned z's variance.
_ADRIFT, _ASIDE, _PINNED = 0.99, 0.04, 1e-5


class Drift(NamedTuple):
    """The units' weight, and their weighted sums, (d,), of z, of its square and of its posterior variance."""

    weight: Array
    first: Array
    second: Array
    variance: Array

    @property
    def is_far(self) -> Array:
        """Whether the posteriors all lie ten deviations to one side of zero."""
        return self._aside(_ADRIFT).any()

    @property
    def is_frozen(self) -> Array:
        """Whether they lie to one side, and are so narrow that a step of EM towards zero is lost in rounding."""
        return (self._aside(_ASIDE) & (self.variance < _PINNED * self.second)).any()

    def _aside(self, share: float) -> Array:
        return (self.first / self.weight) ** 2 > share * self.second / self.weight


def drift_of(rows: Rows, cloud: Cloud) -> Drift:
    """Sum up the posteriors of a rule. The flanks of a single node stand for its spread."""
    weights, places = unit_weights(rows), cloud.nodes
    places = places if cloud.correction is None else places + cloud.correction.shift
    deviations = places - (cloud.probabilities[..., None] * places).sum(1, keepdims=True)
    sums = scaled(jnp.stack([places, places**2, deviations**2], 2), weights[:, None] * cloud.probabilities)
    return Drift(weights.sum(), *sums.sum((0, 1)))


def shifts(latent: Real, log_joint: Callable[..., Array], params: PyTree, data: PyTree, drift: Drift) -> list[Array]:
    """Mark the leaves that z may make up for: they do not bear on its curvature in these rows, only on its place.

    There are none if `log_latent` says that z belongs where it is.
    """
    mean = (drift.first / drift.weight).reshape(latent.shape)
    z = jnp.linspace(0.3, 0.7, latent.size, dtype=mean.dtype).reshape(latent.shape)
    log_latent = latent.log_latent or (lambda params, z: jnp.zeros((), z.dtype))

    def curvature(params: PyTree) -> Array:
        def total(z: Array) -> Array:
            return jax.vmap(lambda x: log_joint(params, x, z))(data).sum() + log_latent(params, z)

        return jax.jvp(lambda at: jax.jvp(total, (at,), (z,))[1], (z,), (z,))[1]

    astray = log_latent(params, 0 * mean) >= log_latent(params, mean)
    return [astray & (leaf == 0).all() for leaf in jax.tree.leaves(value_and_grad(curvature, params)[1])]
