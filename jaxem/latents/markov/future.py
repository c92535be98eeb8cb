"""Running a chain with no observations: forecasts and simulation. `table` is the chain's, at given parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.form import ratio_or
from jaxem.latents.latent import Forecast
from jaxem.rows import outcomes, with_outcomes
from jaxem.trees import PyTree

Table = Callable[[PyTree], Array]


def forecast(table: Table, state: Array, row: PyTree, future: PyTree, fill: Any, lags: int) -> Forecast:
    """Return the probabilities of the coming states, and the expected outcomes.

    With lags, the expected window given each state is carried along, which is exact for linear emissions.
    """
    size = len(state)

    def advance(carry: tuple[Array, PyTree], x: PyTree) -> tuple[tuple[Array, PyTree], tuple[Array, PyTree]]:
        joint = carry[0][:, None] * jnp.exp(_at(table, x)[:-1]).astype(state.dtype)
        probabilities = joint.sum(0)
        if carry[1] is None:
            return (probabilities, None), (probabilities, None)
        past = jnp.tensordot(ratio_or(joint, probabilities[None], 0).T, carry[1][:, :-1], 1)
        windows = jnp.concatenate([jnp.full_like(past[:, :1], jnp.nan), past], axis=1)
        filled = fill(with_outcomes(_repeated(x, size), windows), jnp.eye(size, dtype=state.dtype))
        windows = windows.at[:, 0].set(filled[:, 0])
        return (probabilities, windows), (probabilities, jnp.tensordot(probabilities, windows[:, 0], 1))

    windows = _repeated(outcomes(row), size) if lags and fill else None
    states, expected = lax.scan(advance, (state, windows), future)[1]
    return Forecast(states, fill(future, states.T) if fill and not lags else expected)


def simulate(table: Table, keys: Array, given: PyTree, emit: Any, lags: int) -> tuple[PyTree, Array]:
    """Draw the states, and then their emissions."""
    state_keys, emission_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
    shared = _at(table, jnp.zeros(())) if given is None else None

    def move(z: Array, step: tuple[Array, PyTree]) -> tuple[Array, Array]:
        totals = jnp.cumsum(jnp.exp((_at(table, step[1]) if shared is None else shared)[z]))
        z = (totals < step[0] * totals[-1]).sum(dtype=jnp.int32)
        return z, z

    # Row -1 of the table is the start. A draw above zero never lands on a state of no probability.
    states = lax.scan(move, jnp.int32(-1), (1 - jax.vmap(jax.random.uniform)(state_keys), given))[1]
    steps = emission_keys, states, given
    if not lags or not len(keys):
        return lax.map(lambda step: emit(*step, None), steps, batch_size=4096), states

    def follow(past: Array, step: PyTree) -> tuple[Array, PyTree]:
        x = emit(*step, past)
        return jnp.concatenate([outcomes(x)[None], past[:-1]]), x

    first = emit(*jax.tree.map(lambda leaf: leaf[0], steps), None)
    rest = lax.scan(follow, _repeated(outcomes(first), lags), jax.tree.map(lambda leaf: leaf[1:], steps))[1]
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest), states


def _at(table: Table, x: PyTree) -> Array:
    return table(_repeated(x, 1))[..., 0]


def _repeated(row: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), row)
