"""Implicit derivatives of a root, by a matrix-free linear solve that gives NaN rather than a wrong answer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.tracing import differentiated_as

LinearMap = Callable[[Array], Array]

_MEMORY = 64
_MAX_PRODUCTS = 1000


def at_root(residual: LinearMap, root: Array, scale: Array, valid: Array) -> Array:
    """Return `root`, with the derivatives that keep `residual` zero as the values that it closes over vary.

    `scale` brings the coordinates, and the residual's entries, to comparable units. Unless the root is `valid`,
    every derivative that is asked for is NaN.
    """

    def tangent_solve(jacobian: LinearMap, target: Array) -> Array:
        def solve(product: LinearMap, target: Array) -> Array:
            return _solve(product, target, valid)

        scaled = lax.custom_linear_solve(lambda v: scale * jacobian(v / scale), scale * target, solve, solve)
        return scaled / scale

    def stay(residual: LinearMap, root: Array) -> Array:
        if jax.__version_info__ >= (0, 11):
            return root
        # Inside a scan, jax 0.10 drops a custom derivative once it has used it, and a second derivative would
        # silently be that of this function. A Newton step of length zero has the right one.
        value, jacobian = jax.linearize(residual, lax.stop_gradient(root))
        step = tangent_solve(jacobian, jnp.where(valid, value - lax.stop_gradient(value), 0))
        return root - jnp.where(jnp.isfinite(step), step, 0)

    return differentiated_as(root, lax.custom_root(residual, root, stay, tangent_solve))


def without_derivative(value: Array, source: Array) -> Array:
    """Return `value`, whose derivative is unknown: NaN wherever one is asked for and the scalar `source` has one."""

    def refuse(_: LinearMap, target: Array) -> Array:
        return jnp.where(target == 0, 0, jnp.nan).astype(target.dtype)

    nothing = jnp.zeros_like(value)
    return value + lax.custom_root(
        lambda v: v - source,
        nothing,
        lambda _, zeros: zeros,
        lambda identity, target: lax.custom_linear_solve(identity, target, refuse, refuse),
    )


class _Iteration(NamedTuple):
    solution: Array
    residual: Array
    probe: Array
    directions: Array
    images: Array
    products: Array


def _solve(product: LinearMap, target: Array, valid: Array) -> Array:
    """Solve by generalized conjugate residuals, which needs no symmetry and calls `product` in one place."""
    eps = float(jnp.finfo(target.dtype).eps)
    size = jnp.abs(target).max(initial=0)
    unit = target / jnp.where(size > 0, size, 1)
    unit /= (length := jnp.maximum(jnp.linalg.norm(unit), 1))
    memory = max(min(_MEMORY, target.size, (1 << 25) // max(target.size, 1)), 4)

    def going(state: _Iteration) -> Array:
        sound = jnp.linalg.norm(state.solution) < eps**-0.75
        return valid & sound & (jnp.linalg.norm(state.residual) > eps**0.7) & (state.products < _MAX_PRODUCTS)

    def improve(state: _Iteration) -> _Iteration:
        direction, image = state.probe, product(state.probe)
        for _ in range(2):
            overlaps = state.images @ image
            direction, image = direction - overlaps @ state.directions, image - overlaps @ state.images
        norm = jnp.linalg.norm(image)
        # What is left of an image that the memory already spans is rounding.
        fresh = norm > 8 * eps * jnp.linalg.norm(direction)
        direction, image = (jnp.where(fresh, vector / norm, 0) for vector in (direction, image))
        share = image @ state.residual
        residual = state.residual - share * image
        stagnant = jnp.abs(share) < 1e-2 * jnp.linalg.norm(residual)
        slot = state.products % memory
        return _Iteration(
            solution=state.solution + share * direction,
            residual=residual,
            probe=jnp.where(stagnant, image, residual),
            directions=state.directions.at[slot].set(direction),
            images=state.images.at[slot].set(image),
            products=jnp.where(fresh, state.products + 1, _MAX_PRODUCTS),
        )

    table = jnp.zeros((memory, target.size), target.dtype)
    state = _Iteration(jnp.zeros_like(unit), unit, unit, table, table, jnp.zeros((), jnp.int32))
    state = lax.while_loop(going, improve, state)
    solved = (jnp.linalg.norm(state.residual) < eps**0.4) & (jnp.linalg.norm(state.solution) < eps**-0.75)
    return jnp.where(size == 0, 0, jnp.where(valid & solved, state.solution * length * size, jnp.nan))
