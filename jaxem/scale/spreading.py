"""Putting whole sequences or groups on each device, or else whole lanes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxem import trees
from jaxem.extents import Extent
from jaxem.groups import end_to_end
from jaxem.indexing import is_readable, pick, stood_in
from jaxem.latents.latent import Sequential
from jaxem.rows import FEW_ROWS, Rows, Tally
from jaxem.scale.division import Division
from jaxem.scale.sharded import Sharded
from jaxem.sequences import Packing, into_lanes
from jaxem.units import Home

# If one unit has more of the rows than this, it is faster to share it out.
_LARGEST_SHARE = 0.75


def can_deal(lengths: Any, shards: Sharded | None) -> bool:
    """Tell whether each device is to get whole units. Few rows stay together, since a start takes them as they lie."""
    if shards is None or shards.count == 1 or trees.is_traced(lengths):
        return False
    return lengths.sum() > FEW_ROWS and lengths.max() <= _LARGEST_SHARE * lengths.sum()


def deal_sequences(
    rows: Rows, weights: Any, extent: Extent, costs: tuple[int, float], shards: Sharded
) -> tuple[Rows, Packing]:
    """Spread sequences that lie end to end, with one weight for each."""
    division = Division.of_sequences(extent, costs, shards.count)
    assert division.packing is not None
    return _dealt(rows, weights, division, None, shards), division.packing


def can_deal_lanes(packing: Packing, latent: Sequential, shards: Sharded) -> bool:
    """Tell whether each device is to get some of the lanes."""
    enough = packing.extent.size > FEW_ROWS and 1 < shards.count <= packing.shape[1]
    return enough and packing.is_in_order and (latent.spreads or not packing.cut)


def deal_lanes(rows: Rows, weights: Any, packing: Packing, shards: Sharded) -> tuple[Rows, Packing]:
    """Spread sequences that cannot be dealt whole, since one is too long or their lengths are traced."""
    # Without spare lanes, the shards of data that is already spread nearly match the parts.
    length = packing.shape[0]
    packing = packing._replace(shape=(length, -(-packing.extent.size // (length * shards.count))))
    arranged = packing.on_device() if trees.is_traced(rows.data) else packing
    sources, weights, lanes, units = arranged.arrange(weights, shards.count)
    real = shards.put(units.owners < len(units.weights) - 1)
    # Any unit may have rows in any shard.
    members = np.tile(np.arange(len(units.weights), dtype=np.int32), shards.count)
    home = Home(np.zeros(shards.count, np.int32), members, None)
    units = dataclasses.replace(units, weights=pick(units.weights, members), home=home)

    def moved(leaf: Any) -> Array:
        if is_readable((leaf, sources)):
            return _moved(shards, sources, leaf)
        return _transposed(shards, packing.shape, leaf, real)

    data, labels = jax.tree.map(moved, (rows.data, rows.labels))
    weights, lanes, units = jax.tree.map(shards.put, (weights, lanes, units))
    layout = dataclasses.replace(shards, size=len(sources), intact=True)
    rows = dataclasses.replace(rows, data=data, weights=weights, labels=labels, lanes=lanes, units=units, layout=layout)
    return rows, packing


def deal_groups(rows: Rows, shards: Sharded | None) -> Rows | None:
    """Spread rows that are in groups, if each device is to get whole ones."""
    if shards is None or rows.units is None or trees.is_traced(rows.units.owners):
        return None
    members, lengths = end_to_end(np.asarray(rows.units.owners))
    if not can_deal(lengths, shards):
        return None
    division, weighted = Division.of_groups(lengths, members, shards.count), rows.weights is not None
    order = np.arange(rows.size) if rows.units.order is None else np.asarray(rows.units.order)
    shards = dataclasses.replace(shards, tally=Tally(rows.size, len(members), weighted))
    return _dealt(dataclasses.replace(rows, tame=not weighted), rows.units.weights, division, order, shards)


def _dealt(rows: Rows, weights: Any, division: Division, order: np.ndarray | None, shards: Sharded) -> Rows:
    def arrange(index: int) -> tuple[Any, ...]:
        (start, stop), members = division.span(index), division.members[division.units(index)]
        sources = np.arange(start, stop) if order is None else order[start:stop]
        picks, real, lanes, units = division.arrange(index, np.ones(len(members), bool), sources)
        # Spare units repeat the others, so that their weights come from the same shard.
        picked = sources[picks], np.resize(members, division.capacity), index * division.capacity + units.owners
        return picked, (real, lanes, units)

    (sources, members, owners), ties = jax.tree.map(
        lambda *leaves: np.concatenate(leaves), *map(arrange, range(shards.count))
    )
    ties = jax.tree.map(shards.put, ties)
    # XLA would spend minutes folding sums of large constants.
    real, lanes, units = lax.optimization_barrier(ties) if trees.is_traced(rows.data) else ties
    units = dataclasses.replace(units, weights=jnp.where(units.weights, _moved(shards, members, weights), 0))
    data, own, labels = jax.tree.map(functools.partial(_moved, shards, sources), rows.columns[:3])
    own = jnp.where(real, _moved(shards, owners, units.weights) if own is None else own, 0)
    layout = dataclasses.replace(shards, size=len(sources), intact=True)
    return dataclasses.replace(rows, data=data, weights=own, labels=labels, lanes=lanes, units=units, layout=layout)


def _moved(shards: Sharded, sources: np.ndarray, leaf: Any) -> Array:
    """Spread the rows at `sources`. None leaves its device if the shards already hold whole units."""
    if is_readable(leaf):
        return shards.put(np.asarray(leaf)[sources])
    owners, places = np.divmod(sources.astype(np.int32).reshape(shards.count, -1), max(len(leaf) // shards.count, 1))
    stays = len(leaf) % shards.count == 0 and bool((owners == np.arange(shards.count)[:, None]).all())
    return _take(shards, stays, leaf, shards.put(places if stays else sources))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _transposed(shards: Sharded, shape: tuple[int, int], leaf: Array, real: Array) -> Array:
    """Put rows into lanes that have them in order. Unlike a gather, it moves only those at the shards' borders."""
    spec, widths = PartitionSpec(shards.axes), [(0, len(real) - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
    lanes = into_lanes(shards.constrained(jnp.pad(leaf, widths), spec), shape)
    return shards.constrained(stood_in(real, lanes, jnp.argmax(real)), spec)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take(shards: Sharded, within_shards: bool, leaf: Array, places: Array) -> Array:
    spec = PartitionSpec(shards.axes)
    if not within_shards:
        return shards.constrained(leaf[places], spec)
    parts = shards.constrained((leaf.reshape(shards.count, -1, *leaf.shape[1:]), places), spec)
    return shards.constrained(lax.collapse(jax.vmap(lambda part, own: part[own])(*parts), 0, 2), spec)
