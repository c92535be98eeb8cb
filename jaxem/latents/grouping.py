"""Sums of rows by group, in the way that suits the platform."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_TILE = 64
# With more groups, sorting the rows costs an accelerator less than a product with all of them.
_FEW_GROUPS = 128


def group_sums(groups: Array, values: Array, num_groups: int) -> Array:
    """Return the sums, (K, F), of the rows of values (B, F) in each group. Group -1 is none."""
    # On an accelerator a scatter is slow, and adds in an order that changes from run to run.
    if jax.default_backend() != "cpu":
        many = num_groups > _FEW_GROUPS and len(groups) > _TILE * num_groups
        return _by_product(*(_in_tiles(groups, values, num_groups) if many else (groups, values)), num_groups)
    # On a CPU it is slower than a product only for few groups of long rows.
    if num_groups <= 16 and values.shape[1] >= 64:
        return _by_product(groups, values, num_groups)
    # A scatter adds one term at a time, so a long one would drift unless it kept several sums a group.
    ways = 1 << (len(groups) // max(4096, 64 * num_groups) // 2).bit_length()
    bins = groups * ways + (jnp.arange(len(groups), dtype=groups.dtype) & (ways - 1))
    return jax.ops.segment_sum(values, bins, num_groups * ways).reshape(num_groups, ways, values.shape[1]).sum(1)


def _by_product(groups: Array, values: Array, num_groups: int) -> Array:
    return (groups[None] == jnp.arange(num_groups)[:, None]).astype(values.dtype) @ values


def _in_tiles(groups: Array, values: Array, num_groups: int) -> tuple[Array, Array]:
    """Sum each group's rows a tile at a time, and return the groups and the sums of the tiles, which are far fewer."""
    ranked, order = lax.sort_key_val(groups, jnp.arange(len(groups), dtype=jnp.int32))
    bounds = jnp.searchsorted(ranked, jnp.arange(num_groups + 1, dtype=groups.dtype), method="scan_unrolled")
    # Rounding down, and adding a tile for each group, leaves each enough.
    firsts = bounds[:-1] // _TILE + jnp.arange(num_groups)
    tiles = jnp.arange(len(groups) // _TILE + num_groups)
    owners = jnp.maximum(jnp.searchsorted(firsts, tiles, side="right", method="compare_all") - 1, 0)
    places = (bounds[owners] + _TILE * (tiles - firsts[owners]))[:, None] + jnp.arange(_TILE)[None]
    inside = (places >= bounds[owners, None]) & (places < bounds[owners + 1, None])
    members = values[order[jnp.clip(places, 0, len(groups) - 1)]]
    return owners, jnp.where(inside[:, :, None], members, 0).sum(1)
