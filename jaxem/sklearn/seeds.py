"""Starting centres that use the random numbers as scikit-learn does, so that a seed picks the same rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.engine.compiling import compiled
from jaxem.models.points import standardize
from jaxem.rows import Rows, Survey
from jaxem.sklearn.tables import PAGE, Table


def filled(rows: np.ndarray, survey: Survey) -> np.ndarray:
    """Put the columns' means in the gaps of some rows."""
    return np.where(np.isnan(rows), np.asarray(survey.means), rows)


def plus_plus(table: Table, survey: Survey, count: int, random_state: np.random.RandomState) -> Array:
    """Return `count` `filled` rows, chosen by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    draws = np.empty((count, 2 + int(math.log(count))))
    draws[0] = random_state.uniform()
    draws[1:] = random_state.uniform(size=draws[1:].shape)
    return compiled(_choose, outermost=True)(table.rows, survey.means, draws.astype(table.rows.dtype))


def _choose(rows: Rows, means: Array, draws: Array) -> Array:
    points, _ = standardize(rows.data, rows.row_weights, None, complete=rows.gaps == 0, by_column=False)

    def add(state: tuple[Array, Array], draws: Array) -> tuple[tuple[Array, Array], Array]:
        nearest, masses = state
        candidates = _at_shares(jnp.where(masses.any(), masses, points.weights), draws)
        options = jnp.minimum(nearest[None], points.distances(points.values[candidates]))
        best = jnp.argmin(options @ points.weights)
        return (options[best], options[best] * points.weights), candidates[best]

    chosen = rows.data[lax.scan(add, (jnp.full_like(points.weights, jnp.inf), points.weights), draws)[1]]
    return jnp.where(jnp.isnan(chosen), means[None], chosen)


def _at_shares(masses: Array, shares: Array) -> Array:
    """Find where the running total passes each share of the whole: first the page, since a long `cumsum` is slow."""

    def locate(masses: Array, target: Array) -> tuple[Array, Array]:
        totals = jnp.cumsum(masses)
        # Rounding must not step onto an entry of no mass.
        last = jnp.where(masses > 0, jnp.arange(len(masses)), 0).max()
        place = jnp.where((masses > 0) & (totals > target), jnp.arange(len(masses)), last).min()
        return place, target - (totals[place] - masses[place])

    pages = masses.reshape(-1, PAGE)
    sums = pages.sum(1)
    page, rest = jax.vmap(locate, (None, 0))(sums, shares * sums.sum())
    return page * PAGE + jax.vmap(locate)(pages[page], rest)[0]
