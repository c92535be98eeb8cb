"""A sample of the steps of sequences, each with the steps around it, for a start that takes time into account."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.engine.survey import coreset
from jaxem.parts import collected, rows_of, sum_parts, take
from jaxem.rows import Part, Rows, Survey
from jaxem.trees import PyTree

_REACH = 4


class Stretches(NamedTuple):
    """The W consecutive steps that have each of M rows in their middle.

    Attributes:
        data, labels: (W, M, ...) and (W, M) or None. The middle row stands in for steps outside its sequence.
        inside: (W, M) marks the others.
        times: (M,) the place of each middle row in its sequence.
    """

    data: PyTree
    labels: Array | None
    inside: Array
    times: Array


def sample_with_stretches(rows: Rows, survey: Survey, size: int) -> tuple[Rows, Stretches | None]:
    """Return the `coreset`, and its stretches if the rows are sequences."""
    if rows.lanes is not None:
        drawn, stretches = stretches_of(rows, survey, size, jnp.arange(-_REACH, _REACH + 1))
        return drawn, jax.lax.stop_gradient(stretches)
    drawn, order = coreset(rows, survey, size), rows.order
    # A stream gives few rows group by group, too.
    return drawn if order is None or rows.size > size else take(drawn, lambda leaf: leaf[order]), None


def stretches_of(rows: Rows, survey: Survey, size: int, distances: Array) -> tuple[Rows, Stretches]:
    """Return the `coreset` of sequences, and the steps at some distances in time from each of its rows."""
    rows = rows if rows.layout is not None and rows.layout.intact else collected(rows)
    drawn = coreset(rows, survey, size)
    middles = jnp.arange(drawn.size) if drawn.extras is None else drawn.extras
    middles = jnp.where(drawn.row_weights > 0, middles, middles[drawn.row_weights.argmax()])

    # The middle comes first, to stand in for the others.
    distances = jnp.append(0, distances)

    def own_steps(part: Part) -> PyTree:
        """Look steps up by their places with the lanes of all parts end to end, since a stretch may span two."""
        assert part.rows.lanes is not None
        size, (length, count) = part.rows.size, part.rows.lanes.steps.shape
        number, row = divmod(middles, size)
        places = (number - part.number) * size + row % count * length + row // count
        places = (places[None] + distances[:, None]).ravel()
        own = jnp.where((places >= 0) & (places < size), places % length * count + places // length, -1)
        data, _, labels = rows_of(part, own)
        return data, labels, jnp.where(own >= 0, part.rows.lanes.steps.ravel()[own] + 1, 0)

    found = jax.tree.map(lambda leaf: leaf.reshape(len(distances), -1, *leaf.shape[1:]), sum_parts(own_steps, rows))
    steps, counts = found[:2], found[2]
    inside = (counts[1:] > 0) & (counts[1:] == counts[:1] + distances[1:, None])
    data, labels = jax.tree.map(lambda leaf: jnp.where(trees.along_rows(inside, leaf), leaf[1:], leaf[:1]), steps)
    return dataclasses.replace(drawn, extras=None), Stretches(data, labels, inside, counts[0] - 1)
