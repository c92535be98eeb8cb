"""A chain whose states each emit from a mixture."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint, simplex
from jaxem.form import safe_log
from jaxem.latents.discrete import Discrete, floored
from jaxem.latents.latent import Forecast, Inferred, Subject, Term
from jaxem.latents.markov.chain import Belief, MarkovChain
from jaxem.rows import Rows
from jaxem.trees import PyTree


class _Belief(NamedTuple):
    chain: Belief
    parts: Array


@dataclass(frozen=True)
class NestedChain(MarkovChain):
    """Value z is part `z % num_parts` of state `z // num_parts`, chosen at each step by `params["weights"]`, (K, M).

    Labels, posteriors and paths are of the states.
    """

    num_parts: int = field(kw_only=True)

    @property
    def num_states(self) -> int:
        return self.num_values // self.num_parts

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {**super().constraints, "weights": simplex}

    def restrict(self, scores: Array, block: Rows) -> Array:
        by_part = jnp.broadcast_to(scores, (self.num_values, block.size)).reshape(self.num_states, self.num_parts, -1)
        return jax.vmap(Discrete(self.num_states).restrict, (1, None), 1)(by_part, block).reshape(self.num_values, -1)

    def emissions(self, subject: Subject, params: PyTree) -> Array:
        return jax.nn.logsumexp(self._joint(subject, params), axis=2)

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        inferred, rows = super().expect(subject, params, previous), subject.rows
        assert inferred.marginals is not None
        marginals = inferred.marginals[:, :, None] * jax.nn.softmax(self._joint(subject, params), axis=2)
        parts = (marginals * rows.row_weights.reshape(-1, 1, 1, rows.num_lanes)).sum((0, 3))
        return inferred._replace(
            belief=_Belief(inferred.belief, parts), marginals=marginals.reshape(subject.scores.shape)
        )

    def terms(self, subject: Subject, belief: Any) -> list[Term]:
        own = Term.of_table(belief.parts, lambda params: safe_log(params["weights"]))
        return [*super().terms(subject, belief.chain), own]

    def maximize(self, params: PyTree, belief: _Belief) -> dict[str, Array]:
        return {**super().maximize(params, belief.chain), "weights": self.shares(params, "weights", belief.parts)}

    def forecast(self, params: PyTree, state: Array, row: PyTree, future_rows: PyTree, fill: Any) -> Forecast:
        def by_state(rows: PyTree, probabilities: Array) -> PyTree:
            return fill(rows, (probabilities[:, None] * params["weights"][..., None]).reshape(self.num_values, -1))

        return super().forecast(params, state, row, future_rows, fill and by_state)

    def simulate(self, params: PyTree, keys: Array, given: PyTree, emit: Any) -> tuple[PyTree, Array]:
        def from_state(key: Array, state: Array, *rest: PyTree) -> PyTree:
            part_key, key = jax.random.split(key)
            part = jax.random.choice(part_key, self.num_parts, p=params["weights"][state])
            return emit(key, state * self.num_parts + part, *rest)

        return super().simulate(params, keys, given, emit and from_state)

    def _joint(self, subject: Subject, params: PyTree) -> Array:
        """Return the log density of each row and part given the state, (L, K, M, C)."""
        scores = subject.scores.reshape(-1, self.num_states, self.num_parts, subject.rows.num_lanes)
        return floored(scores + safe_log(params["weights"])[None, :, :, None])
