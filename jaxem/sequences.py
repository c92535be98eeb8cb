"""Sequences of any lengths, packed into C lanes of L steps so that one scan advances them all.

Row `t * C + c` is step t of lane c. Sequences follow one another within a lane. If they are `cut`, a sequence that
reaches the end of a lane goes on in the next, and a long one is thereby parallel in time.
"""

import bisect
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxem import trees
from jaxem.arrays import as_array, converted, count_rows
from jaxem.padding import bucket
from jaxem.rows import Lanes, outcomes, with_outcomes
from jaxem.trees import PyTree
from jaxem.units import Units, depth_for

# What a step of a scan costs whatever its work, in flops, and how many numbers its state may hold.
_STEP_FLOPS = {"cpu": 2e5, "other": 1e8}
_STATE_SIZE = {"cpu": 1 << 14, "other": 1 << 22}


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
            xp, leaf = _namespace(leaf, inside), converted(_on_host(leaf), dtype)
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
        arrays = jax.tree.map(lambda leaf: _on_host(leaf).reshape(-1, *leaf.shape[2:]), arrays)
        if trees.is_traced(self.lengths):
            real = jnp.arange(self.width)[None] < self.lengths[:, None]
            return stood_in(real.ravel(), arrays, self.starts[jnp.argmax(self.lengths > 0)])
        if self.size == math.prod(batch):
            return arrays
        owners, steps = locate(self.starts, np.arange(self.size))
        return pick(arrays, owners * self.width + steps)

    def split(self, values: PyTree) -> PyTree:
        """Undo `join`. A batch's padding gets NaN or -1."""
        if self.kind == "list":
            ends = np.cumsum(self.lengths)
            return [jax.tree.map(lambda leaf: leaf[a:b], values) for a, b in zip(self.starts, ends, strict=True)]  # noqa: B023
        if self.kind != "batch":
            return values
        steps = np.arange(self.width)[None]
        real = steps < self.lengths[:, None]
        return only_where(real, pick(values, real * (self.starts[:, None] + steps)))


class Packing(NamedTuple):
    """Where each sequence begins if the lanes are laid end to end, and the shape (L, C) of each part's lanes.

    If whole sequences are `dealt` to the parts, each part ends in padding.
    """

    extent: Extent
    begins: Any
    shape: tuple[int, int]
    cut: bool
    dealt: bool = False

    @property
    def is_in_order(self) -> bool:
        """Whether the lanes, laid end to end, are the rows as they lie."""
        return (self.cut and not self.dealt) or trees.is_traced(self.extent.lengths)

    def on_device(self) -> "Packing":
        """Return the packing for a traced program, which then works out the lanes. XLA folds large constants slowly."""
        return self._replace(begins=lax.optimization_barrier(jnp.asarray(self.begins)))

    def arrange(self, weights: Any, num_parts: int = 1) -> tuple[Any, Any, Lanes, Units]:
        """Return the user's row and the weight of each place in the lanes, and how they hang together.

        `weights` has one entry for each sequence, and may go on with those of spare units. If the lanes of several
        parts are arranged at once, their units are those of the whole data.
        """
        (length, count), lengths = self.shape, self.extent.lengths
        xp = _namespace(self.begins)
        places = into_lanes(xp.arange(num_parts * count * length, dtype=np.int32), self.shape)
        owners, steps = locate(self.begins, places)
        real = steps < pick(lengths, owners)
        steps *= real
        sources = pick(self.extent.starts.astype(np.int32), owners) * real + steps
        # Spare units, of no weight, keep the number of sequences out of the compiled shapes.
        units = lengthened(weights, max(bucket(len(lengths) + 1, 1), len(weights)))
        owners = _namespace(real).where(real, owners, len(units) - 1)
        ranks = pick((lengths.cumsum() - lengths).astype(np.int32), owners) + steps
        ranks = _namespace(real).where(real, ranks, len(places))
        lanes = Lanes(steps.reshape(-1, count), self.cut, self.cut and num_parts > 1)
        return sources, pick(units, owners), lanes, Units(owners, ranks, units, depth_for(len(places)))

    def places(self, owners: Any, steps: Any) -> Any:
        """Return the row in the lanes of each step of each sequence. Each part has a set of lanes."""
        lane, step = divmod(pick(self.begins, owners) + steps, self.shape[0])
        piece, lane = divmod(lane, self.shape[1])
        return (piece * self.shape[0] + step) * self.shape[1] + lane

    def restore(self, values: PyTree) -> PyTree:
        """Return values for each place in the lanes, held as the user held the data."""
        return jax.device_put(self.extent.split(jax.tree.map(self._end_to_end, values)))

    def totals(self, values: Any) -> Any:
        """Return each sequence's sum of values for each place in the lanes of several parts."""
        values, lengths, starts = self._end_to_end(values), self.extent.lengths, self.extent.starts
        if is_readable((values, lengths)):
            # Unlike `Units`, this needs no index of the rows, which a stream has no room for.
            sums = np.zeros(len(lengths), values.dtype)
            sums[lengths > 0] = np.add.reduceat(values, starts[lengths > 0], dtype=np.float64)
            return jax.device_put(sums)
        rows = np.arange(self.extent.size, dtype=np.int32)
        longest = len(rows) if trees.is_traced(lengths) else int(lengths.max())
        units = Units(locate(starts, rows)[0], rows, np.ones(len(lengths)), depth_for(longest))  # type: ignore[arg-type]
        return jax.jit(Units.total)(units, values)

    def _end_to_end(self, values: Any) -> Any:
        # A transposition is several times faster than a gather, and keeps rows in their shards.
        values = into_lanes(_on_host(values), self.shape[::-1])
        if self.is_in_order:
            return values[: self.extent.size]
        runs = np.diff(np.stack([self.begins, self.begins + self.extent.lengths], axis=1).ravel(), prepend=0)
        return pick(values, np.flatnonzero(np.repeat(np.arange(len(runs)) % 2 == 1, runs)))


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


