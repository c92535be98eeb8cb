"""Cholesky factors of batches of small matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this size, eliminating the whole batch at once beats a library call per matrix.
_LARGEST_ELIMINATED = 16


def diagonal(matrices: Array) -> Array:
    """Return the diagonals, (..., D), of matrices (..., D, D)."""
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)


def identity_like(matrices: Array) -> Array:
    """Return identity matrices in the shape of `matrices`."""
    return jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def outer(left: Array, right: Array) -> Array:
    """Return the outer products, (..., D, D), of vectors (..., D)."""
    return left[..., :, None] * right[..., None, :]


def symmetrize(matrices: Array) -> Array:
    """Return the symmetric part of each matrix."""
    return 0.5 * (matrices + matrices.mT)


@jax.custom_jvp
def factor(matrices: Array) -> tuple[Array, Array]:
    """Return the lower Cholesky factors of matrices (..., D, D) and their inverses; not finite if singular."""
    size = matrices.shape[-1]
    batch = symmetrize(matrices).reshape(-1, size, size)
    if size <= _LARGEST_ELIMINATED:
        roots, inverses = _eliminate(batch)
    else:
        # Two batched LAPACK calls that run at once can deadlock XLA's thread pool on a CPU.
        roots, inverses = lax.platform_dependent(
            batch, cpu=lambda batch: lax.map(_call_library, batch), default=_call_library
        )
    return roots.reshape(matrices.shape), inverses.reshape(matrices.shape)


@factor.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    roots, inverses = factor(primals[0])
    change = inverses @ symmetrize(tangents[0]) @ inverses.mT
    lower = jnp.tril(change) - 0.5 * identity_like(change) * change
    return (roots, inverses), (roots @ lower, -lower @ inverses)


def _call_library(matrices: Array) -> tuple[Array, Array]:
    roots = lax.linalg.cholesky(matrices, symmetrize_input=False)
    return roots, lax.linalg.triangular_solve(roots, identity_like(roots), left_side=True, lower=True)


def _eliminate(matrices: Array) -> tuple[Array, Array]:
    """Reduce [Σ | I] to [Lᵀ | L⁻¹] by row operations."""
    size = matrices.shape[-1]
    rows = jnp.arange(size)[None, :, None]

    def clear_column(j: Array, table: Array) -> Array:
        row = lax.dynamic_slice_in_dim(table, j, 1, axis=1)
        row = row / jnp.sqrt(lax.dynamic_slice_in_dim(row, j, 1, axis=2))
        return jnp.where(rows > j, table - row[:, :, :size].mT * row, jnp.where(rows == j, row, table))

    table = lax.fori_loop(0, size, clear_column, jnp.concatenate([matrices, identity_like(matrices)], -1))
    return jnp.tril(table[:, :, :size].mT), table[:, :, size:]
