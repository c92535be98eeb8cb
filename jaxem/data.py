"""From the data and what the user says about it to rows on the device."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxem import sequences, trees
from jaxem.annotations import refuse_meaningless
from jaxem.arrays import (
    arithmetic_dtype,
    as_array,
    as_arrays,
    as_labels,
    check_narrowing,
    converted,
    count_rows,
    shaped,
    to_device,
)
from jaxem.latents.discrete import Discrete
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.padding import Padding, can_pad, padded
from jaxem.rows import Rows, outcomes, with_outcomes
from jaxem.scale import spreading, streamed
from jaxem.scale.sharded import Sharded, everywhere, find_shards
from jaxem.scale.stream import Stream, in_slices, is_large_file
from jaxem.sequences import Packing
from jaxem.trees import PyTree
from jaxem.units import number_groups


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
) -> tuple[Rows, Packing | Padding | None]:
    """Check the shapes and types of the user's arrays, and put them on the devices.

    Sequences go into lanes. If `pad` allows it, independent rows are rounded up to a length that others share.
    """
    latent = model.latent
    refuse_meaningless(model, labels=labels, lengths=lengths, groups=groups)
    grouped = groups is not None or (isinstance(latent, Discrete) and latent.log_latent is not None)
    shards = find_shards(data, devices)
    if isinstance(data, Stream):
        _refuse_beside_stream(weights=weights, labels=labels, lengths=lengths, groups=groups)
        rows, packing = streamed.open_stream(model, data, shards)
        return _with_posterior(rows, posterior, latent.num_values), packing
    if isinstance(latent, Sequential):
        return _in_lanes(model, latent, shards, data, *everywhere((weights, labels, lengths)))
    on_file = streamed.can_open() and is_large_file(data) and not trees.is_traced((weights, labels))
    if on_file and shards is None and not grouped:
        size = count_rows(data)
        weights, labels = (
            None if value is None else shaped(value, name, (size,))
            for name, value in (("weights", weights), ("labels", labels))
        )
        return as_rows(model, in_slices(data, weights, labels), posterior=posterior)

    data, dtype = _prepared(model, data, weights)
    rows, size = Rows(data, dtype=dtype), count_rows(data)
    if labels is not None:
        rows = dataclasses.replace(rows, labels=as_labels(labels, size, latent.num_values))  # type: ignore[arg-type]
    if grouped:
        rows = _grouped(rows, *everywhere((groups, weights)))
    elif weights is not None:
        rows = dataclasses.replace(rows, weights=converted(shaped(weights, "weights", (size,)), dtype))  # type: ignore[arg-type]
    if pad and shards is None and not grouped and can_pad(rows):
        # Without a form, a row of a real latent may take any amount of work.
        cheap = model.form is not None or isinstance(latent, Discrete)
        return _placed(padded(rows, rows.num_columns * (latent.num_values if cheap else 1 << 12)), None), Padding(size)
    rows = spreading.deal_groups(rows, shards) or _placed(rows, shards)
    return _with_posterior(rows, posterior, latent.num_values), None


def _refuse_beside_stream(**beside: Any) -> None:
    for name, value in beside.items():
        if trees.is_traced(value):
            raise ValueError(f"{name} is traced, but a Stream has no derivative in its data or its weights.")
        if value is not None:
            raise ValueError(f"{name} cannot go beside a Stream. Let read(i) return jaxem.Chunk(data, {name}=...).")


def _prepared(model: Model, data: Any, weights: Any) -> tuple[PyTree, np.dtype]:
    """Return the data in the shape and the types that the model takes, and the type of the arithmetic."""
    named, data = trees.by_path(data, is_leaf=trees.is_numbers), as_arrays(data)
    arrays = jax.tree.leaves(data)
    dtype = arithmetic_dtype(arrays)
    kept = None if weights is None or trees.is_traced(weights) else weights
    for (path, leaf), array in zip(named.items(), arrays, strict=True):
        if isinstance(array, np.ndarray) and array.ndim and array.size and dtype == np.float32:
            check_narrowing(array, trees.name("data", path), getattr(leaf, "columns", None), kept)
    data = data if model.prepare is None else model.prepare(data)
    count_rows(data)
    return jax.tree.map(lambda leaf: converted(leaf, dtype, keep_integers=model.prepare is None), data), dtype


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
) -> tuple[Rows, Packing]:
    data, extent = sequences.measure(data, lengths, any_tree=model.form is None)
    count = len(extent.lengths)
    weights = np.ones(count) if weights is None else shaped(weights, "weights", (count,), "the sequences")
    tame = not trees.is_traced(weights) and bool(np.all(weights))
    kept = None if tame or trees.is_traced((weights, extent.lengths)) else np.repeat(weights, extent.lengths)
    data, dtype = _prepared(model, data, kept)
    weights, costs = weights.astype(dtype), latent.lane_costs(data)
    if labels is not None:
        labels = as_labels(extent.join(labels, "labels"), extent.size, getattr(latent, "num_states", latent.num_values))
    if latent.lags:
        windows = extent.windows(outcomes(data), latent.lags)
        data = with_outcomes(data, jax.tree.map(lambda leaf: converted(leaf, dtype), windows))
    if shards is not None and spreading.can_deal(extent.lengths, shards):
        return spreading.deal_sequences(
            Rows(data, None, labels, tame=tame, dtype=dtype), weights, extent, costs, shards
        )
    packing = sequences.pack(extent, *costs)
    sources, weights, lanes, units = (packing.on_device() if trees.is_traced(data) else packing).arrange(weights)
    data, labels = sequences.pick((data, labels), sources)
    return _placed(Rows(data, weights, labels, lanes=lanes, units=units, tame=tame, dtype=dtype), shards), packing
