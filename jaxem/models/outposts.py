"""Giving a group to a small cluster far from the others, which inertia passes over to split a large one."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.points import Points

# Among so few rows, or with more groups, inertia gains enough from any cluster.
_FEW_POINTS, _MOST_GROUPS = 512, 128
_MOST_VISITS = 12
# An outpost lies so many deviations from every other group. Fewer different rows are outliers, and would collapse.
_APART, _LEAST_ROWS = 7.0, 4
# The halves of one normal overlap, so the full entropy would overstate the price of keeping them apart.
_ENTROPY_SHARE = 0.8


class _Tour(NamedTuple):
    """The groups, and the squared distance from its centre of each row that is still to be visited."""

    groups: Array
    remoteness: Array
    visits: Array


def settle(points: Points, groups: Array, centres: Array) -> Array:
    """Visit the farthest rows. Those about each get a group, if that gains more than it costs to merge two others.

    The points are ordered, and in units of their deviations within the groups.
    """
    size, num_columns = centres.shape
    if len(groups) <= _FEW_POINTS or not 1 < size <= _MOST_GROUPS:
        return groups
    fresh = (points.values != jnp.roll(points.values, 1, 0)).any(1).astype(centres.dtype)
    barred = jnp.eye(size + 1, dtype=bool) | points.known(size + 1)[:, None]

    def distances_to(centres: Array) -> Array:
        return (points.masked(points.values - centres) ** 2).sum(1)

    free = (points.labelled(jnp.full_like(groups, -1)) < 0) & (points.weights > 0)
    own = jnp.where(free, distances_to(centres[groups]), 0)

    def visit(tour: _Tour) -> _Tour:
        near = distances_to(points.values[jnp.argmax(tour.remoteness)][None]) < own
        losses, separations = _mergers(points, jnp.where(near, size, tour.groups), size + 1)
        giver, taker = jnp.divmod(jnp.argmin(jnp.where(barred, jnp.inf, losses)).astype(groups.dtype), size + 1)
        apart = (separations[size, :size].min() > _APART**2) & (jnp.where(near, fresh, 0).sum() >= _LEAST_ROWS)
        merged = jnp.where(near, giver, jnp.where(tour.groups == giver, taker, tour.groups))
        merged = jnp.where(apart & (giver < size) & (taker < size), merged, tour.groups)
        return _Tour(merged, jnp.where(near, 0, tour.remoteness), tour.visits + 1)

    def going(tour: _Tour) -> Array:
        beyond_chance = num_columns + 4 * math.sqrt(2 * num_columns) + 30
        return (tour.remoteness.max() > beyond_chance) & (tour.visits < _MOST_VISITS)

    return lax.while_loop(going, visit, _Tour(groups, own, jnp.int32(0))).groups


def _mergers(points: Points, groups: Array, size: int) -> tuple[Array, Array]:
    """Return for each pair of groups the log-likelihood that a merger loses, and their squared distance in deviations.

    Both are taken along the line between them, so that the halves of a long cluster do not pass for two.
    """
    members = (groups[None] == jnp.arange(size)[:, None]).astype(points.weights.dtype)
    shares = members * points.weights[None]
    sizes = shares.sum(1)[:, None] + 1e-20
    centres = shares @ points.values / (sizes if points.seen is None else shares @ points.seen + 1e-20)
    along = centres @ points.masked(points.values - members.T @ centres).T
    scatters, totals = shares @ ((along - (members * along).sum(0)[None]) ** 2).T, sizes + sizes.T
    lengths = ((centres[:, None] - centres[None]) ** 2).sum(2)
    separations = totals * lengths**2 / (scatters + scatters.T + 1e-6 * totals * lengths + 1e-30)
    entropies = sizes * jnp.log(totals / sizes)
    losses = totals * jnp.log1p(separations * (sizes / totals) * (sizes.T / totals)) / 2
    return losses - _ENTROPY_SHARE * (entropies + entropies.T), separations
