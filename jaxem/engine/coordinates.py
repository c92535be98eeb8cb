"""The one map between the user's parameters and a vector of free coordinates."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.arrays import as_array
from jaxem.constraints import Constraint
from jaxem.form import Params
from jaxem.model import Model, held_by_path


class Leash(NamedTuple):
    """Limits on a single step.

    Attributes:
        resting: whether each leaf is to stay.
        fall: how far a logarithmic coordinate may go towards its boundary.
        grain: the least slope, in units of its resolution, that leads it there.
    """

    resting: tuple[Array, ...]
    fall: Array
    grain: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Space:
    """Where each leaf of the parameters may move: its constraint, and what of it is held.

    Attributes:
        masks: the held entries of a partly held leaf, and None for the others.
        held: whether the leaf is held whole.
        names: the top-level name that the leaf lies under.
        leash: further limits for a single step.
    """

    masks: tuple[Array | None, ...]
    held: tuple[bool, ...] = field(metadata={"static": True})
    constraints: tuple[Constraint, ...] = field(metadata={"static": True})
    names: tuple[str, ...] = field(metadata={"static": True})
    leash: Leash | None = None

    @property
    def touched(self) -> tuple[bool, ...]:
        """Whether each leaf has a held entry."""
        return tuple(held or mask is not None for held, mask in zip(self.held, self.masks, strict=True))

    @property
    def touched_names(self) -> frozenset[str]:
        """The top-level names under which every leaf has a held entry."""
        return self._names_where(self.touched)

    @property
    def held_names(self) -> frozenset[str]:
        """The top-level names under which everything is held."""
        return self._names_where(self.held)

    def _names_where(self, flags: tuple[bool, ...]) -> frozenset[str]:
        return frozenset(self.names) - {name for name, flag in zip(self.names, flags, strict=True) if not flag}


def make_space(model: Model, params: Params, fixed: Any) -> Space:
    """Match the model's constraints and everything that is held to the leaves of `params`, or of their shapes."""
    implied = trees.by_path(model.latent.constraints)
    if lacking := sorted(path[0] for path in implied.keys() - trees.by_path(params)):
        raise ValueError(f"The parameters lack {lacking}, which the latent reads.")
    constraints = trees.spread(implied | trees.by_path(model.constraints), params, "constraints")
    wishes = [trees.spread(held_by_path(spec), params, "fixed") for spec in (model.fixed, fixed)]
    masks, held = [], []
    for (path, leaf), *given in zip(trees.by_path(params).items(), *wishes, strict=True):
        parts = [_as_mask(mask, leaf.shape, trees.name("fixed", path)) for mask in given if mask is not None]
        mask = functools.reduce(lambda a, b: a | b, parts) if parts else np.False_
        known = isinstance(mask, np.ndarray | np.bool_)
        held.append(bool(known and mask.all()))
        masks.append(None if known and (mask.all() or not mask.any()) else jnp.asarray(mask))
    names = tuple(path[0] if path else "" for path in trees.by_path(params))
    return Space(tuple(masks), tuple(held), tuple(constraint or Constraint() for constraint in constraints), names)


def _as_mask(value: Any, shape: tuple[int, ...], argument: str) -> Any:
    mask = as_array(value, argument)
    if mask.dtype != bool:
        raise ValueError(f"{argument} must be boolean, True where an entry is held, but has type {mask.dtype}.")
    if mask.ndim and (mask.ndim != len(shape) or any(m not in (1, n) for m, n in zip(mask.shape, shape, strict=True))):
        raise ValueError(f"{argument} has shape {mask.shape}, but the parameter has shape {shape}.")
    return jnp.broadcast_to(mask, shape) if trees.is_traced(mask) else np.broadcast_to(np.asarray(mask), shape)


