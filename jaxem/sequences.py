"""Sequences of any lengths, packed into C lanes of L steps so that one scan advances them all.

Row `t * C + c` is step t of lane c. Sequences follow one another within a lane. If they are `cut`, a sequence that
reaches the end of a lane goes on in the next, and a long one is thereby parallel in time.
"""

import bisect
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxem import trees
from jaxem.extents import Extent
from jaxem.indexing import fetched, is_readable, lengthened, locate, namespace, pick, stays
from jaxem.padding import bucket
from jaxem.rows import Lanes
from jaxem.trees import PyTree
from jaxem.units import Units, depth_for

# What a step of a scan costs whatever its work, in flops, and how many numbers its state may hold.
_STEP_FLOPS = {"cpu": 2e5, "other": 1e8}
_STATE_SIZE = {"cpu": 1 << 14, "other": 1 << 22}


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
        xp = namespace(self.begins)
        places = into_lanes(xp.arange(num_parts * count * length, dtype=np.int32), self.shape)
        owners, steps = locate(self.begins, places)
        real = steps < pick(lengths, owners)
        steps *= real
        sources = pick(self.extent.starts.astype(np.int32), owners) * real + steps
        # Spare units, of no weight, keep the number of sequences out of the compiled shapes.
        units = lengthened(weights, max(bucket(len(lengths) + 1, 1), len(weights)))
        owners = namespace(real).where(real, owners, len(units) - 1)
        ranks = pick((lengths.cumsum() - lengths).astype(np.int32), owners) + steps
        ranks = namespace(real).where(real, ranks, len(places))
        lanes = Lanes(steps.reshape(-1, count), self.cut, self.cut and num_parts > 1)
        return sources, pick(units, owners), lanes, Units(owners, ranks, units, depth_for(len(places)))

    def lay_out(self, columns: PyTree, weights: Any) -> tuple[PyTree, Any, Lanes, Units]:
        """Like `arrange`, with the rows of some arrays in place of their numbers."""
        sources, weights, lanes, units = (self.on_device() if trees.is_traced(columns) else self).arrange(weights)
        return pick(columns, sources), weights, lanes, units

    def lay_out_in_place(self, columns: PyTree, weights: Any) -> tuple[PyTree, Any, Lanes, Units]:
        """Do that on the device, if the arrays are too large to fetch."""
        if not stays(columns) or trees.is_traced(self.extent.lengths):
            return self.lay_out(columns, weights)
        return _laid_out(self.shape, self.cut, self.begins, self.extent.lengths, columns, weights)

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
        values = into_lanes(fetched(values), self.shape[::-1])
        if self.is_in_order:
            return values[: self.extent.size]
        runs = np.diff(np.stack([self.begins, self.begins + self.extent.lengths], axis=1).ravel(), prepend=0)
        return pick(values, np.flatnonzero(np.repeat(np.arange(len(runs)) % 2 == 1, runs)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _laid_out(shape: tuple[int, int], cut: bool, begins: Any, lengths: Any, columns: PyTree, weights: Any) -> Any:
    return Packing(Extent(lengths, math.prod(shape), "joined"), begins, shape, cut).lay_out(columns, weights)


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


def into_lanes(values: Any, shape: tuple[int, int]) -> Any:
    """Put rows that lie lane after lane in the order of their steps, in each part of this `shape`."""
    return values.reshape(-1, *shape[::-1], *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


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
