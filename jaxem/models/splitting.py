"""A clustering of low inertia, by a local search that splits groups, gives up others, and moves single points.

All points start in one group. In each round the centres that would be missed least go to the groups that gain most
from a split. An empty group is not missed at all, so the first rounds grow the clustering and the later ones mend it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.form import ratio_or
from jaxem.latents.choosing import first_maximum
from jaxem.latents.grouping import group_sums
from jaxem.models.points import Points
from jaxem.tracing import shortcut

_POWER_STEPS, _LLOYD_STEPS = 3, 3
# The search ends after so many rounds in a row that each lower the inertia by less than this share.
_PATIENCE, _PROGRESS = 4, 1e-3
_MOST_ROUNDS = 100


class _Search(NamedTuple):
    """The groups of this round, the best so far with their inertia, and the rounds since the last progress."""

    groups: Array
    best: Array
    inertia: Array
    idle: Array
    rounds: Array


class _Cuts(NamedTuple):
    """A cut of every group: the points that would leave, (M,), their weight, (K,), and summed residuals, (K, E)."""

    leaving: Array
    sizes: Array
    sums: Array


def divide(key: Array, points: Points, num_groups: int) -> Array:
    """Return a group, (M,), for each of some standardized points. Labelled points keep their label."""
    points, restore = points.ordered()
    known, indices = points.known(num_groups), jnp.arange(num_groups, dtype=jnp.int32)
    movers = points._replace(weights=_weights_with_copies(points))
    num_columns, dtype = points.values.shape[1], points.values.dtype

    def improve(search: _Search) -> _Search:
        groups = search.groups
        sizes, means = points.sizes(groups, num_groups), points.means(groups, num_groups)
        residuals = points.masked(points.values - means[groups])
        inertia = points.weights @ (residuals**2).sum(1)
        loose, growing = inertia > 1e-4 * num_columns, (sizes == 0).any()

        shape = (num_groups, 1 + num_columns)
        draws = jax.random.uniform(jax.random.fold_in(key, search.rounds), shape, jnp.float32, -1).astype(dtype)
        cuts = _cut(points, groups, residuals, sizes, axes=draws[:, 1:])
        staying = sizes - cuts.sizes
        gains = jnp.where(staying > 1e-5 * sizes, (cuts.sums**2).sum(1) * ratio_or(sizes, cuts.sizes * staying, 0), 0)
        # Noise lets the search try what would pay only once the neighbours have adapted, and makes restarts differ.
        donors = _donors(gains * jnp.exp(draws[:, 0]), jnp.where(known, jnp.inf, _losses(means, sizes, loose)))

        split = donors < num_groups
        halves = means + ratio_or(cuts.sums, cuts.sizes[:, None], 0)
        means = (
            jnp.where(split[:, None], means - ratio_or(cuts.sums, staying[:, None], 0), means).at[donors].set(halves)
        )
        sizes = jnp.where(split, staying, sizes).at[donors].set(cuts.sizes)
        own = jnp.where(split[groups] & cuts.leaving, donors[groups], indices.at[donors].set(-1)[groups])
        moved = points.labelled(_cheapest(movers, own, means, sizes, loose, may_stay=True))

        # The first round may leave points out. Rounding must not choose between rounds that found the same groups.
        record = jnp.where(search.rounds > 1, search.inertia, jnp.inf)
        better, progress = inertia < (1 - 1e-5) * record, inertia < (1 - _PROGRESS) * record
        idle = jnp.where(progress | (growing & split.any()), 0, search.idle + 1)
        best, inertia = jnp.where(better, groups, search.best), jnp.where(better, inertia, record)
        return _Search(moved, best, inertia, idle, search.rounds + 1)

    def going(search: _Search) -> Array:
        return (search.idle < _PATIENCE) & (search.rounds < _MOST_ROUNDS)

    first = points.labelled(jnp.full(len(points.values), jnp.where(known.all(), -1, jnp.argmin(known)), jnp.int32))
    start = _Search(first, first, jnp.zeros((), dtype), jnp.int32(0), jnp.int32(0))
    return restore(lax.while_loop(going, improve, start).best)


def _weights_with_copies(points: Points) -> Array:
    """Return the weight of each ordered point together with its copies, so that a weight of 2 is a repeated row."""
    runs = jnp.cumsum((points.values != jnp.roll(points.values, 1, 0)).any(1))
    return jax.ops.segment_sum(points.weights, runs, len(runs) + 1)[runs]


def _cut(points: Points, groups: Array, residuals: Array, sizes: Array, axes: Array) -> _Cuts:
    """Cut each group in two. Power iteration turns its axis, (K, E), to the longest; Lloyd's steps improve the cut."""
    table = jnp.concatenate([residuals, jnp.ones_like(residuals[:, :1])], 1) * points.weights[:, None]

    def step(index: Array, cuts: _Cuts) -> _Cuts:
        lengths = jnp.linalg.norm(cuts.sums, axis=1)
        middles = (ratio_or(lengths, cuts.sizes, 0) - ratio_or(lengths, sizes - cuts.sizes, 0)) / 2
        positions = (residuals * ratio_or(cuts.sums, lengths[:, None], 0)[groups]).sum(1)
        positions -= jnp.where(index > _POWER_STEPS, middles, 0)[groups]
        if points.labels is not None:
            # The half with the labelled points must be the one that stays.
            labelled = group_sums(points.labels, (points.weights * positions)[:, None], len(sizes))[:, 0]
            positions = jnp.where(labelled[groups] > 0, -positions, positions)
        loads = jnp.where(index < _POWER_STEPS, positions, positions > 0)
        totals = group_sums(groups, table * loads[:, None], len(sizes))
        return _Cuts(positions > 0, totals[:, -1], totals[:, :-1])

    return lax.fori_loop(0, _POWER_STEPS + _LLOYD_STEPS, step, _Cuts(jnp.zeros(len(groups), bool), sizes, axes))