class Chart:
    """Free coordinates around `anchor`: one vector with an entry for each entry of the leaves that are not held.

    Held entries, entries on a boundary and leaves not marked in `moving` keep the anchor's values and have
    coordinate zero.
    """

    def __init__(self, space: Space, anchor: Params, dtype: jnp.dtype, moving: Sequence[bool] | None = None):
        self._space, self._dtype = space, dtype
        self._anchor, self._structure = jax.tree.flatten(anchor)
        self._present = [i for i, held in enumerate(space.held) if not held]
        self._pinned = {}
        for i in self._present:
            if moving is None or moving[i]:
                boundary, mask = space.constraints[i].on_boundary(self._anchor[i]), space.masks[i]
                boundary = boundary if space.leash is None else boundary | space.leash.resting[i]
                self._pinned[i] = boundary if mask is None else boundary | mask
        self.origin = self.locate(anchor)

    def locate(self, params: Params) -> Array:
        """Return the coordinates of `params`."""
        leaves = jax.tree.leaves(params)
        return self._gather(lambda i, constraint, mask: constraint.to_free(leaves[i], mask))

    def params(self, coordinates: Array) -> Params:
        """Return the parameters at `coordinates`."""
        leaves, parts = list(self._anchor), self._split(coordinates)
        for i, pinned in self._pinned.items():
            value = self._space.constraints[i].from_free(parts[i], leaves[i], self._space.masks[i])
            leaves[i] = jnp.where(pinned, leaves[i], value)
        return jax.tree.unflatten(self._structure, leaves)

    def pull_back(self, coordinates: Array, gradient: Params) -> Array:
        """Turn a gradient in the parameters into one in the coordinates."""
        leaves = jax.tree.leaves(gradient)

        def moving_leaves(coordinates: Array) -> list[Array]:
            values = jax.tree.leaves(self.params(coordinates))
            return [values[i] for i in self._pinned]

        return jax.vjp(moving_leaves, coordinates)[1]([leaves[i] for i in self._pinned])[0]

    @property
    def movable(self) -> Array:
        """Mark the coordinates that may change."""
        return self.interior(jax.tree.unflatten(self._structure, self._anchor))

    @property
    def needed(self) -> Array:
        """Mark as many of the movable coordinates as there are directions to move in."""
        return self._gather(lambda i, constraint, mask: ~constraint.spare(self._anchor[i], self._pinned[i])) > 0

    def interior(self, params: Params) -> Array:
        """Mark the movable coordinates that `params` has off the boundary."""
        leaves = jax.tree.leaves(params)
        return self._gather(lambda i, constraint, mask: ~constraint.on_boundary(leaves[i])) > 0

    @property
    def inward(self) -> Array:
        """For logarithmic coordinates, the sign that leads away from the boundary; zero for the others."""
        parts = self._split(self.origin)
        return self._gather(lambda i, constraint, mask: constraint.inward(parts[i], mask))

    @property
    def resolution(self) -> Array:
        """The change in each coordinate that rounding alone can cause."""
        parts = self._split(self.origin)
        scaled = self._gather(lambda i, constraint, mask: constraint.resolution(self._anchor[i], parts[i], mask))
        return jnp.finfo(self._dtype).eps * scaled

    @property
    def dilution(self) -> Array:
        """One over the side of its matrix for a matrix entry, and one for other coordinates."""

        def share(i: int, constraint: Constraint, mask: Array | None) -> Array:
            leaf = self._anchor[i]
            return jnp.full_like(leaf, 1 / leaf.shape[-1] if constraint.event_ndim == 2 else 1)

        return self._gather(share)

    def confined(self, position: Array, gradient: Array, step: Array) -> Array:
        """Return as much of a step from `position` as the leash allows."""
        leash = self._space.leash
        if leash is None:
            return step
        inward = self.inward
        fallen = inward * (self.origin - position)
        # As a pivot falls its slope falls with it, and its rounding grows. Where they meet, it is at the boundary.
        room = jnp.log(jnp.abs(gradient) / (leash.grain * self.resolution)) / 2 - jnp.maximum(fallen, 0) / 2
        room = jnp.fmin(jnp.maximum(room, 0), leash.fall - fallen)
        return jnp.where(inward * step < -room, jnp.where(room > 1e-3, -inward * room, 0), step)

    def as_tree(self, coordinates: Array) -> Params:
        """Arrange coordinates like the parameters, with zeros for held leaves."""
        parts = self._split(coordinates)
        leaves = [parts.get(i, jnp.zeros(leaf.shape, self._dtype)) for i, leaf in enumerate(self._anchor)]
        return jax.tree.unflatten(self._structure, leaves)

    def as_vector(self, tree: Params) -> Array:
        """Undo `as_tree`."""
        leaves = jax.tree.leaves(tree)
        return self._gather(lambda i, constraint, mask: leaves[i])

    def _gather(self, entries: Callable[[int, Constraint, Array | None], Array]) -> Array:
        parts = [
            jnp.where(self._pinned[i], 0, entries(i, self._space.constraints[i], self._space.masks[i]))
            if i in self._pinned
            else jnp.zeros_like(self._anchor[i])
            for i in self._present
        ]
        return jnp.concatenate([jnp.zeros(0, self._dtype)] + [part.ravel().astype(self._dtype) for part in parts])

    def _split(self, coordinates: Array) -> dict[int, Array]:
        ends = np.cumsum([self._anchor[i].size for i in self._present], dtype=int)
        return {
            i: coordinates[end - self._anchor[i].size : end].reshape(self._anchor[i].shape)
            for i, end in zip(self._present, ends, strict=True)
        }
