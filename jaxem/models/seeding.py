"""Cutting a sample of rows into groups for a start: greedy k-means++, then a few of Lloyd's steps."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.outposts import settle
from jaxem.models.points import Points, standardize

_LLOYD_STEPS = 8
_FAR = 1e30


def cluster(
    key: Array,
    values: Array,
    weights: Array,
    num_groups: int,
    *,
    labels: Array | None = None,
    centres: Array | None = None,
    complete: bool = False,
    tries: int = 4,
) -> Array:
    """Return a group, (M,), for each row of `values`, (M, E). NaN is missing, unless they are known to be `complete`.

    Labelled rows keep their label. With `centres`, (K, E), each other row joins the nearest. The first try divides
    each column by its deviation and each later one by its deviation within the groups of the try before, so that
    distant clusters do not hide close ones.
    """
    points, place = standardize(values, weights, labels, complete=complete, by_column=True)
    if centres is not None:
        return points.assign(place(centres))
    points, restore = points.ordered()
    num_candidates = 2 * (2 + int(math.log(num_groups)))
    draws = jax.random.uniform(key, (tries, num_groups, num_candidates), jnp.float32).astype(points.values.dtype)

    def attempt(spreads: Array, draws: Array) -> tuple[Array, tuple[Array, ...]]:
        scaled = points._replace(values=points.values * lax.rsqrt(spreads)[None])
        groups, sizes, centres = _lloyd(scaled, _seed(scaled, draws))
        within = spreads * (points.weights @ points.masked(scaled.values - centres[groups]) ** 2)
        # A column that the groups split exactly, as they can a binary one, must not decide alone.
        within = jnp.where(within < 1e-12, 0.1, within)
        entropy = -(sizes * jnp.log(jnp.maximum(sizes, 1e-30))).sum()
        return within, (groups, centres * jnp.sqrt(spreads)[None], within, jnp.log(within).sum() + entropy)

    tried: tuple[Array, ...] = lax.scan(attempt, jnp.ones_like(points.values[0]), draws)[1]
    # Rounding must not choose between tries that found the same groups.
    best = jnp.argmax(tried[-1] <= tried[-1].min() + 1e-4)
    groups, means, within, _ = (table[best] for table in tried)
    scale = lax.rsqrt(within)[None]
    return restore(settle(points._replace(values=points.values * scale), groups, means * scale))


def _seed(points: Points, draws: Array) -> Array:
    """Choose centres (Arthur and Vassilvitskii, 2007). A group with labelled points starts at their mean."""
    size, known = len(draws), points.known(len(draws))
    means = jnp.zeros((size, points.values.shape[1]), draws.dtype)
    means = means if points.labels is None else points.means(points.labels, size)

    def add(state: tuple[Array, Array, Array], draws: Array) -> tuple[tuple[Array, Array, Array], None]:
        nearest, centres, turns = state
        k = jnp.argmax(turns)
        # Where every point already is a centre, any will do.
        totals = jnp.cumsum(points.weights * (nearest + 1e-20))
        chosen = (totals[None] <= totals[-1] * draws[:, None]).sum(1)
        candidates = jnp.where(known[k], means[k][None], points.values[chosen])
        options = jnp.minimum(nearest[None], points.distances(candidates))
        potentials = options @ points.weights
        best = jnp.argmax(potentials <= potentials.min() * (1 + 1e-4))
        return (options[best], centres.at[k].set(candidates[best]), turns.at[k].set(-1)), None

    return lax.scan(add, (jnp.full_like(points.weights, _FAR), means, known.astype(jnp.int32)), draws)[0][1]


def _lloyd(points: Points, centres: Array) -> tuple[Array, ...]:
    """Return the groups, their weights and their means."""

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, old, _, centres = state
        groups = points.assign(centres)
        changed = ((groups != old) & (points.weights > 0)).any()
        return count + 1, changed, groups, *points.recentred(groups, centres)

    none = jnp.full(len(points.values), -1, jnp.int32)
    state: tuple[Array, ...] = (jnp.int32(0), jnp.array(True), none, jnp.zeros_like(centres[:, 0]), centres)
    return lax.while_loop(lambda state: state[1] & (state[0] < _LLOYD_STEPS), improve, state)[2:]
