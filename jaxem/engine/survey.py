"""What the engine learns about the data before it fits: moments, missing entries and samples of rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import trees
from jaxem.engine.drawing import draw, sampling, typical_rows
from jaxem.parts import stack_parts
from jaxem.reduction import Block, block_size, map_blocks, sum_blocks, whole
from jaxem.rows import Part, Rows, Survey, as_matrix
from jaxem.tracing import full_precision, written_out
from jaxem.trees import PyTree


def take_survey(rows: Rows, num_values: int, unweighted: int | None = None) -> Survey:
    """Survey the data in one pass. An infinite entry makes its column's mean not finite.

    `unweighted` is the number of rows before the padding, if all of them have a weight of one.
    """
    return _survey(rows, *sampling(rows, num_values, unweighted))


def glance(rows: Rows, num_values: int, unweighted: int | None = None) -> Survey | None:
    """Return a survey with NaN for moments, at a tenth of the cost, if no entry is missing and nothing is amiss."""
    # Where every row is sound, any will do for the sample, and drawing by weight would take most of the time.
    survey, fine = _glance(rows, *sampling(rows, num_values, unweighted or (rows.size if rows.tame else None)))
    return survey if not trees.is_traced(fine) and fine else None


@functools.partial(jax.jit, static_argnums=2)
def _glance(rows: Rows, places: Array | None, size: int) -> tuple[Survey, Array]:
    total, unknown = rows.row_weights.sum(), _like_observation(jnp.full(rows.num_columns, jnp.nan, rows.dtype), rows)
    squares = sum(jnp.square(leaf.astype(rows.dtype)).sum() for leaf in jax.tree.leaves(rows.data))
    fine = jnp.isfinite(4 * total * (1 + squares)) & (total > 0) & (rows.row_weights.min() >= 0)
    return Survey(total, unknown, unknown, jnp.array(False), typical_rows(rows, places, size)), fine


@functools.partial(jax.jit, static_argnums=2)
@full_precision
def _survey(rows: Rows, places: Array | None, size: int) -> Survey:
    sample = typical_rows(rows, places, size)
    seen = lax.stop_gradient(as_matrix(sample, rows.dtype))
    # An observed value rather than a mean: a constant column then has a variance of exactly zero.
    pivot = jnp.where(jnp.isnan(seen), -jnp.inf, seen).max(0)
    pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)

    def moments(block: Block) -> tuple[Array, ...]:
        x = as_matrix(block.rows.data, rows.dtype).T
        # A CPU vectorizes short rows only once they are transposed.
        x = (written_out(x) if 1 < len(x) <= 16 and x.shape[1] > 1024 else x) - pivot[:, None]
        missing = jnp.isnan(x)
        x = jnp.where(missing, 0, x)
        weights = jnp.where(block.weights >= 0, block.weights, jnp.nan)
        return weights.sum(), *(terms @ weights for terms in (missing.astype(x.dtype), x, x * x))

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

    def most(part: Part) -> Array:
        return map_blocks(count, part.rows, block_size(part.rows.size, rows.num_columns)).max()

    return stack_parts(most, rows).max()


def coreset(rows: Rows, survey: Survey, size: int) -> Rows:
    """Return at most `size` weighted rows that stand for the data, in the user's coordinates.

    Half of the draws follow the squared distance from the centre, so that a small, distant cluster is not missed.
    """
    if rows.size <= size:
        return whole(dataclasses.replace(rows, origin=None)).rows

    def as_row(tree: PyTree) -> Array:
        return as_matrix(jax.tree.map(lambda leaf: leaf[None], tree), rows.dtype)

    # The last digits of a sum depend on how the data is cut, and must not change a draw. So the centres and the
    # spreads are those of the survey's sample, and the sums only correct the spreads by a power of two.
    survey, origin = lax.stop_gradient((survey, 0 if rows.origin is None else as_row(rows.origin)))
    sample = as_matrix(survey.sample, rows.dtype) + origin
    centres = jnp.nan_to_num(jnp.nanmean(sample, 0, keepdims=True))
    spreads = jnp.nanmean((sample - centres) ** 2, 0, keepdims=True)
    spreads = jnp.where(spreads > 0, spreads, 1)
    ratios = 1.37 * (as_row(survey.variances) + (as_row(survey.means) + origin - centres) ** 2) / spreads
    scales = 16 * jnp.frexp(ratios)[0] / ratios * 2 / spreads

    def importance(data: PyTree) -> Array:
        squares = jnp.floor((as_matrix(lax.stop_gradient(data), rows.dtype) - centres) ** 2 * scales)
        return 16 * rows.num_columns + jnp.where(jnp.isfinite(squares), squares, 0).sum(1)

    return draw(rows, size, survey.total * (40 * rows.num_columns), importance)


def _like_observation(columns: Array, rows: Rows) -> PyTree:
    leaves, structure = jax.tree.flatten(rows.data)
    parts = jnp.split(columns, np.cumsum([leaf.size // len(leaf) for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [part.reshape(leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]
    )