def pack(extent: Extent, state_size: int, cutting_flops: float) -> Packing:
    """Choose the lanes. Their shape is rounded up, so that new lengths rarely compile anew."""
    platform = "cpu" if jax.default_backend() == "cpu" else "other"
    most_lanes = max(_STATE_SIZE[platform] // state_size, 1)
    # Padding is cheap while the work is small beside a compilation.
    fineness = 1 if extent.size * state_size < 1 << 14 else 4 if extent.size * state_size < 1 << 18 else 16
    size = bucket(max(extent.size, 16), fineness)
    # Joining lanes takes more work for each the more there are, so cut only until a step outweighs its overhead.
    overhead = _STEP_FLOPS[platform] / max(cutting_flops, 1)
    length = 1 << max(int(size / min(4 * overhead, most_lanes)), state_size, 32).bit_length() - 1
    worth_cutting = 2 * length + 256 + size / overhead
    if trees.is_traced(extent.lengths):
        longest = extent.width or size
        if longest <= worth_cutting:
            count = len(extent.lengths) if extent.width else 1
            return Packing(
                extent, longest * np.arange(count) if extent.width else extent.starts, (longest, count), False
            )
    elif (longest := bucket(max(int(extent.lengths.max()), 16), fineness)) <= worth_cutting:
        length = longest * max(size // (most_lanes * longest), 1)
        begins = _begins(extent.lengths, length)
        return Packing(extent, begins, (length, bucket(int(begins[-1]) // length + 1, max(fineness, 2))), False)
    return Packing(extent, extent.starts, (length, -(-size // length)), True)


def pack_parts(extent: Extent, firsts: np.ndarray, state_size: int, cutting_flops: float) -> Packing:
    """Give lanes of one shape to each run of sequences that begins at one of `firsts`, which ends with their number."""
    parts = [extent.lengths[first:last] for first, last in itertools.pairwise(firsts)]
    largest, longest = max(parts, key=np.sum), extent.lengths.max()
    typical = largest if largest.max() == longest else np.append(largest, longest)
    packing = pack(Extent(typical, int(largest.sum()), "joined"), state_size, cutting_flops)
    (length, count), cut = packing.shape, packing.cut
    begins = [own.cumsum() - own if cut else _begins(own, length) for own in parts]
    count = max(count, -(-int((np.concatenate(begins) + extent.lengths).max()) // length))
    begins = [own + index * length * count for index, own in enumerate(begins)]
    return Packing(extent, np.concatenate(begins), (length, count), cut, dealt=len(parts) > 1)


def lengthened(values: Any, size: int, filler: int = 0) -> Any:
    """Lengthen a vector, on the host if it can be."""
    return _namespace(values).pad(_on_host(values), (0, size - len(values)), constant_values=filler)


def pick(values: PyTree, rows: Any) -> PyTree:
    """Index each array's first axis, on the host if it can be: the device would compile for each length."""
    return jax.tree.map(lambda leaf: _namespace(leaf, rows).take(_on_host(leaf), rows, axis=0, mode="clip"), values)


def into_lanes(values: Any, shape: tuple[int, int]) -> Any:
    """Put rows that lie lane after lane in the order of their steps, in each part of this `shape`."""
    return values.reshape(-1, *shape[::-1], *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def stood_in(real: Any, values: PyTree, row: Any) -> PyTree:
    """Put copies of one row in place of those that are not `real`, on the device."""
    return jax.tree.map(
        lambda leaf: jnp.where(trees.along_rows(real, leaf), leaf, jnp.take(leaf, jnp.stack([row]), axis=0)), values
    )


def only_where(defined: Any, values: PyTree) -> PyTree:
    """Put NaN, or -1 among integers, in the rows that are not `defined`."""

    def mask(leaf: Any) -> Any:
        blank = np.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else -1
        return _namespace(leaf, defined).where(trees.along_rows(defined, leaf), leaf, blank)

    return jax.tree.map(mask, values)


def next_fit(starts: np.ndarray, room: int) -> np.ndarray:
    """Return the first unit in each bin, if a unit goes to a new bin when it does not fit; and last, their number.

    `starts` has the first row of each unit, and ends with the number of rows.
    """
    firsts, numbers = [0], starts.data
    while firsts[-1] < len(starts) - 1:
        firsts.append(bisect.bisect_right(numbers, numbers[firsts[-1]] + int(room)) - 1)
    return np.array(firsts)


def _begins(lengths: np.ndarray, room: int) -> np.ndarray:
    """Return where each sequence begins in lanes that are not cut."""
    starts = np.append(0, lengths.cumsum())
    firsts = next_fit(starts, room)
    return starts[:-1] + np.repeat(room * np.arange(len(firsts) - 1) - starts[firsts[:-1]], np.diff(firsts))


def locate(begins: Any, places: np.ndarray) -> tuple[Any, Any]:
    """Return the last sequence that begins at or before each place, and the distance from there."""
    begins = begins.astype(np.int32)
    owners = (_namespace(begins).searchsorted(begins, places, side="right") - 1).astype(np.int32)
    return owners, places - pick(begins, owners)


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


def headers(data: Any) -> list[list[Any]]:
    """Return the names of each array's columns, which only a DataFrame has."""
    return [list(getattr(leaf, "columns", ())) for leaf in jax.tree.leaves(data, trees.is_numbers)]


def refuse_reordered(name: str, found: list[list[Any]], other: str, wanted: list[list[Any]]) -> None:
    """Refuse `headers` that are another's in a different order, since columns are joined by their places."""
    for own, first in zip(found, wanted, strict=False):
        if own != first and set(own) == set(first):
            raise ValueError(f"{name} has its columns in the order {own}, but {other} has {first}.")


def _as_sequences(sequences: list[Any], argument: str) -> tuple[list[PyTree], np.ndarray]:
    first = headers(sequences[0])
    for i, each in enumerate(sequences):
        refuse_reordered(f"{argument}[{i}]", headers(each), f"{argument}[0]", first)
    parts = [
        jax.tree.map(lambda leaf: _on_host(as_array(leaf, f"{argument}[{i}]")), each, is_leaf=trees.is_numbers)  # noqa: B023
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
    return jax.tree.map(lambda *leaves: _namespace(*leaves).concatenate(leaves), *parts)


def _as_lengths(value: Any) -> Any:
    lengths = _on_host(as_array(value, "lengths"))
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"lengths must have one entry for each sequence, but it has shape {lengths.shape}.")
    if not trees.is_traced(lengths) and (wrong := ~(lengths >= 0) | (lengths != np.floor(lengths))).any():
        raise ValueError(f"lengths must be whole numbers that are not negative, but one is {lengths[wrong][0]}.")
    return lengths.astype(np.int32)


def is_readable(arrays: PyTree) -> bool:
    """Tell whether NumPy can read some arrays: none is traced, or partly in another process."""
    leaves = jax.tree.leaves(arrays, is_leaf=trees.is_numbers)
    return not trees.is_traced(arrays) and all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves)


def _on_host(array: Any) -> Any:
    return np.asarray(array) if is_readable(array) else array


def _namespace(*arrays: Any) -> Any:
    return np if is_readable(arrays) else jnp
