"""Cutting a sample of rows into groups for a start: greedy k-means++, then a few of Lloyd's steps."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.family import Partition
from jaxem.latents.discrete import first_maximum

_LLOYD_STEPS = 8
_FAR = 1e30


def cluster(
    key: Array,
    points: Array,
    weights: Array,
    num_groups: int,
    *,
    labels: Array | None = None,
    centres: Array | None = None,
    keep_units: bool = False,
    tries: int = 4,
) -> Array:
    """Return a group, (M,), for each of the points, (M, E). NaN is missing.

    Labelled points keep their label. With `centres`, (K, E), each other point joins the nearest. Unless the units
    are to be kept, the first try divides each column by its deviation and each later one by its deviation within the
    groups of the try before, so that distant clusters do not hide close ones.
    """
    points, weights, centres = lax.stop_gradient((points, weights, centres))
    labels = jnp.full(len(points), -1) if labels is None else labels
    seen = ~jnp.isnan(points) & (weights > 0)[:, None]
    weights = weights / weights.sum()
    everything = Partition(points, weights, jnp.zeros_like(labels), 1)
    mean = everything.means(points)
    variances = everything.means((points - mean) ** 2)[0]
    variances = jnp.full_like(variances, variances.mean()) if keep_units else variances
    scale = jnp.where(variances > 0, lax.rsqrt(variances), 0)[None]
    points = jnp.where(seen, (points - mean) * scale, 0)
    if centres is not None:
        return _assign((centres - mean) * scale, points.T, seen.T, labels)

    # In an order of their own, the points give the same groups however the rows were shuffled or repeated.
    order = jnp.argsort(points @ np.cos(np.arange(points.shape[1], dtype=points.dtype)))
    points, seen, weights, labels = points[order], seen[order], weights[order], labels[order]
    num_candidates = 2 * (2 + int(math.log(num_groups)))
    draws = jax.random.uniform(key, (tries, num_groups, num_candidates), jnp.float32).astype(points.dtype)

    def attempt(spreads: Array, draws: Array) -> tuple[Array, tuple[Array, Array]]:
        scaled = points * lax.rsqrt(spreads)[None]
        groups, centres = _lloyd(_seed(draws, scaled, seen, weights, labels), scaled, seen, weights, labels)
        within = spreads * (weights @ jnp.where(seen, scaled - centres[groups], 0) ** 2)
        if keep_units:
            return spreads, (groups, within.sum())
        # A column that the groups split exactly, as they can a binary one, must not decide alone.
        within = jnp.where(within < 1e-12, 0.1, within)
        shares = Partition(points, weights, groups, num_groups).shares.sum(1)
        entropy = -(shares * jnp.log(jnp.maximum(shares, 1e-30))).sum()
        return within, (groups, 0.5 * jnp.log(within).sum() + 0.5 * entropy)

    _, (groups, costs) = lax.scan(attempt, jnp.ones_like(points[0]), draws)
    # Rounding must not choose between tries that found the same groups.
    best = jnp.argmax(costs <= costs.min() + 1e-4 * (costs.min() if keep_units else 1))
    return jnp.zeros_like(groups[0]).at[order].set(groups[best], unique_indices=True)


def _squared_distances(centres: Array, columns: Array, seen: Array) -> Array:
    """Return (K, M) from centres (K, E) and points (E, M), over the entries seen."""
    if len(columns) <= 8:
        return (jnp.where(seen[None], columns[None] - centres[:, :, None], 0) ** 2).sum(1)
    expanded = centres**2 @ seen.astype(centres.dtype) - 2 * centres @ columns + (columns**2).sum(0)[None]
    return jnp.maximum(expanded, 0)


def _assign(centres: Array, columns: Array, seen: Array, labels: Array) -> Array:
    return jnp.where(labels >= 0, labels, first_maximum(-_squared_distances(centres, columns, seen))).astype(
        jnp.int32
    )


def _group_means(
    groups: Array, points: Array, seen: Array, weights: Array, fallback: Array
) -> tuple[Array, Array]:
    """Return the means, and whether each group has any point. Points of group -1 count for none."""
    shares = Partition(points, weights, groups, len(fallback)).shares
    counts = shares @ seen.astype(points.dtype)
    return jnp.where(counts > 0, shares @ points / counts, fallback), (counts > 0).any(1)


def _seed(draws: Array, points: Array, seen: Array, weights: Array, labels: Array) -> Array:
    """Choose centres (Arthur and Vassilvitskii, 2007). A group with labelled points starts at their mean."""
    means, known = _group_means(
        labels, points, seen, weights, jnp.zeros((len(draws), points.shape[1]), points.dtype)
    )
    order = jnp.argsort(~known)

    def add(nearest: Array, k: Array) -> tuple[Array, Array]:
        # Where every point already is a centre, any will do.
        totals = jnp.cumsum(weights * (nearest + 1e-20))
        chosen = (totals[None] <= totals[-1] * draws[k][:, None]).sum(1)
        candidates = jnp.where(known[k], means[k][None], points[chosen])
        options = jnp.minimum(nearest[None], _squared_distances(candidates, points.T, seen.T))
        potentials = options @ weights
        best = jnp.argmax(potentials <= potentials.min() * (1 + 1e-4))
        return options[best], candidates[best]

    _, centres = lax.scan(add, jnp.full_like(weights, _FAR), order)
    return jnp.zeros_like(centres).at[order].set(centres, unique_indices=True)


def _lloyd(centres: Array, points: Array, seen: Array, weights: Array, labels: Array) -> tuple[Array, Array]:
    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, _, old, centres = state
        groups = _assign(centres, points.T, seen.T, labels)
        return (
            count + 1,
            (groups != old).any(),
            groups,
            _group_means(groups, points, seen, weights, centres)[0],
        )

    state = (jnp.zeros((), jnp.int32), jnp.array(True), jnp.full(len(points), -1, jnp.int32), centres)
    return lax.while_loop(lambda state: state[1] & (state[0] < _LLOYD_STEPS), improve, state)[2:]
