"""The E-step for a latent variable with finitely many values.

Inside a block, observations lie on the last axis: scores and probabilities are (K, B).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import lanes
from jaxem.latents.choosing import first_maximum
from jaxem.latents.grouping import group_sums
from jaxem.latents.latent import Answer, Inferred, Latent, LogJoint, Subject, Term, scalar_from
from jaxem.linalg import in_runs
from jaxem.reduction import weighted
from jaxem.rows import Rows, untiled
from jaxem.tracing import differentiated_as
from jaxem.trees import PyTree, along_rows

__all__ = ["IMPOSSIBLE", "Discrete", "Enumerated", "LogJoint", "Posterior", "first_maximum"]

# Stands for log 0 where -inf would turn a product, or its derivative, into NaN.
IMPOSSIBLE = -1e30
_LONGEST_SUM = 4096


class Posterior(NamedTuple):
    """The posterior of a block.

    Attributes:
        scores: log p(x, z), (K, B).
        log_evidence: log p(x), (B,).
        probabilities: p(z | x), (K, B).
        weights: the rows' weights, (B,).
        choices: the z of each row, (B,), if the posterior is hard.
    """

    scores: Array
    log_evidence: Array
    probabilities: Array
    weights: Array
    choices: Array | None = None

    @property
    def responsibilities(self) -> Array:
        """The probabilities times the weights, (K, B)."""
        return self.probabilities * self.weights[None]

    @property
    def counts(self) -> Array:
        """The weight that each value of z takes, (K,)."""
        return self.responsibilities.sum(1)

    def sum(self, features: Array) -> Array:
        """Return each value's weighted sums, (K, F), of features (F, B)."""
        if self.choices is not None:
            return group_sums(self.choices, features.T * self.weights[:, None], len(self.scores))
        responsibilities = self.responsibilities
        if jax.default_backend() != "cpu" and len(self.weights) > _LONGEST_SUM:
            # A product may add its terms one by one, and would drift over a block of a million rows.
            runs = (in_runs(table, _LONGEST_SUM, axis=1) for table in (responsibilities, features))
            return jnp.einsum("kcb,fcb->ckf", *runs).sum(0)
        # XLA's CPU library transposes the right operand, so that should be the smaller one.
        # Without the barrier, XLA would fold the last transpose into the product and swap them back.
        # In a shard, XLA would carry out an operand's written transpose, which `inner` does without.
        if len(features) > len(responsibilities) or len(responsibilities) <= 8:
            return lax.optimization_barrier(jnp.inner(features, responsibilities)).T
        return jnp.inner(responsibilities, features)


@dataclass(frozen=True)
class Enumerated(Latent):
    """A latent whose rows are scored for each z in 0, ..., num_values - 1."""

    num_values: int = field()

    def __post_init__(self) -> None:
        if not isinstance(self.num_values, Integral) or self.num_values < 1:
            raise ValueError(f"The number of components must be a positive integer, but it is {self.num_values!r}.")

    def tabulate(self, function: Callable[..., PyTree], params: PyTree, x: PyTree) -> PyTree:
        """Return `function(params, x, z)` for every value and row, with leading axes (K, B).

        Derivatives ignore the pairs where it is not finite.
        """
        table = self.tabulate_all(function, params, x)
        finite = [jnp.isfinite(leaf).reshape(*leaf.shape[:2], -1).all(-1) for leaf in jax.tree.leaves(table)]
        if not finite:
            return table
        possible = jnp.stack(finite).all(0)
        twin = jax.tree.map(
            lambda safe, plain: jnp.where(along_rows(possible, safe), safe, lax.stop_gradient(plain)),
            self.tabulate_where(function, params, x, possible),
            table,
        )
        return differentiated_as(table, twin)

    def tabulate_all(
        self, function: Callable[..., PyTree], params: PyTree, x: PyTree, *, for_gradient: bool = False
    ) -> PyTree:
        """Tabulate with no care for pairs that are not finite."""
        values = jnp.arange(self.num_values)
        if jax.default_backend() == "cpu" and len(jax.tree.leaves(x)[0]) >= 128:
            return jax.vmap(lambda z: lanes.over_rows(function, params, x, z, for_gradient=for_gradient))(values)
        over_rows = jax.vmap(function, in_axes=(None, 0, None))
        return jax.vmap(over_rows, in_axes=(None, None, 0))(params, x, values)

    def tabulate_where(self, function: Callable[..., PyTree], params: PyTree, x: PyTree, possible: Array) -> PyTree:
        """Tabulate the pairs marked `possible`, (K, B), and repeat one of them in place of each other pair.

        Masking afterwards would not do: zero times an infinite derivative is NaN.
        """
        alive = possible.any(1)
        values = jnp.where(alive, jnp.arange(self.num_values), jnp.argmax(alive))

        def over_rows(z: Array, keep: Array) -> PyTree:
            stand_in = jnp.argmax(keep)
            rows = jax.tree.map(lambda leaf: jnp.where(along_rows(keep, leaf), leaf, leaf[stand_in][None]), x)
            return jax.vmap(function, in_axes=(None, 0, None))(params, rows, z)

        return jax.vmap(over_rows)(values, possible[values])

    def restrict(self, scores: Array, block: Rows) -> Array:
        """Return scores (K, B) in which only a labelled row's own value is possible."""
        scores = jnp.broadcast_to(scores, (self.num_values, block.size))
        values = jnp.arange(self.num_values)[:, None]
        if block.labels is not None:
            scores = jnp.where((block.labels[None] < 0) | (block.labels[None] == values), scores, -jnp.inf)
        if block.weights is not None and not block.tame:
            # A row of no weight is as good as removed, so it may be impossible.
            scores = jnp.where((block.weights[None] > 0) | jnp.isfinite(scores), scores, IMPOSSIBLE)
        return scores

    def infer(self, scores: Array, block: Rows, weights: Array) -> Posterior:
        """Normalize scores log p(x, z), (K, B), given the block's labels."""
        scores, values = self.restrict(scores, block), jnp.arange(self.num_values)[:, None]
        top = lax.stop_gradient(scores).max(0)
        choices = first_maximum(scores) if self.hard else None
        if choices is not None:
            probabilities = (choices[None] == values).astype(scores.dtype)
            evidence = differentiated_as(top, jnp.where(probabilities > 0, scores, 0).sum(0))
        else:
            unnormalized = jnp.exp(scores - top[None])
            total = unnormalized.sum(0)
            probabilities = unnormalized * (1 / total)[None]
            evidence = top + jnp.log(total)
        if block.posterior is not None:
            probabilities, choices = untiled(block.posterior), None
        evidence = jnp.where(top < 0.1 * IMPOSSIBLE, -jnp.inf, evidence)
        return Posterior(scores, evidence, probabilities, weights, choices)


