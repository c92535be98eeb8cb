"""Sequences or groups, dealt whole into parts of one shape: the shards of a mesh, or the pieces of a stream."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxem import indexing, sequences
from jaxem.extents import Extent
from jaxem.padding import bucket
from jaxem.rows import FEW_ROWS, Lanes
from jaxem.sequences import Packing
from jaxem.units import Home, Units, depth_for


class Arrangement(NamedTuple):
    """One part.

    Attributes:
        picks: for each of its places, the row that goes there, counted from the part's first.
        weights: that of each place's unit, and zero for padding.
    """

    picks: np.ndarray
    weights: Any
    lanes: Lanes | None
    units: Units


@dataclass(frozen=True)
class Division:
    """S units that lie end to end, in P parts.

    Attributes:
        starts: (S + 1,) the first row of each unit, and last the number of rows.
        firsts: (P + 1,) the first unit of each part.
        members: (S,) the user's number for each unit.
        room, capacity: how many rows and units a part has, with its padding. The last unit is always spare.
        depth: that of the groups' `Units`.
        packing: where sequences go; None for groups.
    """

    starts: np.ndarray
    firsts: np.ndarray
    members: np.ndarray
    room: int
    capacity: int
    depth: int
    packing: Packing | None = None

    @classmethod
    def of_groups(cls, lengths: np.ndarray, members: np.ndarray, count: int) -> "Division":
        """Divide groups into `count` parts, as even as they can be."""
        starts = np.append(0, lengths.cumsum())
        low, room = int(lengths.max()), int(starts[-1])
        while low < room:
            middle = (low + room) // 2
            low, room = (low, middle) if len(sequences.next_fit(starts, middle)) <= count + 1 else (middle + 1, room)
        firsts = sequences.next_fit(starts, room)
        firsts = np.pad(firsts, (0, count + 1 - len(firsts)), mode="edge")
        return cls(starts, firsts, members, room, int(np.diff(firsts).max()) + 1, depth_for(int(lengths.max())))

    @classmethod
    def of_sequences(cls, extent: Extent, costs: tuple[int, float], count: int) -> "Division":
        """Divide sequences likewise, and give each part lanes of its own. `costs` are the latent's `lane_costs`."""
        plain = cls.of_groups(extent.lengths, np.arange(len(extent.lengths)), count)
        packing = sequences.pack_parts(extent, plain.firsts, *costs)
        room, capacity = packing.shape[0] * packing.shape[1], bucket(plain.capacity, 1)
        return replace(plain, room=room, capacity=capacity, packing=packing)

    @property
    def count(self) -> int:
        """The number of parts."""
        return len(self.firsts) - 1

    def span(self, index: int) -> tuple[int, int]:
        """Return where a part's rows start and stop. An empty part borrows the last row, as padding."""
        start, stop = self.starts[self.firsts[index : index + 2]]
        return int(min(start, stop - 1)), int(stop)

    def units(self, index: int) -> slice:
        """Return a part's units."""
        return slice(self.firsts[index], self.firsts[index + 1])

    def extent(self, index: int) -> Extent:
        """Return how a part's rows lie end to end."""
        lengths = np.diff(self.starts[self.firsts[index] : self.firsts[index + 1] + 1])
        return Extent(lengths if len(lengths) else np.zeros(1, int), int(lengths.sum()), "joined")

    def arrange(self, index: int, weights: Any, sources: np.ndarray | None = None) -> Arrangement:
        """Lay out a part, given the weights of its units and, for groups, the user's number for each of its rows."""
        extent, own, lanes, rows = self.extent(index), self.units(index), None, None
        weights = indexing.lengthened(weights, self.capacity)
        if self.packing is not None:
            begins = self.packing.begins[own] - index * self.room if extent.size else np.zeros(1, int)
            picks, of_rows, lanes, units = self.packing._replace(extent=extent, begins=begins).arrange(weights)
        else:
            assert sources is not None
            # Padding repeats the last row within its group, where it is sure to be possible.
            places: Any = np.arange(self.room, dtype=np.int32)
            picks, real = np.minimum(places, max(extent.size - 1, 0)), places < extent.size
            owners = indexing.locate(extent.starts, picks)[0]
            of_rows = indexing.pick(weights, np.where(real, owners, self.capacity - 1))
            units = Units(owners, places, weights, self.depth)
            rows = np.where(real, sources[picks], self.starts[-1]).astype(np.int32)
        members = indexing.lengthened(self.members[own], self.capacity, len(self.members)).astype(np.int32)
        home = Home(self.starts[own.start, None].astype(np.int32), members, rows)
        return Arrangement(picks, of_rows, lanes, replace(units, home=home))


def count_parts(lengths: np.ndarray, most_rows: int) -> int:
    """Return how many parts some units need. Few rows stay together, since a start takes them as they lie."""
    starts = np.append(0, lengths.cumsum())
    return 1 if starts[-1] <= FEW_ROWS else len(sequences.next_fit(starts, max(most_rows, lengths.max()))) - 1
