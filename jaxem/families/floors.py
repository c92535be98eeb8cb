"""The variance floor: small beside the tightest cluster, whatever the units and however far apart clusters lie."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def variance_floor(sample: Array, means: Array, variances: Array, num_components: int) -> Array:
    """Return a floor, (D,), from a sample of rows (M, D) and the moments of all of them.

    It is about 1e-6 (1e-12 in float64) times the squared width of a cluster. Only distinct values count,
    so repeated rows do not change it.
    """
    # Sorting is slow, and eight rows a cluster are enough.
    sample = sample[:: min(4, max(len(sample) // (8 * num_components), 1))]
    widths = _peak_widths(sample, num_components)
    local = 8 * _neighbour_scales(sample, variances, num_components)
    widths = jnp.where(local > 0, jnp.minimum(widths, local), widths)
    # A column can look constant in the sample, or be so.
    fallback = jnp.where(variances > 0, variances, jnp.where(means != 0, means**2, 1))
    limits = jnp.finfo(sample.dtype)
    # The rounding of a covariance grows with its size.
    share = 0.04 * float(limits.eps) ** (2 / 3) * max(sample.shape[1] / 8, 1) ** 0.5
    floor = share * jnp.where(widths > 0, widths**2, fallback)
    return jnp.maximum(floor, 64 * limits.tiny)


def _neighbour_scales(sample: Array, variances: Array, num_components: int) -> Array:
    """Return each column's deviation within clusters, judged from nearest neighbours; zero if they agree in it.

    Many tight clusters in many columns can look smooth in every single one.
    """
    size, num_columns = sample.shape
    queries = sample[:: size // 16]
    offsets = lax.stop_gradient(sample.T[None] - queries[:, :, None])
    distances = jnp.nanmean(offsets**2 / lax.stop_gradient(jnp.where(variances > 0, variances, 1))[None, :, None], 1)
    distances = jnp.where(distances > 0, distances, jnp.inf)
    nearest = distances.min(1)
    # The nearer half leaves out the rows whose cluster has no other in the sample.
    kept = jnp.isfinite(nearest) & ((nearest[None] < nearest[:, None]).sum(1) < len(queries) // 2)
    gaps = jnp.abs(jnp.nan_to_num(queries) - jnp.nan_to_num(sample[distances.argmin(1)]))
    seen = kept[:, None] & ~jnp.isnan(queries + sample[distances.argmin(1)]) & (gaps > 0)
    # In few columns a neighbour is much nearer than a deviation.
    crowding = (size / num_components) ** (1 / num_columns)
    return crowding * jnp.where(seen, gaps, 0).sum(0) / jnp.maximum(seen.sum(0), 1)


def _peak_widths(sample: Array, num_components: int) -> Array:
    """Return for each column the longest run of sorted values that is about as dense as the densest."""
    size = len(sample)
    values = jnp.sort(jnp.where(jnp.isnan(sample), jnp.inf, sample).T, axis=1, stable=False)
    repeated = values == jnp.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)
    places = jnp.where(repeated, size, jnp.cumsum(~repeated, axis=1) - 1)
    values = jnp.full_like(values, jnp.inf).at[jnp.arange(len(values))[:, None], places].set(values, mode="drop")
    count = jnp.isfinite(values).sum(1)[:, None]

    # Runs of 2, 4, 8, ... gaps: no longer than half the values, and very short only if the clusters must be.
    powers = 2 ** np.arange(1, size.bit_length() - 1)[None]
    lengths = jnp.clip(
        powers, jnp.clip(count // (2 * num_components), 1, min(8, size // 32)), jnp.maximum(count // 2, 1)
    )
    ends = jnp.arange(size)[None, None] + lengths[:, :, None]
    finite = jnp.where(jnp.isfinite(values), values, 0)[:, None]
    spans = jnp.take_along_axis(finite, ends, axis=2, mode="clip") - finite
    spans = jnp.where(ends < count[:, :, None], spans, jnp.inf).min(2)

    gaps = lengths.astype(sample.dtype)
    densities = gaps / lax.stop_gradient(spans)
    # Among hundreds of short runs, one is several times too dense by chance.
    surely = (densities * 0.6 * gaps / (gaps + 48)).max(1, keepdims=True)
    return jnp.where((densities >= surely) & jnp.isfinite(spans), spans, 0).max(1)
