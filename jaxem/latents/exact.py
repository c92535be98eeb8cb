"""An E-step that the user has derived."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.latents.integrand import harmless, scaled, size_for, sum_by_group, unit_weights
from jaxem.latents.latent import Addends, Answer, Inferred, Latent, Subject, Term, scalar_from
from jaxem.parts import transformed
from jaxem.reduction import Block, map_blocks, sum_blocks
from jaxem.rows import Rows
from jaxem.trees import PyTree

Expect = Callable[[Any, Any], tuple[Array, PyTree]]


@dataclass(frozen=True, init=False)
class Exact(Latent):
    """A latent whose E-step is `expect(params, x)`, which returns log p(x) and the expected statistics.

    The log-likelihood itself takes the place of Q for whatever `maximize` leaves out, and gives all derivatives.
    With `summarize`, `expect` gets `summarize(x)` in place of x, summed over each group if there are groups.
    """

    function: Expect
    summarize: Callable[[Any], PyTree] | None

    def __init__(self, expect: Expect, summarize: Callable[[Any], PyTree] | None = None) -> None:
        if not callable(expect):
            raise ValueError(f"expect must be a function of (params, x), but it is {expect!r}.")
        # The protocol has a method named `expect`.
        object.__setattr__(self, "function", expect)
        object.__setattr__(self, "summarize", summarize)

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> Array | float:
        if subject.rows.units is not None and self.summarize is None:
            raise ValueError(
                "groups needs Exact(expect, summarize): expect sees one x, which is then the sum of summarize(row) "
                "over the rows of a group."
            )

        def first() -> Array:
            pair = self.function(params, row if self.summarize is None else self.summarize(row))
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError("expect must return a pair: log p(x), and the expected statistics.")
            return pair[0]

        return scalar_from("expect, as its first result,", first)

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        rows = self._units(subject.rows)

        def visit(block: Block) -> PyTree:
            evidence, stats = self._evaluate(params, self._read(block, rows, params))
            parts = evidence, jnp.abs(evidence), stats
            return jax.tree.map(lambda leaf: scaled(leaf, block.weights).sum(0), parts)

        evidence, cancelled, stats = sum_blocks(visit, rows, self._size(rows, params))
        return Inferred(evidence, params, stats, cancelled=cancelled)

    def pooled(self, belief: PyTree) -> None:
        return None

    def terms(self, subject: Subject, belief: PyTree) -> list[Term]:
        rows = self._units(subject.rows)

        def read(block: Block) -> Addends:
            x = self._read(block, rows, belief)
            return Addends(block.weights, lambda params: self._evaluate(params, x)[0].astype(rows.dtype))

        return [Term(rows, self._size(rows, belief), read)]

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        """Answer with the expected statistics, which are all that is known of the posterior."""
        rows = self._units(subject.rows)
        size = self._size(rows, params)
        evidence, stats = map_blocks(lambda block: self._evaluate(params, block.rows.data), rows, size)
        return Answer(evidence.astype(rows.dtype), stats)

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        raise ValueError("model cannot predict: an Exact latent knows only expectations, which posterior returns.")

    def _evaluate(self, params: PyTree, x: PyTree) -> tuple[Array, PyTree]:
        return jax.vmap(self.function, (None, 0))(params, x)

    def _read(self, block: Block, rows: Rows, params: PyTree) -> PyTree:
        return harmless(block, rows, lambda x, _: self.function(params, x)[0])[0]

    def _size(self, rows: Rows, params: PyTree) -> int:
        row = jax.tree.map(lambda leaf: leaf[0], rows.data)
        outputs = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(self.function, params, row)))
        return size_for(rows, -(-outputs // rows.num_columns))

    def _units(self, rows: Rows) -> Rows:
        """Return what `expect` sees, as rows of their own."""
        summarize = self.summarize
        if summarize is None:
            return rows
        if rows.units is None:
            return transformed(rows, jax.vmap(summarize))
        return Rows(sum_by_group(lambda x, _: summarize(x), rows, 1), unit_weights(rows), dtype=rows.dtype)
