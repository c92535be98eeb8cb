"""The pieces of Loader's (2000) saddle-point form of count and gamma densities, in which nothing cancels.

A Poisson log probability is `saturated(x) - deviance(x, mean)`. At a count of a million both terms are below
ten, where those of the usual formula are near 1e7 and leave float32 no digit.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxem.latents.discrete import IMPOSSIBLE

_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def deviance(x: Array, mean: Array, gap: Array | None = None) -> Array:
    """Return x log(x / mean) - x + mean, or `-IMPOSSIBLE` for a positive x of mean zero.

    `gap` is x - mean, for a caller who knows it better than a subtraction would.
    """
    gap = x - mean if gap is None else gap
    near = jnp.abs(gap) < 0.2 * (x + mean)
    ratio = jnp.where(near, gap, 0) / jnp.where(near, x + mean, 1)
    terms = [2 / (2 * j + 3) for j in range(5 if _is_single(ratio) else 11)]
    series = ratio * (gap + x * ratio**2 * _polynomial(terms, ratio**2))
    direct = x * (log_or_zero(x) - log_or_zero(mean)) - gap
    return jnp.where((mean == 0) & (x > 0), -IMPOSSIBLE, jnp.where(near, series, direct))


def stirling_error(x: Array) -> Array:
    """Return log x! less Stirling's approximation to it, for any real x > 0."""
    shift = 4 if _is_single(x) else 8
    small = x < shift
    low = jnp.where(small, x, 1)
    raised = low + shift
    inverse = 1 / jnp.where(small, raised, x)
    series = inverse * _polynomial(_STIRLING_SERIES[:shift], inverse**2)
    rising = math.prod(low + i for i in range(1, shift)) / raised ** (shift - 1)
    recurrence = (low + 0.5) * (jnp.log(raised) - jnp.log(low)) - shift - jnp.log(rising)
    return series + jnp.where(small, recurrence, 0)


def saturated(x: Array) -> Array:
    """Return x log x - x - log x!, the Poisson log probability of x at a mean of x."""
    positive = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, -0.5 * jnp.log(2 * math.pi * positive) - stirling_error(positive), 0)


def log_or_zero(x: Array) -> Array:
    """Return log x, and 0 at 0, for a product with x."""
    return jnp.log(jnp.where(x > 0, x, 1))


def _is_single(x: Array) -> bool:
    return x.dtype.itemsize < 8


def _polynomial(coefficients: list[float] | tuple[float, ...], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = coefficient + x * total
    return total
