"""Small matrices, either one (I, J) or one for each lane (I, J, C), and factors that bear singularity."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

LOG_2PI = math.log(2 * math.pi)

# XLA fuses a sum of this many written-out terms, and runs it far faster than a reduction.
_MOST_WRITTEN_OUT = 24
_LEAST_LANES = 32


def times(left: Array, right: Array) -> Array:
    """Multiply (I, J) or (I, J, C) by (J, ..., C)."""
    if left.ndim == 2:
        return jnp.tensordot(left, right, 1)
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


def orthogonalize(table: Array, count: int, *, unroll: bool = False) -> tuple[Array, Array]:
    """Make the first `count` rows orthonormal, and take them out of all later rows, by modified Gram-Schmidt.

    Returns each row's coefficients on them, (R, count), which are lower triangular, and the new table.
    """
    rows = jnp.expand_dims(jnp.arange(len(table)), range(1, table.ndim - 1))

    def clear(table: Array, j: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(table, j, keepdims=False)
        products = times(table, row)
        scale = safe_rsqrt(lax.dynamic_index_in_dim(products, j))
        coefficients, unit = jnp.where(rows >= j, products * scale, 0), (row * scale)[None]
        return jnp.where(rows[:, None] == j, unit, table - coefficients[:, None] * unit), coefficients

    table, coefficients = lax.scan(clear, table, jnp.arange(count), unroll=unroll)
    return transposed(coefficients), table


def log_pivots(coefficients: Array) -> Array:
    """Return the sum of the logarithms of the diagonal entries that are not zero."""
    size = coefficients.shape[1]
    pivots = coefficients[jnp.arange(size), jnp.arange(size)]
    return jnp.log(jnp.where(pivots == 0, 1, pivots)).sum(0)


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
    identity, rows = jnp.eye(size, dtype=covariance.dtype), jnp.arange(size)
    deviations = jnp.sqrt(jnp.abs(lax.stop_gradient(jnp.diagonal(covariance))))

    def judge(pivots: Array, inverse: Array) -> tuple[Array, Array]:
        sizes = (jnp.abs(lax.stop_gradient(inverse)) * deviations[None]).sum(1) ** 2
        if lift:
            return jnp.maximum(pivots, 8 * eps * sizes), sizes
        return jnp.where(pivots > eps * sizes, pivots, jnp.where(pivots >= -8 * eps * sizes, 0, jnp.nan)), sizes

    def clear(j: Array, table: Array) -> Array:
        row = lax.dynamic_slice_in_dim(table, j, 1)
        pivot, _ = judge(lax.dynamic_index_in_dim(row, j, 1, keepdims=False), row[:, size:])
        return table - jnp.where(rows > j, row[0, :size] * safe_rsqrt(pivot) ** 2, 0)[:, None] * row

    table = lax.fori_loop(0, size, clear, jnp.concatenate([covariance, identity], axis=1))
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
