"""Rows that are tied together by their latent: groups, or sequences."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_FAN_IN_BITS = 7


class Home(NamedTuple):
    """Where a shard or a piece of a stream belongs in the data. What is only padding lies past the end.

    Attributes:
        first: (1,) how many rows the parts before it have.
        units: (U,) the user's number for each unit.
        rows: (N,) that of each row, if they are in groups.
    """

    first: Any
    units: Any
    rows: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Units:
    """Which of U units each row belongs to.

    Attributes:
        owners: (N,) the unit of each row.
        ranks: (N,) each row's place if the units were laid end to end.
        weights: (U,) how many times each unit counts. A row's weight includes its unit's.
        depth: the levels of partial sums that the largest unit needs.
        order: (N,) the rows group by group, in the order of the groups' first rows; None if they lie so.
        home: where these units belong, if they are a part of the data.
    """

    owners: Array
    ranks: Array
    weights: Array
    depth: int = field(metadata={"static": True})
    order: Array | None = None
    home: Home | None = None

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