def _losses(means: Array, sizes: Array, loose: Array) -> Array:
    """Return the inertia that it adds to give up each group: Ward's cost of merging it with its best partner.

    Only the smaller of two groups that choose each other may go, so that no partner goes too.
    """
    indices = jnp.arange(len(sizes), dtype=jnp.int32)
    partners = _cheapest(Points(means, None, sizes, None), indices, means, sizes, loose, may_stay=False)
    others = sizes[partners]
    costs = ((means - means[partners]) ** 2).sum(1) * ratio_or(sizes * others, sizes + others, 0)
    smaller = (sizes < 0.999 * others) | ((0.999 * sizes <= others) & (indices > partners))
    return jnp.where(sizes > 0, jnp.where(smaller & (partners[partners] == indices), costs, jnp.inf), 0)


def _donors(gains: Array, losses: Array) -> Array:
    """Return for each group the one whose centre it takes for a split, or K for none."""
    size = len(gains)
    takers, givers = jnp.argsort(jnp.stack([-gains, losses]), axis=1).astype(jnp.int32)
    # A small gain waits, since the halves of a better split may need the centre more.
    worthwhile = (gains[takers] > losses[givers]) & (gains[takers] >= gains.max() / 4)
    given = jnp.zeros(size, bool).at[givers].set(worthwhile)
    return jnp.full(size, size, jnp.int32).at[takers].set(jnp.where(worthwhile & ~given[takers], givers, size))


def _cheapest(points: Points, own: Array, means: Array, sizes: Array, loose: Array, *, may_stay: bool) -> Array:
    """Return the group to which each point adds the least inertia, counting the shift of its mean (Hartigan's rule).

    The nearest centre will not do with few points and many columns, where each point draws its `own` centre close.
    """

    def choose(piece: Points, own: Array) -> Array:
        def expanded() -> Array:
            squares = (means**2).sum(1)[:, None] if piece.seen is None else means**2 @ piece.seen.T
            return squares - 2 * means @ piece.values.T + (piece.values**2).sum(1)[None]

        # A product is many times faster, and will do while the groups are so `loose` that its rounding does not show.
        large = means.size >= 2048
        distances = shortcut(loose, expanded, lambda: piece.distances(means)) if large else piece.distances(means)
        is_own, weights = jnp.arange(len(sizes))[:, None] == own[None], piece.weights[None]
        after = sizes[:, None] + jnp.where(is_own, -weights, weights)
        costs = jnp.where(after > 1e-4 * weights, distances * sizes[:, None] / after, 0)
        return first_maximum(jnp.where((sizes[:, None] > 0) & (may_stay | ~is_own), -costs, -jnp.inf))

    return points.in_pieces(choose, len(sizes), own)
