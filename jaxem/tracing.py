"""Tools that keep a computation fast and accurate under JAX's transformations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")
P = ParamSpec("P")


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Trace with true float32 products: GPUs default to TF32 and TPUs to bfloat16."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


@jax.custom_batching.custom_vmap
def _in_every_lane(condition: Array) -> Array:
    return condition


@_in_every_lane.def_vmap
def _(axis_size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _in_every_lane(condition.all()), False


def shortcut(applies: Array, quick: Callable[[], T], general: Callable[[], T]) -> T:
    """Return `quick()` where it applies and `general()` otherwise, running only one of them.

    Under `vmap` a plain `cond` runs both branches. Here all lanes take the general one if any needs it.
    """
    return lax.cond(_in_every_lane(applies), quick, general)


def first_applicable(ways: Sequence[tuple[Array | bool, Callable[[], T]]]) -> T:
    """Like `shortcut`, among several ways, of which the last always applies.

    Nested shortcuts would do, but on GPUs XLA gathers the shards of an inner conditional's result.
    """
    if len(ways) == 1:
        return ways[0][1]()
    applicable = jnp.stack([_in_every_lane(jnp.asarray(applies)) for applies, _ in ways])
    return lax.switch(jnp.argmax(applicable), [way for _, way in ways])


def batch_first(tree: T) -> T:
    """Return the arrays as they are. Under `vmap`, the reshape moves their mapped axis to the front.

    JAX takes it for granted that a `custom_jvp` and its rule leave that axis in the same place. If they do not, a
    derivative of a jitted `vmap` silently scrambles the results.
    """
    return jax.tree.map(lambda leaf: leaf.reshape(1, *leaf.shape).reshape(leaf.shape) if np.ndim(leaf) else leaf, tree)


@jax.custom_jvp
def differentiated_as(value: T, twin: T) -> T:
    """Return `value`, but differentiate `twin`, an equal that is better to differentiate.

    A program that takes no derivative never computes the twin.
    """
    return batch_first(value)


@differentiated_as.defjvp
def _(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return batch_first(primals[1]), tangents[1]


def value_and_grad(function: Callable[[Any], Array], params: Any) -> tuple[Array, Any]:
    """Like `jax.value_and_grad`, with zeros for integer leaves."""
    value, gradient = jax.value_and_grad(function, allow_int=True)(params)
    return value, jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, value.dtype) if leaf.dtype == jax.dtypes.float0 else leaf, gradient
    )


def without_derivatives(function: Callable[[], T], needed: bool = True) -> T:
    """Return `function()` as a constant: nothing inside it is differentiated, whatever it closes over."""
    if not needed:
        return function()
    converted, closed_over = jax.closure_convert(function)
    return lax.stop_gradient(converted(*lax.stop_gradient(closed_over)))


@jax.custom_jvp
def written_out(array: Array) -> Array:
    """Return the array, making XLA compute it once and store it rather than fuse it into each use.

    On a CPU an optimization barrier is removed before fusion. A loop that XLA cannot see to be empty is not.
    """
    if jax.default_backend() != "cpu":
        return array
    never = lax.optimization_barrier(np.False_)
    # Only a vector leaves XLA no choice of layout.
    state = lax.while_loop(
        lambda state: state[0], lambda state: (~state[0], jnp.zeros_like(state[1])), (never, array.ravel())
    )
    return state[1].reshape(array.shape)


@written_out.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return written_out(primals[0]), tangents[0]


@jax.custom_jvp
def immaterial(value: Array, simpler: Array) -> Array:
    """Return `value`, as a constant, and declare that `simpler` would lead to the same result wherever that is finite.

    The search for a function's fast form reads `simpler`.
    """
    return value


immaterial.defjvps(None, None)
