"""What passes between the shards of a sequence that is spread over several devices.

Lanes lie on the last axis, and a shard's first lane goes on from the last of the shard before it. Unless the lanes are
`spread`, each function here sees all of them, and nothing passes.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

# The name under which a pass maps over the shards.
SHARDS = "jaxem_shards"


def rolled(values: Array, shift: int, spread: bool) -> Array:
    """Give each lane the values of the one before it, or with a `shift` of -1 of the one after it, in a ring."""
    values, edge = jnp.roll(values, shift, axis=-1), 0 if shift > 0 else -1
    if not spread:
        return values
    return values.at[..., edge].set(
        _of_neighbour(lax.all_gather(values[..., edge], SHARDS, axis=values.ndim - 1), shift)
    )


def in_all(flags: Array, spread: bool) -> Array:
    """Return where every shard has a flag set."""
    return lax.psum((~flags).astype(jnp.int32), SHARDS) == 0 if spread else flags


def prefixes(compose: Callable[[T, T], T], elements: T, spread: bool, reverse: bool = False) -> T:
    """Compose each lane's element with all before it, or all after it. Only one element leaves each shard."""
    own = _doubled(compose, elements, reverse)
    if not spread:
        return own
    ends = jax.tree.map(lambda leaf: lax.all_gather(leaf[..., 0 if reverse else -1], SHARDS, axis=leaf.ndim - 1), own)
    others = jax.tree.map(
        lambda joined, like: jnp.broadcast_to(_of_neighbour(joined, -1 if reverse else 1)[..., None], like.shape),
        _doubled(compose, ends, reverse),
        own,
    )
    outermost = lax.axis_index(SHARDS) == (lax.axis_size(SHARDS) - 1 if reverse else 0)
    joined = compose(own, others) if reverse else compose(others, own)
    return jax.tree.map(lambda alone, new: jnp.where(outermost, alone, new), own, joined)


def _of_neighbour(of_shards: Array, shift: int) -> Array:
    return jnp.roll(of_shards, shift, axis=-1)[..., lax.axis_index(SHARDS)]


def _doubled(compose: Callable[[T, T], T], elements: T, reverse: bool) -> T:
    """Find the prefixes by repeated doubling. `lax.associative_scan` would compile `compose` anew for each level."""
    count = jax.tree.leaves(elements)[0].shape[-1]
    distances = jnp.arange(count)[::-1] if reverse else jnp.arange(count)

    def double(own: T, shift: Array) -> tuple[T, None]:
        other = jax.tree.map(lambda leaf: jnp.roll(leaf, -shift if reverse else shift, axis=-1), own)
        joined = compose(own, other) if reverse else compose(other, own)
        reaches = distances >= shift
        return jax.tree.map(
            lambda new, old: jnp.where(jnp.broadcast_to(reaches, new.shape), new, old), joined, own
        ), None

    shifts = 1 << jnp.arange((count - 1).bit_length())
    return lax.scan(jax.checkpoint(double, prevent_cse=False), elements, shifts)[0]
