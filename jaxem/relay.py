"""What passes between the shards of a sequence that is spread over several devices.

Lanes lie on the last axis, and a shard's first lane goes on from the last of the shard before it. Unless the lanes are
`spread`, each function here sees all of them, and nothing passes.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.tracing import differentiated_as, without_derivatives
from jaxem.trees import along_rows

T = TypeVar("T")

# The name under which a pass maps over the shards.
SHARDS = "jaxem_shards"


def rolled(values: Array, shift: int, spread: bool) -> Array:
    """Give each lane the values of the one before it, or with a `shift` of -1 of the one after it, in a ring."""
    values, edge = jnp.roll(values, shift, axis=-1), 0 if shift > 0 else -1
    if not spread:
        return values
    return values.at[..., edge].set(_of_neighbour(_gathered(values[..., edge], -1), shift))


def summed(values: T, spread: bool) -> T:
    """Return the sum of the shards' values."""
    return lax.psum(values, SHARDS) if spread else values


def largest(values: Array, spread: bool) -> Array:
    """Return the maximum of the shards' values."""
    return lax.pmax(values, SHARDS) if spread else values


def in_all(flags: Array, spread: bool) -> Array:
    """Return where every shard has a flag set."""
    return summed((~flags).astype(jnp.int32), spread) == 0 if spread else flags


def prefixes(compose: Callable[[T, T], T], elements: T, spread: bool, reverse: bool = False) -> T:
    """Compose each lane's element with all before it, or all after it. Only one element leaves each shard."""
    own = _doubled(compose, elements, reverse)
    if not spread:
        return own
    ends = jax.tree.map(lambda leaf: _gathered(leaf[..., 0 if reverse else -1], -1), own)
    others = jax.tree.map(
        lambda joined, like: jnp.broadcast_to(_of_neighbour(joined, -1 if reverse else 1)[..., None], like.shape),
        _doubled(compose, ends, reverse),
        own,
    )
    joined = compose(own, others) if reverse else compose(others, own)
    return jax.tree.map(lambda alone, new: jnp.where(_is_outermost(reverse), alone, new), own, joined)


def entries(
    cross: Callable[..., Array], start: Array, lanes: tuple[Array, ...], spread: bool, reverse: bool = False
) -> Array:
    """Return the state that each lane is entered with, where `cross(state, *lane)` is the one that it hands on.

    The first lane's `start` enters them all. An accelerator has too many lanes to take them in turn.
    """
    found = _in_turn(cross, start, lanes, spread, reverse)
    if jax.default_backend() == "cpu":
        return found
    return differentiated_as(without_derivatives(lambda: _at_once(cross, start, lanes, spread, reverse)), found)


def _at_once(cross: Callable[..., Array], start: Array, lanes: tuple[Array, ...], spread: bool, reverse: bool) -> Array:
    """Let all lanes hand on their states until none changes.

    Each round settles at least one more lane, and a few settle all if the past fades within a lane.
    """
    count, start = start.shape[-1], _gathered(start[..., 0], 0)[0] if spread else start[..., 0]
    starts = jnp.broadcast_to(start[..., None], (*start.shape, count))
    outermost = (jnp.arange(count) == (count - 1 if reverse else 0)) & (_is_outermost(reverse) if spread else True)

    def hand_on(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states = rolled(jax.vmap(cross, -1, -1)(carry[0], *lanes), -1 if reverse else 1, spread)
        states = jnp.where(jnp.broadcast_to(outermost, states.shape), starts, states)
        return states, in_all(jnp.array_equal(states, carry[0], equal_nan=True), spread)

    return lax.while_loop(lambda carry: ~carry[1], hand_on, (starts, jnp.array(False)))[0]


def _in_turn(cross: Callable[..., Array], start: Array, lanes: tuple[Array, ...], spread: bool, reverse: bool) -> Array:
    """Every shard goes through the lanes of all."""
    entering, *each_lane = (jnp.moveaxis(each, -1, 0) for each in (start, *lanes))
    if spread:
        entering, *each_lane = (lax.collapse(_gathered(each, 0), 0, 2) for each in (entering[:1], *each_lane))
    found = lax.scan(lambda state, lane: (cross(state, *lane), state), entering[0], each_lane, reverse=reverse)[1]
    if spread:
        found = found.reshape(-1, start.shape[-1], *found.shape[1:])[lax.axis_index(SHARDS)]
    return jnp.moveaxis(found, 0, -1)


def _gathered(values: Array, axis: int) -> Array:
    """Stack the shards' values. An `all_gather` would be left in pieces, to be fetched in each turn of a loop."""
    own = jnp.arange(lax.axis_size(SHARDS)) == lax.axis_index(SHARDS)
    return jnp.moveaxis(lax.psum(jnp.where(along_rows(own, values[None]), values[None], 0), SHARDS), 0, axis)


def _is_outermost(reverse: bool) -> Array:
    return lax.axis_index(SHARDS) == (lax.axis_size(SHARDS) - 1 if reverse else 0)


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
