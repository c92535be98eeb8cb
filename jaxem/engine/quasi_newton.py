"""Limited-memory BFGS for ascent, with any preconditioner.

The preconditioner P enters only through its images P g of gradients. That lets an EM step, which is the gradient
times the inverse complete-data information, serve as one (Jamshidian and Jennrich, 1997). `optax.scale_by_lbfgs`
takes none.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees


class Slope(NamedTuple):
    """A point in free coordinates, the gradient g there, and the preconditioned gradient P g."""

    position: Array
    gradient: Array
    ascent: Array


class Memory(NamedTuple):
    """A ring of recent steps s with the falls y of the gradient, P y, and 1 / (s · y), zero in unused slots."""

    steps: Array
    falls: Array
    ascent_falls: Array
    inverse_curvatures: Array
    written: Array


def empty(like: Array) -> Memory:
    """Return a memory for vectors like this one; a short one if they are long."""
    size = 12 if like.size < 1 << 20 else 3
    table = jnp.zeros((size, like.size), like.dtype)
    return Memory(table, table, table, jnp.zeros(size, like.dtype), jnp.zeros((), jnp.int32))


def forget(memory: Memory, condition: Array) -> Memory:
    """Drop every pair if the condition holds."""
    return memory._replace(inverse_curvatures=jnp.where(condition, 0, memory.inverse_curvatures))


def remember(memory: Memory, old: Slope, new: Slope, wanted: Array, least: float = 0.0) -> tuple[Memory, Array]:
    """Record a step if it is `wanted`. Also say whether the slope along it fell by more than the share `least`.

    If it did not, the function is straight or convex there. The pair is then damped so that the next step along
    it is several times longer (Powell, 1978).
    """
    step, fall, ascent_fall = (
        new.position - old.position,
        old.gradient - new.gradient,
        old.ascent - new.ascent,
    )
    slope, curvature = step @ old.gradient, step @ fall
    concave = curvature > least * slope
    damping = jnp.where(concave | (slope <= 0), 0, 0.2 - curvature / slope)
    fall, ascent_fall = fall + damping * old.gradient, ascent_fall + damping * old.ascent
    pair = (step, fall, ascent_fall, 1 / (curvature + damping * slope))
    wanted &= (pair[3] > 0) & trees.all_finite((pair[3], fall @ ascent_fall))
    slot = memory.written % len(memory.steps)
    tables = [ring.at[slot].set(jnp.where(wanted, new, ring[slot])) for ring, new in zip(memory, pair, strict=False)]
    return Memory._make([*tables, memory.written + wanted]), concave


def direction(memory: Memory, slope: Slope, rescale: bool = False) -> Array:
    """Return the estimated step to the maximum. With `rescale`, P is trusted only up to a factor."""
    size = len(memory.steps)
    newest_first = (memory.written - 1 - jnp.arange(size)) % size

    def peel(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        gradient, ascent = carry
        share = memory.inverse_curvatures[i] * (memory.steps[i] @ gradient)
        return (gradient - share * memory.falls[i], ascent - share * memory.ascent_falls[i]), share

    def rebuild(step: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        i, share = entry
        return step + (share - memory.inverse_curvatures[i] * (memory.falls[i] @ step)) * memory.steps[i], None

    (_, step), shares = lax.scan(peel, (slope.gradient, slope.ascent), newest_first)
    if rescale:
        i = newest_first[0]
        stiffness = memory.inverse_curvatures[i] * (memory.falls[i] @ memory.ascent_falls[i])
        step /= jnp.where(stiffness > 0, stiffness, 1)
    return lax.scan(rebuild, step, (newest_first, shares), reverse=True)[0]


def gain_between(old: Slope, new: Slope) -> Array:
    """Estimate the rise from the gradients at both ends. Near a maximum, that is finer than the values resolve."""
    return 0.5 * (old.gradient + new.gradient) @ (new.position - old.position)


def improves(gain: Array, noise: Array, old: Slope, new: Slope) -> Array:
    """Tell whether a step rose: by the values where they can say, and otherwise by the gradients."""
    estimate = gain_between(old, new)
    return jnp.isfinite(gain + estimate) & ((gain > noise) | ((gain >= -noise) & (estimate > 0)))
