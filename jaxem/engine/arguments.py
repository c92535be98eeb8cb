"""The small arguments: models, parameters, keys and counts."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.arrays import as_array
from jaxem.engine.result import Result
from jaxem.form import Params
from jaxem.model import Model


def require_model(model: Any) -> None:
    """Refuse anything but a model."""
    if not isinstance(model, Model):
        raise ValueError(f"model must be a jaxem.Model, but it is a {type(model).__name__}.")


def require_count(argument: str, value: Any, *, least: int, most: int) -> None:
    """Refuse anything but an integer in a range."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        hint = " It sets a shape, so it must be static under jit." if trees.is_traced(value) else ""
        raise ValueError(f"{argument} must be an integer from {least} to {most:,}, not {value!r}.{hint}")


def as_params(params: Any, argument: str) -> Params:
    """Return the parameters, or those of a result, with an array at every leaf."""
    params = params.params if isinstance(params, Result) else {} if params is None else params
    if isinstance(params, list) and all(isinstance(leaf, Array) for leaf in params):
        return params
    named = trees.by_path(params, is_leaf=trees.is_numbers)
    leaves = [as_array(leaf, trees.name(argument, path)) for path, leaf in named.items()]
    return jax.tree.unflatten(jax.tree.structure(params, is_leaf=trees.is_numbers), leaves)


def as_key(key: Any) -> Any:
    """Accept None, a seed, or a key in either of JAX's two styles."""
    if key is None or isinstance(key, Integral):
        return np.array([0, int(key or 0) % 2**32], np.uint32)
    if isinstance(key, Array | np.ndarray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.shape == (() if typed else (2,)) and (typed or key.dtype == np.uint32):
            return key
        if key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            return jax.random.key(key)
    raise ValueError(f"key must be one key from jax.random.key, or an integer seed, but it is {key!r}.")


def typed_key(key: Array) -> Array:
    """Finish `as_key`, inside a compiled function."""
    return key if key.ndim == 0 else jax.random.wrap_key_data(key, impl="threefry2x32")
