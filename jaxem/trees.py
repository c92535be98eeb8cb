"""Addressing the leaves of a pytree by name, and arithmetic on whole trees."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree = Any
Path = tuple[str, ...]
T = TypeVar("T")


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[Path, Any]:
    """Return the leaves in flattening order, keyed so that a dict can address a named tuple or a list."""
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    }


def name(argument: str, path: Path) -> str:
    """Spell a leaf as the user would index it."""
    return argument + "".join(f"[{key!r}]" for key in path)


def spread(entries: Mapping[Path, T], params: PyTree, argument: str) -> list[T | None]:
    """Give each leaf of `params` the entry whose path is a prefix of its own, or None."""
    paths = list(by_path(params))

    def covers(prefix: Path, path: Path) -> bool:
        return not prefix or f"{'/'.join(path)}/".startswith(f"{'/'.join(prefix)}/")

    for prefix in entries:
        if not any(covers(prefix, path) for path in paths):
            known = ", ".join(repr("/".join(path)) for path in paths)
            raise ValueError(
                f"{argument} names an unknown parameter, {'/'.join(prefix)!r}. The parameters are {known}."
            )
    return [next((entry for prefix, entry in entries.items() if covers(prefix, path)), None) for path in paths]


def is_numbers(node: Any) -> bool:
    """Tell whether a node is a nested list of scalars, which users mean as one array."""
    if not isinstance(node, list):
        return False
    while isinstance(node, list | tuple) and node:
        node = node[0]
    return node is None or isinstance(node, list) or np.isscalar(node) or getattr(node, "shape", None) == ()


def is_traced(tree: PyTree) -> bool:
    """Tell whether any leaf belongs to an enclosing JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def values(tree: T) -> T:
    """Strip the tracers of an eager derivative, under which the values are known."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def select(condition: Array, if_true: T, if_false: T) -> T:
    """Choose between two trees by a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def zeros_like(tree: T) -> T:
    """Return zeros with the shapes and dtypes of a tree of arrays or of shapes."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def all_finite(tree: PyTree) -> Array:
    """Tell whether every entry of every leaf is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def has_nan(tree: PyTree) -> Array:
    """Tell whether any entry of any leaf is NaN."""
    return jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(tree)], bool).any()


def along_rows(vector: Array, like: Array) -> Array:
    """Reshape a vector to broadcast against the first axis of `like`."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))
