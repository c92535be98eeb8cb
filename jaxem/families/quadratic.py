"""The fast Gaussian kernel: with the quadratic expanded, a block is a product, a softmax and a second product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.ellipsoids import AlignedEllipsoids, Ellipsoids, Moments
from jaxem.form import Kernel, Linear, Setting, Statistics, cancellation_limit, ratio_or, smallest_count
from jaxem.latents.discrete import IMPOSSIBLE, Posterior
from jaxem.linalg import LOG_2PI, with_ones
from jaxem.tracing import written_out

Refit = Callable[[Array, Moments], Ellipsoids]


def quadratic_kernel(normals: Ellipsoids, setting: Setting, refit: Refit) -> Kernel | None:
    """Return the kernel, or None where whitening is faster. `refit` gives the normals that moments would lead to."""
    num_components, size = normals.means.shape
    aligned = isinstance(normals, AlignedEllipsoids)
    # With few components and many columns, forming D² / 2 features costs more than it saves.
    if not aligned and (setting.gaps or size * (30 - 2 * num_components) > 100 * num_components):
        return None
    alive = setting.offsets > 0.1 * IMPOSSIBLE
    centre = lax.stop_gradient(jax.nn.softmax(setting.offsets) @ normals.means)[None]
    expansion = _round if normals.is_round and not setting.gaps else _aligned if aligned else _dense
    natural, features, unpack = expansion(normals, normals.means - centre, setting)

    def block(x: Array) -> tuple[Array, Callable[[Posterior], Array]]:
        # Fused into the features, the transposition would keep their loop from being vectorized.
        table = features(written_out((x - centre).T) if aligned else (x - centre).T)
        return natural @ table, lambda posterior: posterior.sum(table)

    def finish(sums: Array) -> tuple[Statistics, Array]:
        counts = sums[:, 0]
        first, second = unpack(ratio_or(sums, counts[:, None], 0))
        moments = Moments(first + centre, second - normals.square(first))
        refitted = refit(*lax.stop_gradient((counts, moments)))
        fine = _cancellation(refitted, centre) < cancellation_limit(sums.dtype)
        return Statistics(counts, moments), (fine | (counts <= smallest_count(sums.dtype))).all()

    cancellation = jnp.where(alive, _cancellation(normals, centre), 0)
    width = num_components + natural.shape[1]
    return Kernel(block if setting.gaps else Linear(block, natural, centre, features), finish, width, cancellation)


def _cancellation(normals: Ellipsoids, centre: Array) -> Array:
    terms = normals.precisions * ((normals.means - centre) ** 2 + normals.variances)
    # A variance that has cancelled to below zero must not pass.
    return jnp.linalg.norm(lax.stop_gradient(jnp.where(normals.variances > 0, terms, jnp.inf)), axis=1)


Expansion = tuple[Array, Callable[[Array], Array], Callable[[Array], tuple[Array, Array]]]


def _dense(normals: Ellipsoids, means: Array, setting: Setting) -> Expansion:
    """The features are the upper triangle of u uᵀ, where u = (1, x)."""
    size = means.shape[1]
    rows, columns = np.triu_indices(size + 1)
    lifted = jnp.concatenate([-normals.to_white(means[:, :, None]), normals.inverses], axis=2)
    natural = (lifted.mT @ lifted)[:, rows, columns] * np.where(rows == columns, -0.5, -1).astype(means.dtype)[None]
    natural = natural.at[:, 0].add(setting.offsets - normals.half_log_det - 0.5 * size * LOG_2PI)
    places = np.zeros((size + 1, size + 1), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))

    def features(x: Array) -> Array:
        lifted = with_ones(x)
        return lifted[rows] * lifted[columns]

    return natural, features, lambda averages: (averages[:, 1 : size + 1], averages[:, places[1:, 1:]])


def _round(normals: Ellipsoids, means: Array, setting: Setting) -> Expansion:
    """The features are 1, x and ‖x‖². The columns share the spread evenly, since only its total counts."""
    size = means.shape[1]
    natural, _, _ = _aligned(normals, means, setting)

    def features(x: Array) -> Array:
        return jnp.concatenate([jnp.ones_like(x[:1]), x, (x * x).sum(0, keepdims=True)])

    def unpack(averages: Array) -> tuple[Array, Array]:
        first = averages[:, 1:-1]
        return first, first**2 + (averages[:, -1:] - (first**2).sum(1, keepdims=True)) / size

    return natural[:, : size + 2], features, unpack


def _aligned(normals: Ellipsoids, means: Array, setting: Setting) -> Expansion:
    """The features are 1, x, x², and a mark for each missing entry if there are any."""
    size = means.shape[1]
    constants = -0.5 * (normals.precisions * means**2 + LOG_2PI) - jnp.log(normals.roots)
    parts = [
        (setting.offsets + constants.sum(1))[:, None],
        normals.precisions * means,
        -0.5 * normals.precisions,
    ]

    def features(x: Array) -> Array:
        if not setting.gaps:
            return jnp.concatenate([jnp.ones_like(x[:1]), x, x * x])
        missing = jnp.isnan(x)
        x = jnp.where(missing, 0, x)
        return jnp.concatenate([jnp.ones_like(x[:1]), x, x * x, missing.astype(x.dtype)])

    def unpack(averages: Array) -> tuple[Array, Array]:
        first, second, missing = jnp.split(averages[:, 1:], [size, 2 * size], axis=1)
        if not setting.gaps:
            return first, second
        return first + missing * means, second + missing * (means**2 + normals.variances)

    return jnp.concatenate([*parts, -constants] if setting.gaps else parts, axis=1), features, unpack
