"""From the data and what the user says about it to rows on the device."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxem import extents, sequences, trees
from jaxem.annotations import checked_labels, is_always_grouped, refuse_meaningless
from jaxem.arrays import (
    arithmetic_dtype,
    as_array,
    as_arrays,
    check_narrowing,
    converted,
    count_rows,
    shaped,
    to_device,
)
from jaxem.groups import number_groups
from jaxem.latents.discrete import Discrete
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.padding import Padding, can_pad, padded
from jaxem.placement import Placement
from jaxem.rows import Rows
from jaxem.scale import files, spreading, streamed
from jaxem.scale.sharded import Sharded, everywhere, find_shards
from jaxem.scale.stream import Stream, refuse_beside_stream
from jaxem.trees import PyTree


def as_rows(
    model: Model,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    posterior: Any = None,
    devices: Any = None,
    pad: bool = False,
) -> Placement:
    """Check the shapes and types of the user's arrays, and put them on the devices.

    Sequences go into lanes. If `pad` allows it, independent rows are rounded up to a length that others share.
    """
    latent = model.latent
    refuse_meaningless(model, labels=labels, lengths=lengths, groups=groups)
    grouped = groups is not None or is_always_grouped(model)
    shards = find_shards(data, devices)
    placed = None
    if isinstance(data, Stream):
        refuse_beside_stream(weights=weights, labels=labels, lengths=lengths, groups=groups)
        placed = streamed.open_stream(model, data, shards)
    # A table of posteriors has no room for the padding between groups.
    elif streamed.can_open() and files.is_large_file(data) and not (grouped and posterior is not None):
        placed = _from_file(model, shards, data, *everywhere((weights, labels, lengths, groups)))
    if placed is not None:
        return placed._replace(rows=_with_posterior(placed.rows, posterior, latent.num_values))
    if isinstance(latent, Sequential):
        return _in_lanes(model, latent, shards, data, *everywhere((weights, labels, lengths)))

    data, dtype, flat = _prepared(model, data, weights)
    size = count_rows(data)
    rows = Rows(data, labels=checked_labels(model, labels, size), dtype=dtype)
    if grouped:
        rows = _grouped(rows, *everywhere((groups, weights)))
    elif weights is not None:
        rows = dataclasses.replace(rows, weights=converted(shaped(weights, "weights", (size,)), dtype))  # type: ignore[arg-type]
    if pad and shards is None and not grouped and can_pad(rows):
        # Without a form, a row of a real latent may take any amount of work.
        cheap = model.form is not None or isinstance(latent, Discrete)
        rows = padded(rows, rows.num_columns * (latent.num_values if cheap else 1 << 12))
        return Placement(_placed(rows, None), padding=Padding(size), flat=flat)
    rows = spreading.deal_groups(rows, shards) or _placed(rows, shards)
    return Placement(_with_posterior(rows, posterior, latent.num_values), flat=flat)


def _from_file(
    model: Model, shards: Sharded | None, data: Any, weights: Any, labels: Any, lengths: Any, groups: Any
) -> Placement | None:
    """Stream memory-mapped arrays, if they can be cut."""
    if trees.is_traced((weights, labels, lengths, groups)):
        return None
    if isinstance(model.latent, Sequential):
        extent = extents.measure(data, lengths, any_tree=model.form is None)[1]
        stream = files.between_sequences(data, weights, labels, extent)
    elif groups is not None:
        stream = files.between_groups(data, weights, labels, groups)
    else:
        stream = files.between_rows(data, weights, labels)
    if stream is None:
        return None
    placed = streamed.open_stream(model, stream, shards)
    # Answers are held as the file is, and not end to end.
    return placed if placed.packing is None else placed._replace(packing=placed.packing._replace(extent=extent))


def _prepared(model: Model, data: Any, weights: Any) -> tuple[PyTree, np.dtype, bool]:
    """Return the data in the shape and the types that the model takes, the type of the arithmetic, and `flat`."""
    named, data = trees.by_path(data, is_leaf=trees.is_numbers), as_arrays(data)
    arrays = jax.tree.leaves(data)
    dtype = arithmetic_dtype(arrays)
    kept = None if weights is None or trees.is_traced(weights) else weights
    for (path, leaf), array in zip(named.items(), arrays, strict=True):
        if isinstance(array, np.ndarray) and array.ndim and array.size and dtype == np.float32:
            check_narrowing(array, trees.name("data", path), getattr(leaf, "columns", None), kept)
    flat = getattr(data, "ndim", None) == 1
    data = data if model.prepare is None else model.prepare(data)
    count_rows(data)
    return jax.tree.map(lambda leaf: converted(leaf, dtype, keep_integers=model.prepare is None), data), dtype, flat


def _placed(rows: Rows, shards: Sharded | None) -> Rows:
    """Put the rows on the device, or spread them. Those that a latent ties together are read whole, and unpadded."""
    rows = rows if rows.lanes else dataclasses.replace(rows, units=_opaque(rows.units, rows))
    if shards is None:
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), rows)
    put = functools.partial(shards.put, pad=rows.units is None)
    data, labels = jax.tree.map(put, (rows.data, rows.labels))
    weights = None if rows.weights is None else put(rows.weights, blank=True)
    rows, layout = rows.with_columns((data, weights, labels, None, None)), dataclasses.replace(shards, size=rows.size)
    return dataclasses.replace(rows, layout=layout)


def _with_posterior(rows: Rows, posterior: Any, num_values: int) -> Rows:
    if posterior is None:
        return rows
    posterior = shaped(posterior, "posterior", (rows.size, num_values))
    return dataclasses.replace(rows, posterior=to_device(posterior[..., None], np.dtype(rows.dtype)))


def _grouped(rows: Rows, groups: Any, weights: Any) -> Rows:
    """Tie rows together. Without `groups`, each row is one."""
    units = number_groups(np.arange(rows.size) if groups is None else groups, rows.size, np.dtype(rows.dtype))
    if weights is None:
        return dataclasses.replace(rows, units=units)
    weights, count = as_array(weights, "weights"), len(units.weights)
    if weights.shape == (count,) and (groups is None or count != rows.size):
        own = to_device(weights, np.dtype(rows.dtype))
        weights = own[units.owners]
    else:
        weights = to_device(shaped(weights, "weights", (rows.size,)), np.dtype(rows.dtype))
        own = (_opaque(units, rows).total(weights) > 0).astype(rows.dtype)
    return dataclasses.replace(rows, weights=weights, units=dataclasses.replace(units, weights=own))


def _opaque(units: Any, rows: Rows) -> Any:
    """Hide groups from the compiler of a traced program, which would spend minutes folding sums of large constants."""
    return jax.lax.optimization_barrier(units) if units and trees.is_traced(rows.data) else units


def _in_lanes(
    model: Model, latent: Sequential, shards: Sharded | None, data: Any, weights: Any, labels: Any, lengths: Any
) -> Placement:
    data, extent = extents.joined(data, lengths, any_tree=model.form is None)
    count = len(extent.lengths)
    weights = np.ones(count) if weights is None else shaped(weights, "weights", (count,), "the sequences")
    tame = not trees.is_traced(weights) and bool(np.all(weights))
    kept = None if tame or trees.is_traced((weights, extent.lengths)) else np.repeat(weights, extent.lengths)
    data, dtype, flat = _prepared(model, data, kept)
    weights, costs = weights.astype(dtype), latent.lane_costs(data)
    labels = None if labels is None else checked_labels(model, extent.join(labels, "labels"), extent.size)
    rows = Rows(extent.with_lags(data, latent.lags, dtype), None, labels, tame=tame, dtype=dtype)
    if shards is not None and spreading.can_deal(extent.lengths, shards):
        return Placement(*spreading.deal_sequences(rows, weights, extent, costs, shards), flat=flat)
    packing = sequences.pack(extent, *costs)
    if shards is not None and spreading.can_deal_lanes(packing, latent, shards):
        return Placement(*spreading.deal_lanes(rows, weights, packing, shards), flat=flat)
    # Lanes that are bound to the data's device could not join rows on others.
    lay_out = packing.lay_out_in_place if shards is None else packing.lay_out
    (data, labels), weights, lanes, units = lay_out((rows.data, labels), weights)
    rows = dataclasses.replace(rows, data=data, weights=weights, labels=labels, lanes=lanes, units=units)
    return Placement(_placed(rows, shards), packing, flat=flat)
