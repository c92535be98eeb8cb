"""Systematic samples of rows, in the running total of their masses.

Masses are whole numbers of a small unit, whose sums are exact. So the same rows are drawn however the data is cut
into shards or chunks, and a weight of 2 draws what a repeated row draws.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.parts import rows_of, stack_parts, sum_parts
from jaxem.reduction import Block, block_size, map_blocks
from jaxem.rows import Part, Rows
from jaxem.trees import PyTree


def strata(size: int) -> np.ndarray:
    """Return one point in each of `size` equal parts of (0, 1), uneven so that periodic rows do not alias."""
    steps = np.arange(1, size + 1)
    return (steps - 1 + 0.01 + 0.98 * (steps**2 * 0.6180339887498949 % 1)) / size


def draw(rows: Rows, size: int, total: Array, importance: Callable[[PyTree], Array] | None = None) -> Rows:
    """Draw `size` rows in proportion to their weights times the `importance` of their data.

    `total` is about the sum of those products, or up to a few times more. The sample's weights undo the importance.
    """
    # A power of two scales without rounding. The odd factor keeps a round total from the border between two of them.
    bound = 1.37 * lax.stop_gradient(total)
    scale = jnp.frexp(bound)[0] / bound
    rows = dataclasses.replace(rows, origin=None, posterior=None, extras=None)

    def masses_in(part: Part) -> Array:
        def of_block(block: Block) -> Array:
            shares = jnp.maximum(block.rows.row_weights, 0) * scale
            shares = shares if importance is None else shares * importance(block.rows.data)
            return _rounded(lax.stop_gradient(shares) * 2.0**29, part.number * part.rows.size + block.positions)

        if part.rows.extras is not None:
            return part.rows.extras
        # An importance is finite even for a row of no weight.
        own = dataclasses.replace(part.rows, tame=True)
        return map_blocks(of_block, own, own.size if importance is None else block_size(own.size, own.num_columns))

    if rows.layout is None:
        rows = dataclasses.replace(rows, extras=masses_in(Part(rows, 0)))
    sums = stack_parts(lambda part: masses_in(part).sum(dtype=jnp.int32), rows)
    ends = jnp.cumsum(sums)
    targets = jnp.minimum(
        (ends[-1].astype(rows.dtype) * strata(size).astype(rows.dtype)).astype(jnp.int32), ends[-1] - 1
    )

    def drawn_from(part: Part) -> PyTree:
        own = targets - (ends - sums)[part.number]
        return rows_of(part, jnp.where(own < 0, -1, jnp.searchsorted(jnp.cumsum(masses_in(part)), own, side="right")))

    data, _, labels = sum_parts(drawn_from, rows)
    weights = jnp.full(size, ends[-1].astype(rows.dtype) * 2.0**-29 / size / scale)
    return rows.with_columns((data, weights if importance is None else weights / importance(data), labels, None, None))


def _rounded(values: Array, positions: Array) -> Array:
    """Round up as often as the fraction asks, so that even masses below one unit count."""
    whole = jnp.floor(values)
    thresholds = (positions.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) >> 8).astype(values.dtype) * 2.0**-24
    return whole.astype(jnp.int32) + (values - whole > thresholds)
