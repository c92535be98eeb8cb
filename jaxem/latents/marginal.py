"""A rule whose M-step climbs the likelihood itself (Liu and Rubin, 1994), for accelerated fits with no closed form.

Where the data pin z down, Q hardly lets a parameter move that z can make up for, such as the mean of a mixed
model. The steps of EM then fall below rounding, far from the maximum.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxem.latents.drift import drift_of
from jaxem.latents.integrand import harmless, size_for, unit_weights
from jaxem.latents.latent import Addends, Inferred, Subject, Term
from jaxem.latents.quadrature import Quadrature
from jaxem.latents.real import Belief, Real
from jaxem.reduction import Block
from jaxem.rows import Rows
from jaxem.trees import PyTree

# Groups cannot be cut into blocks, so each sample of their information takes a whole pass.
_PROBES = 6


@dataclass(frozen=True)
class Marginal(Quadrature):
    """A rule whose terms are the likelihood once the fit is `near`, and Q before: from afar EM is the safer.

    A fit's own derivatives never pass through it. With no closed form to serve, its statistics are the `Drift`.
    """

    _order = 1

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        finding = self._adapt(subject, params)
        inferred = self._conclude(subject, params, finding._replace(state=finding.log_evidence))
        return inferred._replace(stats=drift_of(subject.rows, finding.cloud))

    def terms(self, subject: Subject, belief: Belief) -> list[Term]:
        known, near, weights = belief.state, belief.near, unit_weights(subject.rows)
        assert near is not None
        # Few units show too little of the observed information. Some of the complete then stands in for it.
        share = jnp.where(near, jnp.maximum((weights > 0).sum(dtype=weights.dtype), 1) ** -3, 1)
        cloud = belief.cloud._replace(probabilities=share * belief.cloud.probabilities)
        complete = Real.terms(self, subject, belief._replace(cloud=cloud))
        return [
            self._likelihood(subject, known, near),
            *(term._replace(summary=term._replace(active=~near)) for term in complete),
        ]

    def _likelihood(self, subject: Subject, known: Array, active: Array) -> Term:
        rows, weights = subject.rows, unit_weights(subject.rows)

        def evidence(rows: Rows, weights: Array) -> Callable[[PyTree], Array]:
            def scores(params: PyTree) -> Array:
                integrand = self._integrand(subject._replace(rows=rows), params)
                return jnp.where(weights != 0, self._integrate(integrand).log_evidence, 0)

            return scores

        if rows.units is None:
            rows = dataclasses.replace(rows, extras=known)

            def read(block: Block) -> Addends:
                x, before = harmless(block, rows, lambda _, value: value)
                scores = evidence(Rows(x, dtype=rows.dtype), block.weights)
                return Addends(block.weights, scores, jnp.where(block.weights != 0, before, 0))

            return Term(rows, size_for(rows, self.num_nodes(rows) + self.size**2), read, active)

        def in_passes(count: int) -> Term:
            scores, before = evidence(rows, weights), jnp.where(weights != 0, known, 0)
            addends = Addends(weights[:, None] / count, lambda params: scores(params)[:, None], before[:, None])
            return Term(Rows(jnp.zeros(count), dtype=rows.dtype), 1, lambda _: addends, active)

        return in_passes(_PROBES)._replace(summary=in_passes(1))


def once_near(belief: Belief, near: Array) -> Belief:
    """Tell a `Marginal` belief whether the fit is near."""
    return belief._replace(near=near)
