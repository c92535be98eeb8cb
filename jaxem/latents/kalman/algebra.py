"""Small matrices, either one (I, J) or one for each lane (I, J, C), and factors that bear singularity."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# XLA fuses a sum of this many written-out terms, and runs it far faster than a reduction.
_MOST_WRITTEN_OUT = 24
_LEAST_LANES = 32
# From so many multiplications in each lane, a matrix product repays moving the lanes to the front.
_LEAST_PRODUCT = 2048
# So many rows are eliminated one by one. A matrix product then takes them out of all others.
_PANEL = 32


def times(left: Array, right: Array) -> Array:
    """Multiply (I, J) or (I, J, C) by (J, ..., C)."""
    if left.ndim == 2:
        return jnp.tensordot(left, right, 1)
    if left.shape[-1] == 1:
        return times(left[..., 0], right)
    if len(left) * right[..., 0].size >= _LEAST_PRODUCT and right.ndim > 2:
        return jnp.einsum("ijc,j...c->i...c", left, right)
    if len(right) > _MOST_WRITTEN_OUT or left.shape[-1] < _LEAST_LANES:
        return (jnp.expand_dims(left, range(2, right.ndim)) * right[None]).sum(1)
    columns = jnp.split(left.reshape(left.shape[:2] + (1,) * (right.ndim - 3) + left.shape[2:]), len(right), 1)
    if right.ndim == 2:
        columns = [column[:, 0] for column in columns]
    return functools.reduce(jnp.add, map(jnp.multiply, columns, jnp.split(right, len(right))))


def half_square(vectors: Array) -> Array:
    """Return half the squared length of each vector, (J, C)."""
    return 0.5 * times(vectors[None], vectors)[0]


def transposed(matrix: Array) -> Array:
    """Swap rows and columns, leaving the lanes last."""
    return matrix.swapaxes(0, 1)


def in_lanes(matrix: Array, like: Array) -> Array:
    """Give a matrix the lanes of another, if it has none."""
    return matrix if matrix.ndim == like.ndim else jnp.broadcast_to(matrix[..., None], (*matrix.shape, like.shape[-1]))


def safe_rsqrt(squares: Array) -> Array:
    """Return one over the root, and zero for a square that is zero or whose derivatives would overflow."""
    empty = squares <= float(jnp.finfo(squares.dtype).tiny) ** 0.8
    return jnp.where(empty, 0, lax.rsqrt(jnp.where(empty, 1, squares)))


class Factors(NamedTuple):
    """A covariance as `unit @ diag(pivots) @ unit.T`, with `unit` lower triangular and `inverse` its inverse.

    Attributes:
        pivots: each variable's variance given those before it.
        sizes: the size of the terms that cancel in each pivot.
    """

    unit: Array
    inverse: Array
    pivots: Array
    sizes: Array

    def leading(self, size: int) -> "Factors":
        """Return the factors of the first variables."""
        return Factors(self.unit[:size, :size], self.inverse[:size, :size], self.pivots[:size], self.sizes[:size])

    @property
    def root(self) -> Array:
        """The lower Cholesky factor."""
        return self.unit * (self.pivots * safe_rsqrt(self.pivots))[None]

    @property
    def whitener(self) -> Array:
        """The inverse of `root`, with a row of zeros for each variable that the others determine."""
        return safe_rsqrt(self.pivots)[:, None] * self.inverse


def eliminate(covariance: Array, *, lift: bool = False) -> Factors:
    """Factor a positive semidefinite matrix.

    A pivot that is lost in rounding becomes zero, and one that is plainly negative NaN. With `lift`, both are raised
    to the least that survives rounding, as if so much had been added to the diagonal.
    """
    return _eliminate(0.5 * (covariance + covariance.T), lift)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _eliminate(covariance: Array, lift: bool) -> Factors:
    size, eps = len(covariance), jnp.finfo(covariance.dtype).eps
    height = -(-size // -(-size // _PANEL))
    if size % height:
        return _eliminate(padded(covariance, *[size + -size % height] * 2), lift).leading(size)
    identity = jnp.eye(size, dtype=covariance.dtype)
    deviations = jnp.sqrt(jnp.abs(lax.stop_gradient(jnp.diagonal(covariance))))

    def judge(pivots: Array, inverse: Array) -> tuple[Array, Array]:
        sizes = (jnp.abs(lax.stop_gradient(inverse)) * deviations[None]).sum(1) ** 2
        if lift:
            return jnp.maximum(pivots, 8 * eps * sizes), sizes
        return jnp.where(pivots > eps * sizes, pivots, jnp.where(pivots >= -8 * eps * sizes, 0, jnp.nan)), sizes

    def reduce_panel(panel: Array, top: Array | int) -> tuple[Array, Array]:
        """Return the rows reduced among themselves, and one over their pivots."""

        def clear(panel: Array, j: Array) -> tuple[Array, Array]:
            row = lax.dynamic_slice_in_dim(panel, j, 1)
            pivot, _ = judge(lax.dynamic_index_in_dim(row, top + j, 1, keepdims=False), row[:, size:])
            multiples, share = lax.dynamic_slice_in_dim(row[0], top, height), safe_rsqrt(pivot) ** 2
            return panel - jnp.where(jnp.arange(height) > j, multiples * share, 0)[:, None] * row, share

        return lax.scan(clear, panel, jnp.arange(height))

    def clear_panel(table: Array, top: Array) -> tuple[Array, Array]:
        panel, shares = reduce_panel(lax.dynamic_slice_in_dim(table, top, height), top)
        return table - (panel[:, :size] * shares).T @ panel, panel

    table = jnp.concatenate([covariance, identity], axis=1)
    if height == size:
        table = reduce_panel(table, 0)[0]
    else:
        table = lax.scan(clear_panel, table, jnp.arange(0, size, height))[1].reshape(table.shape)
    pivots, sizes = judge(jnp.diagonal(table), table[:, size:])
    unit = jnp.tril(table[:, :size].T * safe_rsqrt(pivots)[None] ** 2, -1) + identity
    return Factors(unit, table[:, size:], pivots, sizes)


@_eliminate.defjvp
def _(lift: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factors, Factors]:
    unit, inverse, pivots, sizes = factors = _eliminate(primals[0], lift)
    change = inverse @ tangents[0] @ inverse.T
    lower = jnp.tril(change, -1) * safe_rsqrt(pivots)[None] ** 2
    return factors, Factors(unit @ lower, -lower @ inverse, jnp.diagonal(change), jnp.zeros_like(sizes))


def padded(array: Array, *shape: int) -> Array:
    """Lengthen the axes with zeros."""
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
