"""A sample of the steps of sequences, each with the steps around it, for a start that takes time into account."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.engine.survey import coreset
from jaxem.parts import collected, sum_parts, take, zero_unless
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

    def own_stretches(part: Part) -> PyTree:
        assert part.rows.lanes is not None
        own = middles - part.number * part.rows.size
        places, inside = _steps_from(part.rows, own, distances)
        steps = jax.tree.map(lambda leaf: leaf[places.T], (part.rows.data, part.rows.labels))
        return zero_unless((own >= 0) & (own < part.rows.size), (*steps, inside.T, part.rows.lanes.steps.ravel()[own]))

    *steps, times = sum_parts(own_stretches, rows)
    data, labels, inside = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)
    return dataclasses.replace(drawn, extras=None), Stretches(data, labels, inside, times)


def _steps_from(rows: Rows, origins: Array, distances: Array) -> tuple[Array, Array]:
    """Return the rows, (W, M), at each distance in time from each origin, or else the origin, and which exist."""
    assert rows.lanes is not None
    (length, count), steps, origins = rows.lanes.steps.shape, rows.lanes.steps.ravel(), origins[None]
    lane, step = divmod(origins % count * length + origins // count + distances[:, None], length)
    places = step * count + lane
    inside = (lane >= 0) & (lane < count) & (steps[places] == steps[origins] + distances[:, None])
    return jnp.where(inside, places, origins), inside
