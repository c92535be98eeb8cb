"""The ways in which users hold sequences: one alone, end to end, in a list, or in a batch."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxem import trees
from jaxem.arrays import as_array, converted, count_rows
from jaxem.indexing import fetched, is_readable, locate, namespace, only_where, pick, stood_in
from jaxem.rows import outcomes, with_outcomes
from jaxem.trees import PyTree


class Extent(NamedTuple):
    """How the user holds sequences.

    Attributes:
        lengths: (S,).
        size: the number of rows laid end to end. Under traced lengths, a batch keeps its padding.
        kind: "single", "joined", "list" or "batch".
        width: a batch's T.
    """

    lengths: Any
    size: int
    kind: str
    width: int = 0

    @property
    def starts(self) -> Any:
        """The first row of each sequence."""
        if self.width and trees.is_traced(self.lengths):
            return self.width * jnp.arange(len(self.lengths))
        return self.lengths.cumsum() - self.lengths

    def with_lags(self, data: PyTree, lags: int, dtype: np.dtype) -> PyTree:
        """Give each outcome the `lags` before it on a new axis 1, newest first, with NaN before its sequence."""
        if not lags:
            return data
        inside = locate(self.starts, np.arange(self.size))[1][:, None] >= np.arange(lags + 1)[None]

        def windows(leaf: Any) -> Any:
            xp, leaf = namespace(leaf, inside), converted(fetched(leaf), dtype)
            # Unlike a gather, a shift leaves rows in their shards.
            shifted = xp.stack([xp.roll(leaf, back, axis=0) for back in range(lags + 1)], axis=1)
            return xp.where(trees.along_rows(inside, shifted), shifted, np.nan)

        return with_outcomes(data, jax.tree.map(windows, outcomes(data)))

    def join(self, value: PyTree, argument: str) -> PyTree:
        """Lay arrays that are held like the data end to end."""
        if self.kind == "list" and isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
            parts, lengths = _as_sequences(list(value), argument)
            for i, (found, wanted) in enumerate(itertools.zip_longest(lengths, self.lengths, fillvalue=0)):
                if found != wanted:
                    raise ValueError(f"{argument}[{i}] has {found} steps, but data[{i}] has {wanted}.")
            return _concatenated(parts)
        arrays = jax.tree.map(lambda leaf: as_array(leaf, argument), value, is_leaf=trees.is_numbers)
        batch = (len(self.lengths), self.width)
        if self.kind != "batch" or any(leaf.shape[:2] != batch for leaf in jax.tree.leaves(arrays)):
            return arrays
        arrays = jax.tree.map(lambda leaf: fetched(leaf).reshape(-1, *leaf.shape[2:]), arrays)
        if trees.is_traced(self.lengths):
            real = jnp.arange(self.width)[None] < self.lengths[:, None]
            return stood_in(real.ravel(), arrays, self.starts[jnp.argmax(self.lengths > 0)])
        if self.size == math.prod(batch):
            return arrays
        return pick(arrays, np.flatnonzero(np.arange(self.width)[None] < self.lengths[:, None]))

    def split(self, values: PyTree) -> PyTree:
        """Undo `join`. A batch's padding gets NaN or -1."""
        if self.kind == "list":
            # The device would compile a slice for each length.
            ends, values = np.cumsum(self.lengths), jax.device_get(values) if is_readable(values) else values
            return [jax.tree.map(lambda leaf: leaf[a:b], values) for a, b in zip(self.starts, ends, strict=True)]  # noqa: B023
        if self.kind != "batch":
            return values
        if not trees.is_traced(self.lengths) and self.size == len(self.lengths) * self.width:
            return jax.tree.map(lambda leaf: leaf.reshape(-1, self.width, *leaf.shape[1:]), values)
        steps = np.arange(self.width)[None]
        real = steps < self.lengths[:, None]
        return only_where(real, pick(values, real * (self.starts[:, None] + steps)))


def joined(data: Any, lengths: Any, *, any_tree: bool, kind: str | None = None) -> tuple[PyTree, Extent]:
    """Return sequences laid end to end, and how they were held. The arguments are those of `measure`."""
    data, extent = measure(data, lengths, any_tree=any_tree, kind=kind)
    return _concatenated(data) if extent.kind == "list" else extent.join(data, "data"), extent


