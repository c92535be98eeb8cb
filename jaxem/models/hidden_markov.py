"""Hidden Markov models of any family."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import jax.numpy as jnp
from jax import Array, lax

from jaxem.families.family import Family, prior_strength
from jaxem.form import Params
from jaxem.latents.markov.chain import MarkovChain
from jaxem.latents.markov.nested import NestedChain
from jaxem.model import Model
from jaxem.models import covariates as driving
from jaxem.models.components import Components, model_of
from jaxem.models.seeding import cluster
from jaxem.trees import PyTree

# The share of each row of the starting transitions that goes to staying, beyond chance.
_STICKINESS = 0.5


def hmm(
    family: Family,
    num_states: int,
    *,
    mixture: int = 1,
    covariates: bool = False,
    prior: bool = False,
    log_prior: Callable[[Params], Array] | None = None,
) -> Model:
    """Return a hidden Markov model: its parameters are `initial` (K,), `transitions` (K, K) and the family's.

    Args:
        mixture: with M above 1, each state emits from a mixture with `weights` (K, M). The family then has K M
            components, of which state k owns those from k M on.
        covariates: whether the transitions depend on data {"x": (T, P), "y": outcomes}. In place of `transitions`,
            `transition_intercepts` (K, K - 1) + `transition_coefficients` (K, K - 1, P) · x are the log odds of
            each state against state 0, by the state before.
        prior: whether to use the conjugate prior. It adds `params["prior_strength"]` to every count of the chain,
            and is worth as many rows to each component: a fixed parameter, 1 unless `init` says otherwise.
        log_prior: any other log prior density of the parameters.
    """
    if not isinstance(mixture, Integral) or mixture < 1:
        raise ValueError(f"mixture must be a positive integer, but it is {mixture!r}.")
    latent = MarkovChain(
        num_states,
        log_transition=driving.log_transition if covariates else None,
        pseudo_counts=prior_strength if prior else None,
    )
    form = States(family, int(num_states * mixture), prior, int(mixture))
    latent = dataclasses.replace(latent, lags=family.lags)
    if covariates:
        form = dataclasses.replace(form, family=driving.Driven(family))
    if mixture > 1:
        latent = NestedChain(**vars(latent) | {"num_values": form.num_components}, num_parts=int(mixture))
    return model_of(form, latent, log_prior, sample=form.emit)


@dataclass(frozen=True)
class States(Components):
    """The emissions of a hidden Markov model, with `num_parts` components to a state."""

    num_parts: int

    def groups(self, key: Array, points: Array, weights: Array, labels: Array | None, **options: object) -> Array:
        """Cluster the rows into states, and then each state's into its parts."""
        if self.num_parts == 1 or options["centres"] is not None:
            return super().groups(key, points, weights, labels if self.num_parts == 1 else None, **options)
        size, complete = self.num_components // self.num_parts, bool(options["complete"])
        states = cluster(key, points, weights, size, labels=labels, complete=complete)

        def parts_of(state: Array) -> Array:
            own = jnp.where((states == state) | ~(states == state).any(), weights, 0)
            return cluster(key, points, own, self.num_parts, complete=complete, tries=1)

        return states * self.num_parts + lax.map(parts_of, jnp.arange(size))[states, jnp.arange(len(states))]

    def mixing(self, shares: Array, data: PyTree) -> Params:
        parts = shares.reshape(-1, self.num_parts)
        initial = parts.sum(1)
        transitions = _STICKINESS * jnp.eye(len(initial), dtype=initial.dtype) + (1 - _STICKINESS) * initial[None]
        chain = {"transitions": transitions}
        if isinstance(self.family, driving.Driven):
            chain = driving.without_effect(transitions, data["x"].shape[1])
        return {"initial": initial, **chain} | ({"weights": parts / initial[:, None]} if self.num_parts > 1 else {})

    def emit(self, params: Params, key: Array, z: Array, given: PyTree, past: Array | None) -> PyTree:
        """Draw one observation from component z."""
        if isinstance(self.family, driving.Driven):
            return self.family.emit(params, key, z, given, past)
        return self.family.sample(params, key, z, past if self.family.lags else given)
