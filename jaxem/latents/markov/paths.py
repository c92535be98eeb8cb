"""Whole paths of states, traced back through the forward messages: the most probable one, or a random one."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.discrete import first_maximum
from jaxem.latents.markov.arithmetic import LOGARITHMS
from jaxem.latents.markov.messages import MANY_STATES, Forward, Trellis
from jaxem.relay import prefixes, rolled
from jaxem.tracing import shortcut
from jaxem.trees import PyTree


def trace_back(trellis: Trellis, ahead: Forward, key: Array | None) -> Array:
    """Return a path, (L, C), from messages in logarithms. With a key, Gumbel noise makes each choice a draw."""
    length, size, count = ahead.before.shape
    tables = trellis.tables(LOGARITHMS)

    def choose(scores: Array, t: Array | int) -> Array:
        if key is not None:
            scores += jax.random.gumbel(jax.random.fold_in(key, t), (size, 1, count), scores.dtype)
        return first_maximum(scores.reshape(size, -1)).reshape(scores.shape[1:])

    def back(states: Array | None, step: PyTree) -> Array:
        """Go from one state in each lane, (1, C), or from every state, to the states before them."""
        t, before, opens, x = step
        table = tables(x, opens)[0]
        if states is not None:
            table = table[:, states, 0 if table.shape[-1] == 1 else jnp.arange(count)[None]]
        return choose(before[:, None] + jnp.where(opens[None, None], 0, table), t)

    steps = jnp.arange(length), ahead.before, trellis.opens, trellis.covariates
    own_ends = choose(ahead.last[:, None], length)

    def sweep(ends: Array) -> tuple[Array, Array]:
        """Return the ends, (1, C), that the lanes ask of those before them, and the path."""
        origins, path = lax.scan(lambda states, step: (back(states, step), states[0]), ends, steps, reverse=True)
        return rolled(origins, -1, trellis.spread), path

    def follow(states: Array, step: PyTree) -> tuple[Array, None]:
        return jnp.take_along_axis(back(None, step), states, axis=0, mode="promise_in_bounds"), None

    def joined() -> Array:
        every = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32)[:, None], (size, count))
        origins = lax.scan(follow, every, steps, reverse=True)[0]
        # Entry c takes the end of lane c + 1 to the end of lane c. The first lane opens a sequence, so from any state
        # it asks for the last lane's own end.
        maps = rolled(origins, -1, trellis.spread)
        ends = prefixes(lambda a, b: jnp.take_along_axis(a, b, axis=0), maps, trellis.spread, reverse=True)
        return sweep(ends[:1])[1]

    if not trellis.cut:
        return sweep(own_ends)[1]
    if size < MANY_STATES:
        return joined()
    # Paths from different ends mostly merge within a lane, so that it is enough to follow one.
    ends = sweep(own_ends)[0]
    asked, path = sweep(ends)
    return shortcut((asked == ends).all(), lambda: path, joined)
