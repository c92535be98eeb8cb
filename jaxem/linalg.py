"""The algebra of normal distributions: batches of small matrices, and their Cholesky factors."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LOG_2PI = math.log(2 * math.pi)
_PANEL = 16
# Each halving doubles the code to compile.
_MOST_HALVINGS, _LEAST_HALVED = 3, 96
# A product with a triangle this large is faster in strips that leave out most of the zeros.
_LEAST_STRIPPED, _STRIPS = 256, 4


def diagonal(matrices: Array) -> Array:
    """Return the diagonals, (..., D), of matrices (..., D, D)."""
    # A strided slice fuses with its neighbours. `jnp.diagonal` is a gather, and its derivative a loop.
    size = matrices.shape[-1]
    return lax.slice_in_dim(matrices.reshape(*matrices.shape[:-2], size * size), 0, None, size + 1, axis=-1)


def identity_like(matrices: Array) -> Array:
    """Return identity matrices in the shape of `matrices`."""
    return jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)


def outer(left: Array, right: Array) -> Array:
    """Return the outer products, (..., D, D), of vectors (..., D)."""
    return left[..., :, None] * right[..., None, :]


def with_ones(table: Array) -> Array:
    """Put a row of ones above a table (D, B)."""
    return jnp.concatenate([jnp.ones_like(table[:1]), table])


def in_runs(array: Array, length: int, axis: int = 0) -> Array:
    """Cut an axis into runs of this length, on a new axis after it. Zeros fill the last run."""
    widths = [(0, -size % length if i == axis else 0) for i, size in enumerate(array.shape)]
    return jnp.pad(array, widths).reshape(*array.shape[:axis], -1, length, *array.shape[axis + 1 :])


def symmetrize(matrices: Array) -> Array:
    """Return the symmetric part of each matrix."""
    return 0.5 * (matrices + matrices.mT)


def lower_times(triangles: Array, vectors: Array) -> Array:
    """Return the products of lower triangular matrices (K, D, D) with vectors (K, D, B)."""
    strips = _strips(triangles.shape[1])
    return jnp.concatenate([triangles[:, start:stop, :stop] @ vectors[:, :stop] for start, stop in strips], axis=1)


def _strips(size: int) -> list[tuple[int, int]]:
    count = _STRIPS if size >= _LEAST_STRIPPED else 1
    return [(size * i // count, size * (i + 1) // count) for i in range(count)]


@jax.custom_jvp
def factor(matrices: Array) -> tuple[Array, Array]:
    """Return the lower Cholesky factors of matrices (..., D, D) and their inverses; not finite if singular."""
    size = matrices.shape[-1]
    batch = symmetrize(matrices).reshape(-1, size, size)
    # On a CPU, LAPACK's idle threads spin on the cores that XLA needs next, and batched calls can deadlock it.
    roots, inverses = _halve(batch, _MOST_HALVINGS) if jax.default_backend() == "cpu" else _call_library(batch)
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


def _halve(matrices: Array, depth: int) -> tuple[Array, Array]:
    """Factor the first half of the columns and then what they leave, so that most of the work is in large products."""
    if not depth or matrices.shape[-1] < _LEAST_HALVED:
        return _eliminate(matrices)
    half = matrices.shape[-1] // 2
    (first, first_inverse), across = _halve(matrices[:, :half, :half], depth - 1), matrices[:, half:, :half]
    below = across @ first_inverse.mT
    # A product with the inverse is as accurate as a substitution only once it is refined.
    below += (across - below @ first.mT) @ first_inverse.mT
    last, last_inverse = _halve(matrices[:, half:, half:] - below @ below.mT, depth - 1)
    zeros, mixed = jnp.zeros_like(below.mT), -last_inverse @ (below @ first_inverse)
    return jnp.block([[first, zeros], [below, last]]), jnp.block([[first_inverse, zeros], [mixed, last_inverse]])


@jax.jit
def _eliminate(matrices: Array) -> tuple[Array, Array]:
    """Reduce [Σ | I] to [Lᵀ | L⁻¹] by row operations, a panel of rows at a time."""
    size = matrices.shape[-1]
    num_panels = -(-size // _PANEL)
    height = -(-size // num_panels)
    padded = num_panels * height
    # XLA would hoist a plain identity out of a fit's loop, once for each call, and then not merge equal calls.
    identity = jnp.broadcast_to(np.eye(padded, dtype=bool), (len(matrices), padded, padded)).astype(matrices.dtype)
    table = jnp.concatenate([identity.at[:, :size, :size].set(matrices), identity], axis=2)

    def reduce_panel(panel: Array, top: Array | int) -> Array:
        def clear_column(j: Array, panel: Array) -> Array:
            rows = lax.broadcasted_iota(j.dtype, panel.shape, 1)
            row = lax.dynamic_slice_in_dim(panel, j, 1, axis=1)
            row = row / jnp.sqrt(lax.dynamic_slice_in_dim(row, top + j, 1, axis=2))
            factors = lax.dynamic_slice_in_dim(row, top, height, axis=2).mT
            return jnp.where(rows > j, panel - factors * row, jnp.where(rows == j, row, panel))

        return lax.fori_loop(0, height, clear_column, panel)

    def clear_panel(table: Array, top: Array) -> tuple[Array, Array]:
        panel = reduce_panel(lax.dynamic_slice_in_dim(table, top, height, axis=1), top)
        return table - panel[:, :, :padded].mT @ panel, panel

    if num_panels == 1:
        table = reduce_panel(table, 0)
    else:
        panels = lax.scan(clear_panel, table, height * jnp.arange(num_panels))[1]
        table = panels.swapaxes(0, 1).reshape(table.shape)
    return jnp.tril(table[:, :size, :size].mT), table[:, :size, padded : padded + size]
