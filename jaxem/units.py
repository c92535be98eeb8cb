"""Rows that are tied together by their latent: groups, or sequences."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees

_FAN_IN_BITS = 7


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Units:
    """Which of U units each row belongs to.

    Attributes:
        owners: (N,) the unit of each row.
        ranks: (N,) each row's place if the units were laid end to end.
        weights: (U,) how many times each unit counts. A row's weight includes its unit's.
        depth: the levels of partial sums that the largest unit needs.
    """

    owners: Array
    ranks: Array
    weights: Array
    depth: int = field(metadata={"static": True})

    def total(self, values: Array, positions: Array | None = None) -> Array:
        """Return the sums, (U, ...), of the values of all rows, or of those at `positions`.

        They are summed by levels, so that they do not drift.
        """
        owners, ranks = (each if positions is None else each[positions] for each in (self.owners, self.ranks))
        count, slots = len(self.weights), None
        for level in range(1, self.depth + 2):
            bits = _FAN_IN_BITS * level
            last = level > self.depth
            targets = owners if last else owners + (ranks >> bits)
            parents = targets if slots is None else jnp.zeros(len(values), targets.dtype).at[slots].set(targets)
            values = jax.ops.segment_sum(values, parents, count if last else count + (len(self.owners) >> bits) + 1)
            slots = targets
        return values

    def multiplicities(self, row_weights: Array) -> Array:
        """Return how many times each row, (N,), counts within its unit."""
        own = self.weights[self.owners]
        return jnp.where(own > 0, row_weights / jnp.where(own > 0, own, 1), 0)


def depth_for(largest: int) -> int:
    """Return `Units.depth` for a unit of so many rows."""
    return max((largest - 1).bit_length() - 1, 0) // _FAN_IN_BITS


def number_groups(groups: Any, size: int, dtype: np.dtype) -> Units:
    """Number the groups in the sorted order of their names. If those are traced, there is room for one a row."""
    xp: Any = jnp if trees.is_traced(groups) else np
    names = xp.asarray(groups)
    if names.shape != (size,):
        raise ValueError(f"groups must have shape {(size,)}, to match the rows of data, but has {names.shape}.")
    if xp is jnp:
        owners, count, largest = jnp.unique(names, return_inverse=True, size=size)[1], size, size
    else:
        missing = np.asarray(groups.isna()) if hasattr(groups, "isna") else (names != names) | (names == None)  # noqa: E711
        if missing.any():
            raise ValueError(f"groups must name a group for every row, but row {missing.argmax()} has none.")
        _, owners, sizes = np.unique(names, return_inverse=True, return_counts=True)
        count, largest = len(sizes), int(sizes.max())
    ranks = xp.argsort(xp.argsort(owners, stable=True), stable=True)
    occupied = xp.arange(count) <= owners.max()
    arrays: tuple[Any, Any, Any] = owners.astype(np.int32), ranks.astype(np.int32), occupied.astype(dtype)
    return jax.device_put(Units(*arrays, depth_for(largest)))
