"""What the engine learns about the data before it fits: moments, missing entries and samples of rows.

Samples are systematic in the running total of the weights, so a weight of 2 draws what a repeated row draws.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.reduction import Block, block_size, map_blocks, sum_blocks, take, whole
from jaxem.rows import Rows, Survey, as_matrix
from jaxem.tracing import full_precision
from jaxem.trees import PyTree


@functools.partial(jax.jit, static_argnums=1)
@full_precision
def take_survey(rows: Rows, num_values: int) -> Survey:
    """Survey the data in one pass. An infinite entry makes its column's mean not finite."""
    size = max(512 if rows.size <= 8192 else 2048, 8 * min(num_values, rows.size))
    if rows.weights is None:
        chosen = jnp.asarray((_strata(size) * rows.size).astype(np.int32))
    else:
        chosen = _draw(rows.weights, size)
    sample = jax.tree.map(lambda leaf: leaf[chosen], rows.data)
    seen = lax.stop_gradient(as_matrix(sample, rows.dtype))
    # An observed value rather than a mean: a constant column then has a variance of exactly zero.
    pivot = jnp.where(jnp.isnan(seen), -jnp.inf, seen).max(0)
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)

    def moments(block: Block) -> tuple[Array, ...]:
        x = as_matrix(block.rows.data, rows.dtype) - pivot[None]
        missing = jnp.isnan(x)
        x = jnp.where(missing, 0, x)
        weights = jnp.where(block.weights >= 0, block.weights, jnp.nan)
        return weights.sum(), *(weights @ terms for terms in (missing.astype(x.dtype), x, x * x))

    total, missing, first, second = sum_blocks(moments, rows, block_size(rows.size, 4 * rows.num_columns))
    observed = jnp.where(total > missing, total - missing, 1)
    shift = first / observed
    return Survey(
        total=total,
        means=_like_observation(pivot + shift, rows),
        variances=_like_observation(jnp.maximum(second / observed - shift**2, 0), rows),
        incomplete=(missing > 0).any(),
        sample=sample,
    )


def bound_on_gaps(rows: Rows) -> int:
    """Return a bound on the missing entries of one row: 1, 2, 3, 4, 6, 8, 12, ..., so that few compile anew."""
    gaps = int(_most_gaps(rows))
    step = 1 << max(gaps.bit_length() - 2, 0)
    return min(-(-gaps // step) * step, rows.num_columns)


@jax.jit
def _most_gaps(rows: Rows) -> Array:
    def count(block: Block) -> Array:
        return jnp.isnan(as_matrix(block.rows.data, rows.dtype)).sum(1, dtype=jnp.int32)

    return map_blocks(count, rows, block_size(rows.size, rows.num_columns)).max()


def coreset(rows: Rows, survey: Survey, size: int) -> Rows:
    """Return at most `size` weighted rows that stand for the data, in the user's coordinates.

    Half of the draws follow the squared distance from the mean, so that a small, distant cluster is not missed.
    """
    if rows.size <= size:
        return whole(dataclasses.replace(rows, origin=None)).rows
    means, variances = (
        as_matrix(jax.tree.map(lambda leaf: leaf[None], tree), rows.dtype) for tree in (survey.means, survey.variances)
    )

    def importance(block: Block) -> Array:
        squares = (as_matrix(block.rows.data, rows.dtype) - means) ** 2 / jnp.where(variances > 0, variances, 1)
        return 1 + jnp.where(jnp.isfinite(squares), squares, 0).mean(1)

    importances = map_blocks(importance, rows, block_size(rows.size, rows.num_columns))
    masses = importances * rows.row_weights
    chosen = _draw(lax.stop_gradient(masses), size)
    weights = masses.sum() / (size * importances[chosen])
    return dataclasses.replace(take(rows, lambda leaf: leaf[chosen]), weights=weights, origin=None)


def _strata(size: int) -> np.ndarray:
    """Return one point in each of `size` equal parts of (0, 1), uneven so that periodic rows do not alias."""
    steps = np.arange(1, size + 1)
    return (steps - 1 + 0.01 + 0.98 * (steps**2 * 0.6180339887498949 % 1)) / size


def _draw(masses: Array, size: int) -> Array:
    totals = jnp.cumsum(masses)
    chosen = jnp.searchsorted(totals, totals[-1] * _strata(size).astype(masses.dtype), side="right")
    # Rounding in the running total can step onto a row of no mass.
    return jnp.where(masses[chosen] > 0, chosen, jnp.argmax(masses))


def _like_observation(columns: Array, rows: Rows) -> PyTree:
    leaves, structure = jax.tree.flatten(rows.data)
    parts = jnp.split(columns, np.cumsum([leaf.size // rows.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [part.reshape(leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]
    )
