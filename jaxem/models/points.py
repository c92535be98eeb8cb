"""A weighted sample of points, with gaps and labels, as the clusterings of a start see it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families import deviations
from jaxem.families.family import group_means
from jaxem.form import ratio_or
from jaxem.latents.choosing import first_maximum
from jaxem.latents.grouping import group_sums
from jaxem.tracing import shortcut
from jaxem.trees import PyTree

# With so many columns, a product is several times faster than the differences.
_WIDE = 48


class Points(NamedTuple):
    """Values (M, E) with zero for missing ones, marks for the others (None if all are there), weights and labels."""

    values: Array
    seen: Array | None
    weights: Array
    labels: Array | None

    def masked(self, table: Array) -> Array:
        """Zero the missing entries of a table (M, E)."""
        return table if self.seen is None else self.seen * table

    def labelled(self, groups: Array) -> Array:
        """Return each point's label, or else its entry of `groups`."""
        return groups if self.labels is None else jnp.where(self.labels >= 0, self.labels, groups)

    def distances(self, centres: Array) -> Array:
        """Return the squared distances, (K, M), over the entries seen."""
        if self.seen is not None or centres.shape[1] < _WIDE or len(self.values) < 256:
            return self._exact_distances(centres)
        norms = (centres**2).sum(1)[:, None] + (self.values**2).sum(1)[None]
        expanded = norms - 2 * jnp.inner(centres, self.values)
        # The expanded square is blind within close clusters that lie far from the rest. A centre may be a few points.
        blind = expanded < 1e4 * jnp.finfo(norms.dtype).eps * norms
        resolved = (blind & (self.weights > 0)[None]).sum() <= 8 * len(centres)
        return shortcut(resolved, lambda: jnp.where(blind, 0, expanded), lambda: self._exact_distances(centres))

    def _exact_distances(self, centres: Array) -> Array:
        if self.seen is None and deviations.worthwhile(centres) and len(self.values) >= 256:
            return deviations.squared_distances(self.values, centres, jnp.ones_like(centres))
        offsets = self.values.T[None] - centres[:, :, None]
        return ((offsets if self.seen is None else self.seen.T[None] * offsets) ** 2).sum(1)

    def in_pieces(self, function: Callable[..., Array], num_centres: int, *columns: PyTree) -> Array:
        """Return `function(points, *columns)`, (M,), from pieces that bound the memory of a table of distances."""
        size = len(self.values)
        count = 1 + (size * num_centres >> 19)
        if count == 1:
            return function(self, *columns)
        rows = np.arange(count * math.ceil(size / count)).reshape(count, -1) % size
        pieces = lax.map(lambda rows: function(*jax.tree.map(lambda leaf: leaf[rows], (self, *columns))), rows)
        return pieces.ravel()[:size]

    def assign(self, centres: Array) -> Array:
        """Return each point's label, or else its nearest centre."""
        return self.labelled(self.in_pieces(lambda piece: first_maximum(-piece.distances(centres)), len(centres)))

    def sizes(self, groups: Array, num_groups: int) -> Array:
        """Return the groups' weights, (K,)."""
        return group_sums(groups, self.weights[:, None], num_groups)[:, 0]

    def known(self, num_groups: int) -> Array:
        """Mark the groups, (K,), that have a labelled point."""
        return jnp.zeros(num_groups, bool) if self.labels is None else self.sizes(self.labels, num_groups) > 0

    def means(self, groups: Array, num_groups: int) -> Array:
        """Return the groups' means, (K, E). Group -1 is none."""
        values = self.values if self.seen is None else jnp.where(self.seen > 0, self.values, jnp.nan)
        return group_means(groups, values, self.weights, num_groups)

    def recentred(self, groups: Array, centres: Array) -> tuple[Array, Array]:
        """Return the groups' weights, and their means from `centres` near them. An entry with no observation stays."""
        marks = [jnp.ones_like(self.values[:, :1])] + ([] if self.seen is None else [self.seen])
        table = jnp.concatenate([*marks, self.masked(self.values - centres[groups])], 1)
        sums = group_sums(groups, table * self.weights[:, None], len(centres))
        counts, offsets = sums[:, : -centres.shape[1]], sums[:, -centres.shape[1] :]
        return sums[:, 0], centres + ratio_or(offsets, counts if self.seen is None else counts[:, 1:], 0)

    def ordered(self) -> tuple["Points", Callable[[Array], Array]]:
        """Return the points in an order that does not depend on that of the rows, and the way back for groups."""
        order = jnp.argsort(self.values @ np.cos(np.arange(self.values.shape[1], dtype=self.values.dtype)))
        points = jax.tree.map(lambda leaf: leaf[order], self)
        return points, lambda groups: jnp.zeros_like(groups).at[order].set(groups, unique_indices=True)


def standardize(
    values: Array, weights: Array, labels: Array | None, *, complete: bool, by_column: bool
) -> tuple[Points, Callable[[Array], Array]]:
    """Return points of mean 0 and variance 1, `by_column` or overall, and the same map for centres."""
    values, weights = lax.stop_gradient((values, weights / weights.sum()))
    seen = ~jnp.isnan(values) & (weights > 0)[:, None]
    shares = 1 if complete else jnp.maximum(weights @ seen.astype(values.dtype), 1e-30)
    # About one of its own values, the mean of a constant is exact.
    pivot = jnp.where(seen, values, jnp.inf).min(0, keepdims=True)
    mean = jnp.where(jnp.isfinite(pivot), pivot, 0) + (weights @ jnp.where(seen, values - pivot, 0) / shares)[None]
    values = jnp.where(seen, values - mean, 0)
    variances = weights @ values**2 / shares
    variances = variances[None] if by_column else variances.mean()
    scale = jnp.where(variances > 0, lax.rsqrt(variances), 0)
    points = Points(values * scale, None if complete else seen.astype(values.dtype), weights, labels)
    return points, lambda centres: (lax.stop_gradient(centres) - mean) * scale
