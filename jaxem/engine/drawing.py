"""Systematic samples of rows, in the running total of their masses.

Masses are whole numbers of a small unit, whose sums are exact. So the same rows are drawn however the data is cut
into shards or chunks, and a weight of 2 draws what a repeated row draws. Sequences and groups count as if they lay end
to end, which no cut changes.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.parts import collected, gather, rows_of, stack_parts, sum_parts, zero_unless
from jaxem.reduction import Block, block_size, map_blocks
from jaxem.rows import FEW_ROWS, Part, Rows
from jaxem.trees import PyTree


def strata(size: int) -> np.ndarray:
    """Return one point in each of `size` equal parts of (0, 1), uneven so that periodic rows do not alias."""
    steps = np.arange(1, size + 1)
    return (steps - 1 + 0.01 + 0.98 * (steps**2 * 0.6180339887498949 % 1)) / size


def sampling(rows: Rows, num_values: int, unweighted: int | None) -> tuple[np.ndarray | None, int]:
    """Return the numbers of the survey's rows, unless weights decide them, and how many there are."""
    count, total = rows.size if rows.weights is None else unweighted, rows.size
    if tally := rows.layout and rows.layout.tally:
        count, total = None if tally.weighted else tally.rows, tally.rows
    # The padding of lanes depends on the cut, unless the rows are few.
    size = max(512 if total <= (FEW_ROWS if rows.lanes else 2 * FEW_ROWS) else 2048, 8 * min(num_values, total))
    return None if count is None else (strata(size) * count).astype(np.int32), size


def typical_rows(rows: Rows, numbers: Array | None, size: int) -> PyTree:
    """Return the data of the rows that `sampling` asks for."""
    if numbers is None:
        return draw(rows, size, sum_parts(lambda part: part.rows.row_weights.sum(), rows)).data
    if rows.layout is None or rows.layout.tally is None:
        return gather(rows, numbers if rows.order is None else rows.order[numbers]).data

    def own_rows(part: Part) -> PyTree:
        data, weights, _ = rows_of(part, numbers - part.first)
        return zero_unless(weights > 0, data)

    return sum_parts(own_rows, rows)


def draw(rows: Rows, size: int, total: Array, importance: Callable[[PyTree], Array] | None = None) -> Rows:
    """Draw `size` rows in proportion to their weights times the `importance` of their data.

    `total` is about the sum of those products, or up to a few times more. The sample's weights undo the importance,
    and its extras are the positions that it came from.
    """
    # A power of two scales without rounding. The odd factor keeps a round total from the border between two of them.
    bound = 1.37 * lax.stop_gradient(total)
    scale = jnp.frexp(bound)[0] / bound
    rows = dataclasses.replace(rows, origin=None, posterior=None, extras=None)
    if rows.is_tied and rows.layout is not None and not rows.layout.intact:
        rows = collected(rows)

    def masses_in(part: Part) -> Array:
        def of_block(block: Block) -> Array:
            shares = jnp.maximum(block.rows.row_weights, 0) * scale
            return lax.stop_gradient(shares if importance is None else shares * importance(block.rows.data))

        if part.rows.extras is not None:
            return part.rows.extras
        # An importance is finite even for a row of no weight.
        own = dataclasses.replace(part.rows, tame=True)
        shares = map_blocks(of_block, own, own.size if importance is None else block_size(own.size, own.num_columns))
        numbers = _end_to_end(own, own.units.ranks) if own.lanes and own.units else jnp.arange(own.size)
        return _rounded(_end_to_end(own, shares) * 2.0**29, part.first + numbers)

    if rows.layout is None:
        rows = dataclasses.replace(rows, extras=masses_in(Part(rows, 0)))
    sums = stack_parts(lambda part: masses_in(part).sum(dtype=jnp.int32), rows)
    ends = jnp.cumsum(sums)
    targets = jnp.minimum(
        (ends[-1].astype(rows.dtype) * strata(size).astype(rows.dtype)).astype(jnp.int32), ends[-1] - 1
    )

    def drawn_from(part: Part) -> PyTree:
        own = targets - (ends - sums)[part.number]
        found, size = jnp.searchsorted(jnp.cumsum(masses_in(part)), own, side="right"), part.rows.size
        inside, places = (own >= 0) & (found < size), _end_to_end(part.rows, jnp.arange(size, dtype=jnp.int32))[found]
        return rows_of(part, jnp.where(inside, places, -1)), jnp.where(inside, part.number * size + places, 0)

    (data, _, labels), positions = sum_parts(drawn_from, rows)
    weights = jnp.full(size, ends[-1].astype(rows.dtype) * 2.0**-29 / size / scale)
    weights = weights if importance is None else weights / importance(data)
    return rows.with_columns((data, weights, labels, None, positions))


def _end_to_end(rows: Rows, values: Array) -> Array:
    """Put a value for each row in the order of the sequences or the groups."""
    if rows.lanes is not None:
        return values.reshape(rows.lanes.steps.shape).T.ravel()
    return values if rows.order is None else values[rows.order]


def _rounded(values: Array, positions: Array) -> Array:
    """Round up as often as the fraction asks, so that even masses below one unit count."""
    whole = jnp.floor(values)
    thresholds = (positions.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) >> 8).astype(values.dtype) * 2.0**-24
    return whole.astype(jnp.int32) + (values - whole > thresholds)
