"""The E-step and the terms of Q where the latent sees one part at a time: a shard, or a piece of a stream.

Each part holds whole sequences or groups, so it is a problem of its own, and only sums leave it. What the E-step finds
for each row stays in its shard. A stream keeps that only if it is small, and otherwise infers each piece again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxem.engine.problem import Problem
from jaxem.engine.scoring import with_subject
from jaxem.form import Params
from jaxem.latents.latent import Inferred, Term
from jaxem.parts import MOST_KEPT, fold_parts, stack_parts
from jaxem.reduction import taming
from jaxem.rows import Part
from jaxem.trees import PyTree

T = TypeVar("T")


def infer(problem: Problem, params: Params, previous: PyTree, *, fitting: bool) -> Inferred:
    """Run the latent's E-step, on all rows or on each part."""
    latent, rows = problem.model.latent, problem.rows
    if not problem.is_piecewise:
        return with_subject(problem, params, lambda subject: latent.expect(subject, params, previous), fitting=fitting)
    needs_own = False

    def of_part(own: Problem, previous: PyTree) -> tuple[Inferred, PyTree]:
        nonlocal needs_own
        inferred = infer(own, params, previous, fitting=fitting)
        pooled = latent.pooled(inferred.belief)
        needs_own = len(jax.tree.leaves(pooled)) < len(jax.tree.leaves(inferred.belief))
        details = inferred.marginals, inferred.belief if needs_own else None
        numbers = sum(jnp.size(leaf) for leaf in jax.tree.leaves(details)) * rows.size // own.rows.size
        keeps = not rows.is_streamed or previous is not None or numbers <= MOST_KEPT
        sums = Inferred(inferred.evidence, pooled, inferred.stats, None, jnp.asarray(inferred.cancelled, rows.dtype))
        return sums, details if keeps else None

    total, details = _fold(of_part, problem, previous, latent.increment)
    if details is None:
        marginals: Any = Partial(_Again("marginals", fitting), params) if problem.is_enumerated else None
        beliefs = Partial(_Again("belief", fitting), params) if needs_own else None
        return total._replace(marginals=marginals, beliefs=beliefs)
    marginals, beliefs = details
    if previous is not None:
        state = jax.tree.map(lambda new, old: lax.collapse(new, 0, 2)[: len(old)], beliefs.state, previous)
        total = total._replace(belief=total.belief._replace(state=state))
    return total._replace(marginals=None if marginals is None else lax.collapse(marginals, 0, 2), beliefs=beliefs)


def over_terms(function: Callable[[Term], T], problem: Problem, inferred: Any) -> list[T]:
    """Return `function`, a sum over rows, of each of the latent's terms, given an `Inferred` or an `Expectation`."""
    latent, belief, beliefs = problem.model.latent, inferred.belief, inferred.beliefs
    if problem.is_local:
        return []
    if beliefs is None:
        return [function(term) for term in latent.terms(problem.subject, belief)]
    again = beliefs if callable(beliefs) else None

    def of_part(own: Problem, kept: PyTree) -> tuple[list[T], None]:
        found = again(own) if again else jax.tree.map(lambda leaf: leaf[0], kept)
        # The driver may have added to the belief since the E-step.
        found = jax.tree.map(lambda a, b: a if b is None else b, belief, found, is_leaf=lambda node: node is None)
        return [function(term) for term in latent.terms(own.subject, found)], None

    return _fold(of_part, problem, None if again else beliefs)[0]


def answer_by_part(
    answer: Callable[[Problem, tuple[Array, ...]], tuple[PyTree, Array]],
    problem: Problem,
    keys: tuple[Array, ...],
    *,
    for_rows: bool,
) -> tuple[PyTree, Array]:
    """Join the parts' answers, and say whether all are sound. Groups, or `for_rows` their rows, go in order."""
    rows = problem.rows
    tally = rows.layout and rows.layout.tally

    def of_part(part: Part) -> tuple[PyTree, Array]:
        own = tuple(jax.vmap(jax.random.fold_in, (0, None))(each, part.number) for each in keys)
        values, sound = answer(dataclasses.replace(problem, rows=part.rows), own)
        return (values, part.rows.units.home if tally and part.rows.units else None), sound

    (values, home), sound = stack_parts(of_part, rows)
    if not tally:
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: rows.size], values), sound.all()
    places, size = (home.rows, tally.rows) if for_rows else (home.units, tally.groups)

    def at_home(leaf: Array) -> Array:
        return jnp.zeros((size, *leaf.shape[2:]), leaf.dtype).at[places].set(leaf, mode="drop")

    return jax.tree.map(at_home, values), sound.all()


@dataclasses.dataclass(frozen=True)
class _Again:
    """Infers one piece anew, for a field of `Inferred`. Unlike a closure, it compares by value."""

    field: str
    fitting: bool

    def __call__(self, params: Params, problem: Problem, piece: Any = None) -> PyTree:
        problem = problem if piece is None else dataclasses.replace(problem, rows=piece)
        return getattr(infer(problem, params, None, fitting=self.fitting), self.field)


def _fold(
    function: Callable[[Problem, PyTree], tuple[T, PyTree]], problem: Problem, given: PyTree, increment: Any = None
) -> tuple[T, PyTree]:
    """Call `function` with each part as a problem, and its share of what is `given`. Sum, and stack, the results."""
    rows = dataclasses.replace(problem.rows, posterior=None, extras=given)
    tamed = taming(rows)

    def of_part(part: Part) -> tuple[T, PyTree]:
        key = None if problem.key is None else jax.random.fold_in(problem.key, part.number)
        own = dataclasses.replace(tamed(part.rows), extras=None)
        return function(dataclasses.replace(problem, rows=own, key=key), part.rows.extras)

    return fold_parts(of_part, rows, increment=increment)
