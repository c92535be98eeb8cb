"""From the data and what the user says about it to rows on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem import sequences, trees
from jaxem.arrays import HostOrDevice, arithmetic_dtype, as_array, check_narrowing, count_rows, to_device
from jaxem.latents.discrete import Discrete, Enumerated
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.rows import Rows, outcomes, with_outcomes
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
) -> tuple[Rows, Packing | None]:
    """Check the shapes and types of the user's arrays, and put them on the device. Sequences go into lanes."""
    latent = model.latent
    if labels is not None and not isinstance(latent, Enumerated):
        raise ValueError("labels has no meaning here: this model's latent is not discrete.")
    if isinstance(latent, Sequential):
        if groups is not None:
            raise ValueError("groups has no meaning for a sequence model. Mark the sequences with lengths.")
        return _in_lanes(model, latent, data, weights, labels, lengths)
    if lengths is not None:
        raise ValueError("lengths has no meaning here: this model's rows are not the steps of sequences.")

    data, dtype = _prepared(model, data, weights)
    size = count_rows(data)
    rows = Rows(_data_to_device(model, data, dtype), dtype=dtype)
    if labels is not None:
        rows = dataclasses.replace(rows, labels=jax.device_put(_as_labels(labels, size, latent.num_values)))
    if posterior is not None:
        posterior = _shaped(posterior, "posterior", (size, latent.num_values))
        rows = dataclasses.replace(rows, posterior=to_device(posterior[..., None], dtype))
    if groups is not None or (isinstance(latent, Discrete) and latent.log_latent is not None):
        return _grouped(rows, groups, weights), None
    if weights is not None:
        rows = dataclasses.replace(rows, weights=to_device(_shaped(weights, "weights", (size,)), dtype))
    return rows, None


def _prepared(model: Model, data: Any, weights: Any) -> tuple[PyTree, np.dtype]:
    named = trees.by_path(data, is_leaf=trees.is_numbers)
    arrays = [as_array(leaf, trees.name("data", path)) for path, leaf in named.items()]
    if not arrays:
        raise ValueError("data has no rows: it holds no array.")
    dtype = arithmetic_dtype(arrays)
    kept = None if weights is None or trees.is_traced(weights) else weights
    for (path, leaf), array in zip(named.items(), arrays, strict=True):
        if isinstance(array, np.ndarray) and array.ndim and array.size and dtype == np.float32:
            check_narrowing(array, trees.name("data", path), getattr(leaf, "columns", None), kept)
    data = jax.tree.unflatten(jax.tree.structure(data, is_leaf=trees.is_numbers), arrays)
    return data if model.prepare is None else model.prepare(data), dtype


def _data_to_device(model: Model, data: PyTree, dtype: np.dtype) -> PyTree:
    return jax.tree.map(lambda leaf: to_device(leaf, dtype, keep_integers=model.prepare is None), data)


def _grouped(rows: Rows, groups: Any, weights: Any) -> Rows:
    """Tie rows together. Without `groups`, each row is one."""
    units = number_groups(np.arange(rows.size) if groups is None else groups, rows.size, np.dtype(rows.dtype))
    if trees.is_traced(rows.data):
        # XLA would spend minutes folding sums of large constants.
        units = jax.lax.optimization_barrier(units)
    if weights is None:
        return dataclasses.replace(rows, units=units)
    weights, count = as_array(weights, "weights"), len(units.weights)
    if weights.shape == (count,) and (groups is None or count != rows.size):
        own = to_device(weights, np.dtype(rows.dtype))
        weights = own[units.owners]
    else:
        weights = to_device(_shaped(weights, "weights", (rows.size,)), np.dtype(rows.dtype))
        own = (units.total(weights) > 0).astype(rows.dtype)
    return dataclasses.replace(rows, weights=weights, units=dataclasses.replace(units, weights=own))


def _in_lanes(
    model: Model, latent: Sequential, data: Any, weights: Any, labels: Any, lengths: Any
) -> tuple[Rows, Packing]:
    data, extent = sequences.measure(data, lengths)
    count = len(extent.lengths)
    weights = np.ones(count) if weights is None else _shaped(weights, "weights", (count,), "the sequences")
    tame = not trees.is_traced(weights) and bool(np.all(weights))
    kept = None if tame or trees.is_traced((weights, extent.lengths)) else np.repeat(weights, extent.lengths)
    data, dtype = _prepared(model, data, kept)
    count_rows(data)
    packing = sequences.pack(extent, *latent.lane_costs(data))
    sources, weights, lanes, units = (packing.on_device() if trees.is_traced(data) else packing).arrange(weights.astype(dtype))
    if labels is not None:
        labels = _as_labels(extent.join(labels, "labels"), extent.size, model.latent.num_values)
    if latent.lags:
        data = with_outcomes(data, extent.windows(outcomes(data), latent.lags))
    data, labels = sequences.pick((data, labels), sources)
    weights, labels, lanes, units = jax.device_put((weights, labels, lanes, units))
    data = _data_to_device(model, data, dtype)
    return Rows(data, weights, labels, lanes=lanes, units=units, tame=tame, dtype=dtype), packing


def _shaped(value: Any, argument: str, shape: tuple[int, ...], like: str = "the rows of data") -> HostOrDevice:
    array = as_array(value, argument)
    if array.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, to match {like}, but has {array.shape}.")
    return array


def _as_labels(value: Any, size: int, num_values: int) -> HostOrDevice:
    labels = _shaped(value, "labels", (size,))
    if trees.is_traced(labels):
        return jnp.nan_to_num(labels, nan=-1).astype(jnp.int32)
    known = np.nan_to_num(np.asarray(labels, np.float64), nan=-1)
    wrong = (known != np.round(known)) | (known < -1) | (known >= num_values)
    if wrong.any():
        row = np.argmax(wrong)
        raise ValueError(
            f"labels must be integers from 0 to {num_values - 1}, or -1 where unknown, "
            f"but row {row} has {known[row]:g}."
        )
    return known.astype(np.int32)
