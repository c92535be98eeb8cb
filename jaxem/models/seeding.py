"""Cutting a sample of rows into groups for a start: greedy k-means++, then a few of Lloyd's steps."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families import deviations
from jaxem.latents.discrete import first_maximum, group_sums
from jaxem.tracing import shortcut, written_out

_LLOYD_STEPS = 8
_FAR = 1e30


class _Points(NamedTuple):
    """Values (M, E) with zero for missing ones, marks for the others (None if all are there), weights and labels."""

    values: Array
    seen: Array | None
    weights: Array
    labels: Array

    def masked(self, table: Array) -> Array:
        """Zero the missing entries of a table (M, E)."""
        return table if self.seen is None else self.seen * table

    def distances(self, centres: Array) -> Array:
        """Return the squared distances, (K, M), over the entries seen."""
        # Expanding the square would lose close clusters that lie far from the rest.
        if self.seen is None and deviations.worthwhile(centres):
            return deviations.squared_distances(self.values, centres, jnp.ones_like(centres))
        offsets = self.values.T[None] - centres[:, :, None]
        return ((offsets if self.seen is None else self.seen.T[None] * offsets) ** 2).sum(1)

    def assign(self, centres: Array) -> Array:
        """Return each point's label, or else its nearest centre."""
        # Pieces bound the memory of a table of distances.
        size = len(self.values)
        count = math.gcd(size, 1 << (size * len(centres) >> 18).bit_length())
        pieces = jax.tree.map(lambda leaf: leaf.reshape(count, size // count, *leaf.shape[1:]), self)
        nearest = lax.map(lambda piece: first_maximum(-piece.distances(centres)), pieces).reshape(size)
        return jnp.where(self.labels >= 0, self.labels, nearest)

    def means(self, groups: Array, fallback: Array) -> tuple[Array, Array]:
        """Return the groups' means, and whether each has any point. Group -1 is none."""
        counts = self.masked(jnp.broadcast_to(self.weights[:, None], self.values.shape))
        table = jnp.concatenate([counts, counts * self.values], 1)
        counts, sums = jnp.split(group_sums(groups, table, len(fallback)), 2, axis=1)
        return jnp.where(counts > 0, sums / counts, fallback), (counts > 0).any(1)


def cluster(
    key: Array,
    values: Array,
    weights: Array,
    num_groups: int,
    *,
    labels: Array | None = None,
    centres: Array | None = None,
    complete: bool = False,
    keep_units: bool = False,
    tries: int = 4,
    seeds_only: bool = False,
) -> Array:
    """Return a group, (M,), for each row of `values`, (M, E). NaN is missing, unless they are known to be `complete`.

    Labelled rows keep their label. With `centres`, (K, E), each other row joins the nearest. Unless the units are to
    be kept, the first try divides each column by its deviation and each later one by its deviation within the groups
    of the try before, so that distant clusters do not hide close ones. With `seeds_only`, a group holds just its
    seed or its labelled rows, and other rows get -1.
    """
    values, weights, centres = lax.stop_gradient((values, weights, centres))
    labels = jnp.full(len(values), -1, jnp.int32) if labels is None else labels
    seen = ~jnp.isnan(values) & (weights > 0)[:, None]
    weights = weights / weights.sum()
    shares = jnp.where(seen, weights[:, None], 0)
    shares /= jnp.maximum(shares.sum(0, keepdims=True), 1e-30)
    # Taken about an observed value, the mean of a constant column is exact.
    pivot = jnp.nan_to_num(jnp.where(seen, values, jnp.inf).min(0, keepdims=True), posinf=0)
    mean = pivot + (shares * jnp.where(seen, values - pivot, 0)).sum(0, keepdims=True)
    values = jnp.where(seen, values - mean, 0)
    variances = (shares * values**2).sum(0, keepdims=True)
    variances = variances.mean(keepdims=True) if keep_units else variances
    scale = jnp.where(variances > 0, lax.rsqrt(variances), 0)
    points = _Points(values * scale, None if complete else seen.astype(values.dtype), weights, labels)
    if centres is not None:
        return points.assign((centres - mean) * scale)

    # In an order of their own, the points give the same groups however the rows were shuffled or repeated.
    order = jnp.argsort(points.values @ np.cos(np.arange(values.shape[1], dtype=values.dtype)))
    points = jax.tree.map(lambda leaf: leaf[order], points)
    num_candidates = 2 * (2 + int(math.log(num_groups)))
    draws = jax.random.uniform(key, (tries, num_groups, num_candidates), jnp.float32).astype(values.dtype)

    def attempt(spreads: Array, draws: Array) -> tuple[Array, tuple[Array, Array]]:
        scaled = points._replace(values=points.values * lax.rsqrt(spreads)[None])
        centres = _seed(scaled, draws, sparse=seeds_only)
        if seeds_only:
            groups = scaled.assign(centres)
            is_seed = (scaled.values == centres[groups]).all(1)
            return spreads, (jnp.where(is_seed, groups, scaled.labels), jnp.zeros((), values.dtype))
        groups, centres = _lloyd(scaled, centres)
        within = spreads * (points.weights @ points.masked(scaled.values - centres[groups]) ** 2)
        if keep_units:
            return spreads, (groups, within.sum())
        # A column that the groups split exactly, as they can a binary one, must not decide alone.
        within = jnp.where(within < 1e-12, 0.1, within)
        sizes = group_sums(groups, points.weights[:, None], num_groups)
        entropy = -(sizes * jnp.log(jnp.maximum(sizes, 1e-30))).sum()
        return within, (groups, jnp.log(within).sum() + entropy)

    tried: tuple[Array, Array] = lax.scan(attempt, jnp.ones_like(values[0]), draws)[1]
    groups, costs = tried
    # Rounding must not choose between tries that found the same groups.
    best = jnp.argmax(costs <= costs.min() + 1e-4 * (costs.min() if keep_units else 1))
    return jnp.zeros_like(labels).at[order].set(groups[best], unique_indices=True)


def _seed(points: _Points, draws: Array, *, sparse: bool) -> Array:
    """Choose centres (Arthur and Vassilvitskii, 2007). A group with labelled points starts at their mean.

    `sparse` is for complete points that number only a few to each of many centres.
    """
    means, known = points.means(points.labels, jnp.zeros((len(draws), points.values.shape[1]), draws.dtype))

    columns, norms = written_out(points.values.T), (points.values**2).sum(1)

    def distances(candidates: Array, nearest: Array) -> Array:
        if not sparse:
            return points.distances(candidates)
        # A product is many times faster, and will do while the distances left are far above its rounding.
        return shortcut(
            points.weights @ nearest > 1e-3 * points.weights @ norms,
            lambda: jnp.maximum((candidates**2).sum(1)[:, None] - 2 * candidates @ columns + norms[None], 0),
            lambda: points.distances(candidates),
        )

    def add(state: tuple[Array, Array, Array], draws: Array) -> tuple[tuple[Array, Array, Array], None]:
        nearest, centres, turns = state
        k = jnp.argmax(turns)
        # Where every point already is a centre, any will do.
        totals = jnp.cumsum(points.weights * (nearest + 1e-20))
        chosen = (totals[None] <= totals[-1] * draws[:, None]).sum(1)
        candidates = jnp.where(known[k], means[k][None], points.values[chosen])
        options = jnp.minimum(nearest[None], distances(candidates, nearest))
        potentials = options @ points.weights
        if sparse:
            # A sampled row stands for others near it, not on it, so its own gain is no evidence.
            potentials += jnp.where(nearest[chosen] < _FAR, points.weights[chosen] * nearest[chosen], 0)
        best = jnp.argmax(potentials <= potentials.min() * (1 + 1e-4))
        return (options[best], centres.at[k].set(candidates[best]), turns.at[k].set(-1)), None

    return lax.scan(add, (jnp.full_like(points.weights, _FAR), means, known.astype(jnp.int32)), draws)[0][1]


def _lloyd(points: _Points, centres: Array) -> tuple[Array, Array]:
    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, _, old, centres = state
        groups = points.assign(centres)
        changed = ((groups != old) & (points.weights > 0)).any()
        return count + 1, changed, groups, points.means(groups, centres)[0]

    state = (jnp.zeros((), jnp.int32), jnp.array(True), jnp.full_like(points.labels, -1), centres)
    return lax.while_loop(lambda state: state[1] & (state[0] < _LLOYD_STEPS), improve, state)[2:]
