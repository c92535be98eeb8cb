"""Sums over the rows that share a real z, and the terms of Q that they make."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.reduction import Block, block_size, map_blocks, sum_blocks
from jaxem.rows import Rows
from jaxem.trees import PyTree

T = TypeVar("T")
Density = Callable[[Array], Array]

# How many numbers the rows' results may take up before they are added to their groups.
_MOST_PENDING = 1 << 22


class Integrand(NamedTuple):
    """log p(x, z) of some units as a function of z, a vector. The units are a block of single rows, or all groups.

    Attributes:
        of_row: `(x, z)` to one row's term.
        of_unit: z to the term that counts once a unit.
    """

    rows: Rows
    of_row: Callable[[PyTree, Array], Array]
    of_unit: Density

    @property
    def num_units(self) -> int:
        """The number of units."""
        return len(unit_weights(self.rows))

    def sum(self, operator: Callable[..., T], *arguments: PyTree, cost: int = 1) -> T:
        """Return each unit's sum of `operator(term, *arguments)` over its terms. Units are on axis 0.

        `cost` is about how many times the operator evaluates a term.
        """
        rows = self.rows
        if rows.units is None:

            def of_both(x: PyTree, arguments: PyTree) -> T:
                return operator(lambda z: self.of_row(x, z) + self.of_unit(z), *arguments)

            return jax.vmap(of_both)(rows.data, arguments)

        def of_row(x: PyTree, owner: Array) -> T:
            return operator(lambda z: self.of_row(x, z), *jax.tree.map(lambda leaf: leaf[owner], arguments))

        def of_unit(idle: Array, arguments: PyTree) -> T:
            # A group of no weight has no rows, and may have no prior either.
            return operator(lambda z: self.of_unit(z) - jnp.where(idle, z @ z / 2, 0), *arguments)

        own = jax.vmap(of_unit)(rows.units.weights == 0, arguments)
        return jax.tree.map(jnp.add, own, sum_by_group(of_row, rows, cost))


def unit_weights(rows: Rows) -> Array:
    """Return the weight of each group, or else of each row."""
    return rows.row_weights if rows.units is None else rows.units.weights


def size_for(rows: Rows, cost: int) -> int:
    """Return how many rows to take at once if each is evaluated `cost` times."""
    return block_size(rows.size, cost * rows.num_columns)


def sum_by_group(function: Callable[[PyTree, Array], T], rows: Rows, cost: int) -> T:
    """Return each group's sum of `function(x, group)` over its rows, which count by their multiplicities."""
    units = rows.units
    assert units is not None
    counts = None if rows.weights is None else units.multiplicities(rows.weights)
    rows = dataclasses.replace(rows, weights=counts, extras=units.owners)

    def of_chunk(chunk: Block) -> T:
        def visit(block: Block) -> T:
            return jax.vmap(function)(block.rows.data, block.rows.extras)

        values = map_blocks(visit, dataclasses.replace(chunk.rows, weights=None), size_for(chunk.rows, cost))
        return jax.tree.map(lambda leaf: units.total(scaled(leaf, chunk.weights), chunk.positions), values)

    # With at least a row for each group, a chunk's table of groups costs no more than its rows do.
    return sum_blocks(of_chunk, rows, max(len(units.weights), _MOST_PENDING // cost))


def scaled(values: Array, weights: Array) -> Array:
    """Multiply the leading axes of `values` by weights. No weight gives zero, whatever the value."""
    values, weights = jnp.asarray(values, weights.dtype), trees.along_rows(weights, values)
    return weights * jnp.where((weights != 0) | jnp.isfinite(values), values, 0)


def harmless(block: Block, rows: Rows, score: Callable[[PyTree, Any], Array]) -> tuple[PyTree, PyTree]:
    """Return a block's data and extras, with the heaviest of `rows` in place of each that has no weight or score.

    A weight of zero would not cancel an infinite derivative.
    """
    columns = block.rows.data, block.rows.extras
    if rows.weights is None:
        return columns
    keep, heaviest = (block.weights != 0) | jnp.isfinite(jax.vmap(score)(*columns)), jnp.argmax(rows.weights)
    return jax.tree.map(
        lambda part, leaf: jnp.where(trees.along_rows(keep, part), part, leaf[heaviest][None]),
        columns,
        (rows.data, rows.extras),
    )
