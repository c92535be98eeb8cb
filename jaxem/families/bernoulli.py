"""The Bernoulli family."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families.binomial import Binomial
from jaxem.form import Kernel, Params, Setting, safe_log


@dataclass(frozen=True)
class Bernoulli(Binomial):
    """Independent zeros and ones, with `probs` (K, D): a mixture of them is the latent class model.

    The conjugate prior adds `prior_strength` rows, half of them ones.
    """

    num_trials: int = field(default=1, init=False, repr=False)
    shapes = Binomial.shapes

    @property
    def requirement(self) -> str:
        return "a Bernoulli outcome must be 0 or 1"

    def supports(self, x: Array) -> Array:
        return (x == 0) | (x == 1)

    def constants(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def scores(self, params: Params, x: Array) -> Array:
        probs = params["probs"][:, :, None]
        return jnp.where(x[None] == 1, safe_log(probs), safe_log(1 - probs))

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        return jax.random.bernoulli(key, params["probs"][z]).astype(params["probs"].dtype)

    def embed(self, data: Array, weights: Array) -> Array:
        return data

    def centres(self, given: Params) -> Array | None:
        return given.get("probs")

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self._two_products(params, setting)

    def fast_kernel(self, params: Params, setting: Setting) -> None:
        return None
