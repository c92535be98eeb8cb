"""A block's E-step on tensor cores, to the accuracy of float32.

Each operand is scaled into the range of float16 and split into a high and a low half, which hold 22 bits between
them. Three products of halves then take the place of one in float32, and are several times as fast.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxem.form import Linear
from jaxem.hopper import kernels
from jaxem.hopper.kernels import TOP, Halves, Slopes
from jaxem.latents.discrete import IMPOSSIBLE

# Halves resolve 2⁻⁴⁰ of a feature's largest value. Up to this size of a term, that is 1e-5 of the scores' unit.
_LARGEST_TERM = 2.0**23


class Operands(NamedTuple):
    """A block's features but the first, (B, F), in multiples of `units`, and the slopes of the scores in them.

    The arrays are padded to whole tiles. `shape` is that of the scores without the padding, (K, B).
    """

    table: Halves
    units: Array
    slopes: Slopes
    shape: tuple[int, int]
    accurate: Array


def split(linear: Linear, x: Array) -> Operands:
    """Return the operands for rows (B, D)."""
    natural, x = linear.natural, x - linear.centre
    units = _unit(linear.features(jnp.abs(x).max(0)[:, None])[1:, 0])
    table = _padded(linear.features(_padded(x, (kernels.ROWS, 1)).T)[1:] * (1 / units)[:, None], (kernels.DEPTH, 1))
    values, group = natural[:, 1:] * units[None], kernels.group_size(len(natural))
    scales = _unit(jnp.abs(values).max(1))
    slopes = Slopes(
        _halves(_padded((values / scales[:, None]).T, (kernels.DEPTH, group))),
        _padded(scales, (group,)),
        _padded(natural[:, 0], (group,), IMPOSSIBLE),
    )
    accurate = (TOP * jnp.abs(values) < _LARGEST_TERM * linear.unit).all()
    return Operands(_halves(table.T), units, slopes, (len(natural), len(x)), accurate)


def softly(operands: Operands, weights: Array) -> tuple[Array, Array]:
    """Return the rows' log evidence, (B,), and each value's weighted sums of all the features, (K, F)."""
    table, units, slopes, (count, size), _ = operands
    tops, totals, powers = kernels.exponentiate(table, slopes)
    top = tops.max(0, keepdims=True)
    factors = jnp.exp(tops - top)
    total = (factors * totals).sum(0, keepdims=True)
    counts, sums = kernels.accumulate(table, powers, factors * (_padded(weights, (kernels.ROWS,))[None] / total))
    sums = jnp.concatenate([counts[:, None], sums[:, : len(units)] * units[None]], 1)
    return (top + jnp.log(total))[0, :size], sums[:count]


def choices(operands: Operands) -> Array:
    """Return the value with the highest score in each row, (B,). A tie goes to the first."""
    (tops, places), (count, size) = kernels.choose(operands.table, operands.slopes), operands.shape
    places = places.astype(jnp.int32) + kernels.group_size(count) * lax.broadcasted_iota(jnp.int32, places.shape, 0)
    return jnp.where(tops == tops.max(0, keepdims=True), places, count - 1).min(0)[:size]


def _unit(largest: Array) -> Array:
    """Return the power of two that brings a value to just below `TOP`."""
    return jnp.ldexp(jnp.float32(1 / TOP), jnp.frexp(jnp.maximum(largest, 1e-30))[1])


def _halves(values: Array) -> Halves:
    # XLA may drop a cast there and back, but not this rounding.
    high = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=10)
    return high.astype(jnp.float16), (values - high).astype(jnp.float16)


def _padded(array: Array, tile: tuple[int, ...], filler: float = 0.0) -> Array:
    widths = [(0, -size % unit) for size, unit in zip(array.shape, tile, strict=True)]
    return jnp.pad(array, widths, constant_values=filler)
