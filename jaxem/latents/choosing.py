"""The argmax of a table of scores, (K, B). XLA's own takes one element at a time on a CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.tracing import written_out

# Up to this many rows of scores, the choice is one loop, and XLA fuses the rows' own arithmetic into it.
FEW_VALUES = 32
_TEAM = 8


def first_maximum(scores: Array) -> Array:
    """Return the argmax over axis 0, (B,). A tie goes to the first, and NaN wins."""
    scores = lax.stop_gradient(scores)
    if jax.default_backend() != "cpu" or scores.size < 1 << 12:
        return lax.argmax(scores, 0, jnp.int32)
    return _tournament(scores)


def _tournament(scores: Array) -> Array:
    """Find the best team of rows and then its best member, which reads a large table only once."""
    size = len(scores)
    if size <= FEW_VALUES:
        return _in_turn(scores)
    teams = [lax.slice_in_dim(scores, start, size - size % _TEAM, _TEAM) for start in range(_TEAM)]
    tops = functools.reduce(jnp.maximum, teams)
    if size % _TEAM:
        tops = jnp.concatenate([tops, functools.reduce(jnp.maximum, scores[-(size % _TEAM) :])[None]])
    first = _TEAM * _tournament(tops)
    members = jnp.minimum(first[None] + jnp.arange(_TEAM, dtype=jnp.int32)[:, None], size - 1)
    return jnp.minimum(first + _in_turn(jnp.take_along_axis(scores, members, 0, mode="promise_in_bounds")), size - 1)


def _in_turn(scores: Array) -> Array:
    top, choices = scores[0], jnp.zeros(scores.shape[1], jnp.int32)
    for k in range(1, len(scores)):
        row = scores[k]
        top, choices = jnp.maximum(top, row), jnp.where((row > top) | jnp.isnan(row), k, choices)
    return written_out(choices)