@dataclass(frozen=True)
class Discrete(Enumerated):
    """A latent z in 0, ..., num_values - 1, inferred by enumeration.

    With `hard=True` each row goes wholly to its most probable value (classification EM, as in k-means), and
    max_z log p(x, z) takes the place of log p(x). `log_latent(params, z)` counts once for each group of rows.
    """

    hard: bool = False
    log_latent: Callable[[Any, Array], Array] | None = None

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> Array | float:
        return 0.0 if self.log_latent is None else scalar_from("log_latent", self.log_latent, params, jnp.int32(0))

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        groups, owners = self._infer_groups(subject, params)
        evidence = weighted(groups.log_evidence, groups.weights).sum()
        return Inferred(evidence, groups.counts, marginals=groups.probabilities.T[owners][..., None])

    def terms(self, subject: Subject, belief: Array) -> list[Term]:
        if self.log_latent is None:
            return []
        return [Term.of_table(belief, lambda params: self._log_latents(params).astype(belief.dtype))]

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        groups, _ = self._infer_groups(subject, params)
        return Answer(groups.log_evidence, groups.probabilities.T)

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        groups, _ = self._infer_groups(subject, params)
        return Answer(groups.log_evidence, first_maximum(groups.scores))

    def _log_latents(self, params: PyTree) -> Array:
        log_latent = self.log_latent or (lambda params, z: jnp.zeros(()))
        return floored(self.tabulate(lambda params, _, z: log_latent(params, z), params, jnp.zeros(1))[:, 0])

    def _infer_groups(self, subject: Subject, params: PyTree) -> tuple[Posterior, Array]:
        """Return the posterior of the groups, and the group of each row. The engine itself infers single rows."""
        rows, units = subject.rows, subject.rows.units
        assert units is not None
        scores, counts = subject.scores[..., 0], units.multiplicities(rows.row_weights)[:, None]
        # Without the rows' common part, the sums keep the digits that tell the values apart.
        top = floored(lax.stop_gradient(scores).max(1, keepdims=True))
        ruled_out = units.total(jnp.where(scores < 0.1 * IMPOSSIBLE, counts, 0)) > 0
        scores = units.total(counts * jnp.where(scores < 0.1 * IMPOSSIBLE, 0, scores - top))
        scores = jnp.where(ruled_out, IMPOSSIBLE, scores).T + self._log_latents(params).astype(rows.dtype)[:, None]
        groups = self.infer(scores, Rows(units.weights), units.weights)
        return groups._replace(log_evidence=groups.log_evidence + units.total(counts * top)[:, 0]), units.owners


def floored(scores: Array) -> Array:
    """Replace -inf by `IMPOSSIBLE`, and keep NaN."""
    return jnp.where(scores < IMPOSSIBLE, IMPOSSIBLE, scores)