def measure(data: Any, lengths: Any, *, any_tree: bool, kind: str | None = None) -> tuple[PyTree, Extent]:
    """Return sequences as arrays, without reading them, and how they are held.

    A tuple is a list unless data may be `any_tree`. A known `kind` says what `lengths` are those of.
    """
    if (isinstance(data, tuple) and not any_tree) or _holds_arrays(data):
        data = list(data)
    if _is_list(data):
        if lengths is not None:
            raise ValueError("lengths has no meaning for a list of sequences, which have their own.")
        parts, lengths = _as_sequences(data, "data")
        return parts, Extent(lengths, int(lengths.sum()), "list")
    structure, named = jax.tree.structure(data, trees.is_numbers), trees.by_path(data, trees.is_numbers)
    data = jax.tree.unflatten(structure, [as_array(leaf, trees.name("data", path)) for path, leaf in named.items()])
    size, shapes = count_rows(data), [leaf.shape for leaf in jax.tree.leaves(data)]
    could_be_batch = len({shape[:2] for shape in shapes}) == 1 and len(shapes[0]) > 1
    is_batch = could_be_batch and max(map(len, shapes)) > 2
    if lengths is None:
        lengths, kind = (np.full(size, shapes[0][1]), "batch") if is_batch else (np.array([size]), "single")
    else:
        lengths = _as_lengths(lengths)
        one_each = len(lengths) == size and (is_batch or trees.is_traced(lengths) or lengths.sum() != size)
        kind = kind or ("batch" if could_be_batch and one_each else "joined")
    width = shapes[0][1] if kind == "batch" else 0
    if trees.is_traced(lengths):
        extent = Extent(lengths, size * max(width, 1), kind, width)
    elif kind == "batch" and lengths.max() > width:
        raise ValueError(f"lengths has {lengths.max()}, but the batch is only {width} steps long.")
    elif kind == "batch" and not lengths.any():
        raise ValueError("lengths are all zero, which leaves no rows.")
    elif kind == "joined" and lengths.sum() != size:
        raise ValueError(f"lengths must sum to the {size} rows of data, but they sum to {lengths.sum()}.")
    else:
        extent = Extent(lengths, int(lengths.sum()), kind, width)
    return data, extent


def headers(data: Any) -> list[list[Any]]:
    """Return the names of each array's columns, which only a DataFrame has."""
    return [list(getattr(leaf, "columns", ())) for leaf in jax.tree.leaves(data, trees.is_numbers)]


def refuse_reordered(name: str, found: list[list[Any]], other: str, wanted: list[list[Any]]) -> None:
    """Refuse `headers` that are another's in a different order, since columns are joined by their places."""
    for own, first in zip(found, wanted, strict=False):
        if own != first and set(own) == set(first):
            raise ValueError(f"{name} has its columns in the order {own}, but {other} has {first}.")


def _is_list(data: Any) -> bool:
    """Tell a list of sequences from nested lists of numbers, which are one array."""
    if not isinstance(data, list) or not data:
        return False
    if not trees.is_numbers(data):
        return True
    return isinstance(data[0], list) and len({len(row) if isinstance(row, list | tuple) else -1 for row in data}) > 1


def _holds_arrays(data: Any) -> bool:
    """Tell an array or a Series whose entries are sequences, such as grouping a DataFrame gives."""
    is_column = getattr(data, "dtype", None) == np.dtype(object) and data.ndim == 1
    return is_column and np.ndim(next(iter(data), 0)) > 0


def _as_sequences(sequences: list[Any], argument: str) -> tuple[list[PyTree], np.ndarray]:
    first = headers(sequences[0])
    for i, each in enumerate(sequences):
        refuse_reordered(f"{argument}[{i}]", headers(each), f"{argument}[0]", first)
    parts = [
        jax.tree.map(lambda leaf: fetched(as_array(leaf, f"{argument}[{i}]")), each, is_leaf=trees.is_numbers)  # noqa: B023
        for i, each in enumerate(sequences)
    ]
    forms: list[tuple[Any, list[Any]]] = [
        (jax.tree.structure(part), [leaf.shape for leaf in jax.tree.leaves(part)]) for part in parts
    ]
    for i, (structure, shapes) in enumerate(forms):
        alike = structure == forms[0][0] and [s[1:] for s in shapes] == [s[1:] for s in forms[0][1]]
        if not alike or len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(
                f"{argument}[{i}] must be a sequence like {argument}[0], with steps on axis 0 of each array, "
                f"but its shapes are {shapes} beside {forms[0][1]}."
            )
    return parts, np.array([shapes[0][0] for _, shapes in forms])


def _concatenated(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: namespace(*leaves).concatenate(leaves), *parts)


def _as_lengths(value: Any) -> Any:
    lengths: Any = as_array(value, "lengths")
    lengths = np.asarray(lengths) if is_readable(lengths) else lengths
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"lengths must have one entry for each sequence, but it has shape {lengths.shape}.")
    if not trees.is_traced(lengths) and (wrong := ~(lengths >= 0) | (lengths != np.floor(lengths))).any():
        raise ValueError(f"lengths must be whole numbers that are not negative, but one is {lengths[wrong][0]}.")
    return lengths.astype(np.int32)
