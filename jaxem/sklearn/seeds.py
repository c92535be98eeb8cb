"""Starting centres that use the random numbers as scikit-learn does, so that a seed picks the same rows."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.engine.compiling import compiled
from jaxem.models.points import Points
from jaxem.rows import Rows, Survey
from jaxem.sklearn.tables import Table

_FEW_ENTRIES = 1 << 12
_PAGE = 256


def filled(rows: np.ndarray, survey: Survey) -> np.ndarray:
    """Put the columns' means in the gaps of some rows."""
    return np.where(np.isnan(rows), np.asarray(survey.means), rows)


def plus_plus(table: Table, survey: Survey, count: int, random_state: np.random.RandomState) -> Array:
    """Return `count` `filled` rows, chosen by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    draws = np.empty((count, 2 + int(math.log(count))))
    draws[0] = random_state.uniform()
    draws[1:] = random_state.uniform(size=draws[1:].shape)
    return compiled(_choose, outermost=True)(table.rows, survey, draws.astype(table.rows.dtype))


def _choose(rows: Rows, survey: Survey, draws: Array) -> Array:
    weights, seen = rows.row_weights, None if rows.gaps == 0 else (~jnp.isnan(rows.data)).astype(rows.dtype)
    values = jnp.where(jnp.isnan(rows.data) | (weights == 0)[:, None], 0, rows.data - survey.means[None])
    points, norms = Points(values, seen, weights, None), (values**2).sum(1)

    def exact(centres: Array) -> Array:
        return lax.map(lambda centre: points.masked((values - centre[None]) ** 2).sum(1), centres)

    def expanded(centres: Array) -> Array:
        own = (centres**2).sum(1, keepdims=True) if seen is None else centres**2 @ seen.T
        return jnp.maximum(norms[None] + own - 2 * centres @ values.T, 0)

    chosen, inertia = _greedy(points, exact if values.size <= _FEW_ENTRIES else expanded, draws)
    if values.size > _FEW_ENTRIES:
        # The expanded square is much faster, but blind within clusters that are tight beside their distances.
        resolved = inertia > 1e3 * jnp.finfo(rows.dtype).eps * (norms @ weights)
        chosen = lax.cond(resolved, lambda first: first, lambda _: _greedy(points, exact, draws)[0], chosen)
    return jnp.where(jnp.isnan(rows.data[chosen]), survey.means[None], rows.data[chosen])


def _greedy(points: Points, distances: Callable[[Array], Array], draws: Array) -> tuple[Array, Array]:
    """Return the numbers of the chosen rows, and the inertia about them."""
    weights = points.weights

    def add(state: tuple[Array, Array], draws: Array) -> tuple[tuple[Array, Array], Array]:
        nearest, masses = state
        candidates = _at_shares(jnp.where(masses.any(), masses, weights), draws)
        options = jnp.minimum(nearest[None], distances(points.values[candidates]))
        best = jnp.argmin(options @ weights)
        return (options[best], options[best] * weights), candidates[best]

    (_, masses), chosen = lax.scan(add, (jnp.full_like(weights, jnp.inf), weights), draws)
    return chosen, masses.sum()


def _at_shares(masses: Array, shares: Array) -> Array:
    """Find where the running total passes each share of the whole: first the page, since a long `cumsum` is slow."""

    def locate(masses: Array, target: Array) -> tuple[Array, Array]:
        totals = jnp.cumsum(masses)
        # Rounding must not step onto an entry of no mass.
        last = jnp.where(masses > 0, jnp.arange(len(masses)), 0).max()
        place = jnp.where((masses > 0) & (totals > target), jnp.arange(len(masses)), last).min()
        return place, target - (totals[place] - masses[place])

    pages = jnp.pad(masses, (0, -len(masses) % _PAGE)).reshape(-1, _PAGE)
    sums = pages.sum(1)
    page, rest = jax.vmap(locate, (None, 0))(sums, shares * sums.sum())
    return page * _PAGE + jax.vmap(locate)(pages[page], rest)[0]
