"""The variance floor: small beside the tightest cluster, whatever the units and however far apart clusters lie."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def variance_floor(sample: Array, means: Array, variances: Array, num_components: int) -> Array:
    """Return a floor, (D,), from a sample of rows (M, D) and the moments of all of them.

    It is 1e-6 (1e-12 in float64) times the squared width of the column's densest peak. Only distinct values count,
    so repeated rows do not change it.
    """
    widths = _peak_widths(sample, num_components)
    # A column can look constant in the sample, or be so.
    fallback = jnp.where(variances > 0, variances, jnp.where(means != 0, means**2, 1))
    limits = jnp.finfo(sample.dtype)
    floor = 0.04 * float(limits.eps) ** (2 / 3) * jnp.where(widths > 0, widths**2, fallback)
    return jnp.maximum(floor, 64 * limits.tiny)


def _peak_widths(sample: Array, num_components: int) -> Array:
    """Return for each column the longest run of sorted values that is about as dense as the densest."""
    size = len(sample)
    values = jnp.sort(jnp.where(jnp.isnan(sample), jnp.inf, sample).T, axis=1, stable=False)
    repeated = values == jnp.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)
    values = jnp.sort(jnp.where(repeated, jnp.inf, values), axis=1, stable=False)
    count = jnp.isfinite(values).sum(1)[:, None]

    # Runs of 2, 4, 8, ... gaps: no longer than half the values, and shorter than 8 only if the clusters must be.
    lengths = 2 ** np.arange(1, size.bit_length() - 1)[None]
    lengths = jnp.clip(lengths, jnp.clip(count // (2 * num_components), 1, 8), jnp.maximum(count // 2, 1))
    ends = jnp.arange(size)[None, None] + lengths[:, :, None]
    finite = jnp.where(jnp.isfinite(values), values, 0)[:, None]
    spans = jnp.take_along_axis(finite, ends, axis=2, mode="clip") - finite
    spans = jnp.where(ends < count[:, :, None], spans, jnp.inf).min(2)

    gaps = lengths.astype(sample.dtype)
    densities = gaps / lax.stop_gradient(spans)
    # Among hundreds of short runs, one is several times too dense by chance.
    surely = (densities * 0.6 * gaps / (gaps + 48)).max(1, keepdims=True)
    return jnp.where((densities >= surely) & jnp.isfinite(spans), spans, 0).max(1)
