"""Finite mixtures of any family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint, simplex
from jaxem.families.family import Family, prior_strength
from jaxem.families.gaussian import Gaussian
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, Summary, safe_log
from jaxem.latents.discrete import Discrete
from jaxem.model import Model
from jaxem.models.components import Components, model_of
from jaxem.trees import PyTree


def mixture(
    family: Family,
    num_components: int,
    *,
    prior: bool = False,
    log_prior: Callable[[Params], Array] | None = None,
) -> Model:
    """Return a mixture: its parameters are `weights` (K,) and the family's.

    Args:
        prior: whether to use the conjugate prior, which keeps components from emptying and collapsing. It is
            worth `params["prior_strength"]` rows to each: a fixed parameter, 1 unless `init` says otherwise.
        log_prior: any other log prior density of the parameters.
    """
    latent = Discrete(num_components)
    form, emissions = Mixture(family, int(num_components), prior), Weighed(family, int(num_components), prior)
    if family.lags:
        raise ValueError("family is autoregressive, so it needs rows in order: use jaxem.models.hmm.")
    by_group = model_of(emissions, Discrete(num_components, log_latent=_log_weight), log_prior, sample=form.sample)
    return model_of(form, latent, log_prior, sample=form.sample, by_group=by_group)


def gaussian_mixture(
    num_components: int,
    covariance: str = "full",
    *,
    prior: bool = False,
    log_prior: Callable[[Params], Array] | None = None,
) -> Model:
    """Return `mixture(Gaussian(covariance), num_components, ...)`."""
    return mixture(Gaussian(covariance), num_components, prior=prior, log_prior=log_prior)


def _log_weight(params: Params, z: Array) -> Array:
    return jnp.log(params["weights"][z])


@dataclass(frozen=True)
class Weighed(Components):
    """Components with `weights` that the latent counts, once for each group of rows."""

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"weights": simplex, **self.family.constraints}

    @property
    def shapes(self) -> Shapes | None:
        own = super().shapes
        return own and {"weights": ("K",), **own}

    def mixing(self, shares: Array, data: PyTree) -> Params:
        return {"weights": shares}

    def log_prior(self, params: Params, summary: Summary) -> Array | float:
        own = prior_strength(params) * safe_log(params["weights"]).sum() if self.prior else 0.0
        return own + super().log_prior(params, summary)


@dataclass(frozen=True)
class Mixture(Weighed):
    """A family's form with the log weights added to its scores."""

    def log_joint(self, params: Params, x: PyTree, z: Array) -> Array:
        """Return log p(x, z) for one observation."""
        params = jax.tree.map(jnp.asarray, params)
        return _log_weight(params, z) + self.family.log_density(params, x, z)

    def sample(self, params: Params, key: Array, given: PyTree) -> tuple[PyTree, Array]:
        """Draw one (x, z)."""
        z_key, x_key = jax.random.split(key)
        z = jax.random.choice(z_key, self.num_components, p=params["weights"])
        return self.family.sample(params, x_key, z, given), z

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self.family.kernel(params, self._weighted(params, setting))

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        return self.family.fast_kernel(params, self._weighted(params, setting))

    def q(self, params: Params, stats: Statistics) -> Array:
        return stats.counts @ safe_log(params["weights"]) + self.family.q(params, stats)

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        counts = stats.counts + prior_strength(params)
        return {"weights": counts / counts.sum(), **self.family.maximize(params, stats, summary, held)}

    def _weighted(self, params: Params, setting: Setting) -> Setting:
        return setting._replace(offsets=setting.offsets + safe_log(params["weights"]))
