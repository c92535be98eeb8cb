"""A few rows with the mean and the covariance matrix of many. A normal likelihood cannot tell them apart."""

import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.reduction import Block, block_size, sum_blocks
from jaxem.rows import Rows, Survey
from jaxem.tracing import shortcut


def condensed(rows: Rows, survey: Survey) -> Rows:
    """Return 2 D rows in place of complete rows (N, D): a pair about the mean for each column of a root."""
    size, eps = rows.num_columns, float(jnp.finfo(rows.dtype).eps)
    pivot = lax.stop_gradient(survey.means)
    units = lax.stop_gradient(jnp.sqrt(survey.variances))
    scales = 1 / jnp.where(units > 0, units, 1)
    ridge = 16 * eps * size**0.5 * jnp.eye(size, dtype=rows.dtype)

    def moments(whitening: Array | None) -> tuple[Array, Array]:
        def sums(block: Block) -> tuple[Array, Array]:
            x = block.rows.data
            x = ((jnp.where(jnp.isnan(x), pivot[None], x) - pivot[None]) * scales[None]).T
            x = x if whitening is None else whitening @ x
            shares = x * (block.weights / survey.total)[None]
            return shares.sum(1), shares @ x.T

        first, second = sum_blocks(sums, rows, block_size(rows.size, 4 * size))
        return first, second - linalg.outer(first, first)

    shift, correlations = moments(None)
    root, whitening = linalg.factor(lax.stop_gradient(correlations) + ridge)

    def after_whitening() -> Array:
        whitened = moments(whitening)[1]
        return root @ linalg.factor(whitened + ridge * (whitened + eps))[0]

    # Rounding in the matrix would drown a direction in which the data hardly vary. A second pass sees it enlarged.
    plain = (whitening**2).sum(0).max() < eps**-0.36
    spokes = shortcut(plain, lambda: linalg.factor(correlations)[0], after_whitening).T * size**0.5
    data = pivot[None] + (shift[None] + jnp.concatenate([spokes, -spokes])) * units[None]
    return Rows(data, jnp.full(2 * size, survey.total / (2 * size)), dtype=rows.dtype)
