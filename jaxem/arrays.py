"""Turning one array as people hold it into numbers, and refusing what cannot be."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.trees import PyTree

HostOrDevice = np.ndarray | Array

_ROWS_EXAMINED = 1024
_USE_64_BITS = "or turn on 64-bit mode with jax.config.update('jax_enable_x64', True)"


def as_array(value: Any, argument: str) -> HostOrDevice:
    """Return a JAX array as it is, and anything else as a NumPy array of numbers with NaN for missing ones."""
    if isinstance(value, Array):
        array: HostOrDevice = value
    elif trees.is_traced(value):
        array = jnp.asarray(value)
    elif hasattr(value, "columns"):
        columns = [value.iloc[:, j] if hasattr(value, "iloc") else value[c] for j, c in enumerate(value.columns)]
        parts = [as_array(part, f"{argument} column {c!r}") for part, c in zip(columns, value.columns, strict=True)]
        array = np.stack(parts, axis=1) if parts else np.empty((len(value), 0))
    elif hasattr(value, "toarray"):
        array = value.toarray()
    else:
        array = _as_numpy(value, argument)
    if array.dtype != bool and not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        found = "text" if array.dtype.kind in "SUT" else f"values of type {array.dtype}"
        raise ValueError(f"{argument} must hold real numbers, but it holds {found}. Convert it or leave it out.")
    return array


def as_arrays(data: Any) -> PyTree:
    """Return the data with an array at every leaf."""
    named = trees.by_path(data, is_leaf=trees.is_numbers)
    if not named:
        raise ValueError("data has no rows: it holds no array.")
    arrays = [as_array(leaf, trees.name("data", path)) for path, leaf in named.items()]
    return jax.tree.unflatten(jax.tree.structure(data, is_leaf=trees.is_numbers), arrays)


def _as_numpy(value: Any, argument: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} is ragged: its rows must all have the same length.") from error
    if array.dtype == object:
        if hasattr(value, "isna"):
            array = np.where(np.asarray(value.isna()), np.nan, array)
        # NumPy would read the text "1.5" as a number.
        text = next((entry for entry in array.flat if isinstance(entry, str | bytes)), None)
        if text is not None:
            raise ValueError(f"{argument} holds text, such as {text!r}. Convert it to numbers or leave it out.")
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{argument} must hold real numbers: {error}") from error
    return np.where(value.mask, np.nan, array) if np.ma.is_masked(value) else array


def arithmetic_dtype(arrays: list[HostOrDevice]) -> np.dtype:
    """Return float64 if JAX allows it and the data is not all narrower, and otherwise float32."""
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    narrow = floats and all(dtype.itemsize < 8 for dtype in floats)
    return np.dtype(np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64))


def count_rows(data: PyTree) -> int:
    """Return the common length of the arrays, and refuse empty ones."""
    if not jax.tree.leaves(data):
        raise ValueError("data has no rows: it holds no array.")
    shapes = {trees.name("data", path): leaf.shape for path, leaf in trees.by_path(data).items()}
    for argument, shape in shapes.items():
        if not shape:
            raise ValueError(f"{argument} is a scalar, but must have observations on axis 0.")
        if 0 in shape:
            raise ValueError(f"{argument} is empty: with shape {shape} it has no {'columns' if shape[0] else 'rows'}.")
    sizes = {shape[0] for shape in shapes.values()}
    if len(sizes) > 1:
        raise ValueError(f"data must have the same number of rows in every array, but the shapes are {shapes}.")
    return sizes.pop()


def shaped(value: Any, argument: str, shape: tuple[int, ...], like: str = "the rows of data") -> HostOrDevice:
    """Return an array, and refuse any other shape."""
    array = as_array(value, argument)
    if array.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, to match {like}, but has {array.shape}.")
    return array


def as_labels(value: Any, size: int, num_values: int) -> HostOrDevice:
    """Return one integer a row, and refuse those that are not a value of the latent."""
    labels = shaped(value, "labels", (size,))
    if trees.is_traced(labels):
        return jnp.nan_to_num(labels, nan=-1).astype(jnp.int32)
    # Labels that several processes share stay where they are.
    xp: Any = jnp if isinstance(labels, Array) and not labels.is_fully_addressable else np
    known = xp.nan_to_num(xp.asarray(labels, float), nan=-1)
    wrong = (known != xp.round(known)) | (known < -1) | (known >= num_values)
    if wrong.any():
        row = int(xp.argmax(wrong))
        raise ValueError(
            f"labels must be integers from 0 to {num_values - 1}, or -1 where unknown, "
            f"but row {row} has {float(known[row]):g}."
        )
    return known.astype(np.int32)


def device_dtype(array: HostOrDevice, dtype: np.dtype, keep_integers: bool) -> np.dtype:
    """Return `dtype`, unless the array holds integers to be kept."""
    if keep_integers and array.dtype == bool:
        dtype = array.dtype
    elif keep_integers and jnp.issubdtype(array.dtype, jnp.integer):
        # Narrow integers would wrap in the user's arithmetic, and wide ones when JAX cuts them down.
        wanted: np.dtype = np.dtype(np.int32 if dtype == np.float32 else np.int64)
        limits = np.iinfo(wanted)
        unchecked = isinstance(array, Array) or np.can_cast(array.dtype, wanted)
        if unchecked or limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            dtype = wanted
    return dtype


def converted(array: HostOrDevice, dtype: np.dtype, keep_integers: bool = False) -> HostOrDevice:
    """Return the array in its `device_dtype`, where it is."""
    dtype = device_dtype(array, dtype, keep_integers)
    with np.errstate(over="ignore"):
        return array if array.dtype == dtype else array.astype(dtype)


def to_device(array: HostOrDevice, dtype: np.dtype, keep_integers: bool = False) -> Array:
    """Return the array on the device, as `dtype` unless it holds integers to be kept."""
    array = converted(array, dtype, keep_integers)
    return array if isinstance(array, Array) else jax.device_put(array)


def check_narrowing(array: np.ndarray, argument: str, names: Any, weights: Any) -> None:
    """Refuse a column whose values float32 would round together."""
    if np.can_cast(array.dtype, np.float32):
        return
    rows = np.flatnonzero(np.asarray(weights) != 0) if np.shape(weights) == array.shape[:1] else range(len(array))
    if not len(rows):
        return
    sample = array[np.asarray(rows[:: -(-len(rows) // _ROWS_EXAMINED)])]
    sample = np.sort(sample.reshape(len(sample), -1).astype(np.float64), axis=0)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(sample.astype(np.float32) - sample), nan=0, posinf=np.inf).max(0)
        # Most columns pass at a glance: no two of their values are as close as the error.
        gaps = np.diff(sample, axis=0)
        suspects = np.flatnonzero(((gaps > 0) & (gaps < 4 * errors[None])).sum(0) * 4 > (gaps > 0).sum(0))
    for column in suspects:
        values = np.unique(sample[np.isfinite(sample[:, column]), column])
        # A sixteenth of the values shows the spread within a cluster, however far apart clusters lie.
        window = max(len(values) // 16, 1)
        with np.errstate(all="ignore"):
            rounding = np.median(np.abs(values.astype(np.float32) - values))
        if len(values) > 1 and 8 * rounding > np.median(values[window:] - values[:-window]):
            label = column if names is None else repr(list(names)[column])
            raise ValueError(
                f"{argument} column {label} varies too little for its size (values near {np.median(values):.6g}): "
                f"float32 would destroy that variation. Subtract an offset or rescale it, {_USE_64_BITS}."
            )
