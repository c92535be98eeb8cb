"""A stream cut again, on the host, into pieces of one shape: of independent rows, or of whole sequences or groups."""

from typing import NamedTuple

import jax
import numpy as np

from jaxem import indexing
from jaxem.annotations import is_always_grouped
from jaxem.extents import Extent
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.rows import FEW_ROWS, Rows, Tally
from jaxem.scale import reader as reading
from jaxem.scale.ahead import Ahead
from jaxem.scale.chunks import Table
from jaxem.scale.division import Division, count_parts
from jaxem.scale.reader import Reader
from jaxem.scale.stream import Stream
from jaxem.trees import PyTree


class Pieces:
    """The pieces of a stream, each cut while the one before is worked on.

    Attributes:
        size: the number of rows, with the padding between pieces.
        together: how many pieces go to the devices at once.
        width: the bytes that a row takes up in a piece, with what its E-step holds.
        lags: how many earlier outcomes a row of a piece holds.
        division, tally: where sequences or groups go, and how many groups there are.
        failure: what last went wrong inside a compiled program, which only reports that something did.
    """

    def __init__(self, model: Model, stream: Stream) -> None:
        self.reader, self._model, self._ahead = Reader(model, stream), model, Ahead(lambda key: self._cut(*key))
        self.lags = model.latent.lags if isinstance(model.latent, Sequential) else 0
        self.division: Division | None = None
        self.tally: Tally | None = None
        self.failure: BaseException | None = None

    def measure(self, num_devices: int, every_row: bool) -> None:
        """Read every chunk once, and plan the pieces. If `every_row` is asked about, none is dropped for its weight."""
        reader, latent, outlines = self.reader, self._model.latent, []
        reader.measure(lambda table: outlines.append(_Outline.of(table)))
        named = any(each.names is not None for each in outlines)
        members = _numbered(outlines) if named else None
        reader.weighs_groups = not named or _weighs_groups(outlines)
        if every_row:
            reader.keep_every_row()
        self.size, (data, weights, _) = reader.size, reader.example
        self.together = num_devices if self.size > FEW_ROWS else 1
        tied = named or isinstance(latent, Sequential) or is_always_grouped(self._model)
        self.width = sum(leaf.nbytes for leaf in jax.tree.leaves(reader.example))
        if tied or latent.approximate:
            like = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (self.size, *leaf.shape[1:])), data)
            self.width += reader.dtype.itemsize * latent.footprint(Rows(like))
        if not tied:
            return
        lengths = np.concatenate([each.unit_lengths for each in outlines])
        count = -(-count_parts(lengths, reading.PIECE_BYTES // self.width) // self.together) * self.together
        if isinstance(latent, Sequential):
            self.division = Division.of_sequences(Extent(lengths, self.size, "joined"), latent.lane_costs(data), count)
        else:
            members = np.arange(self.size) if members is None else members
            self.division = Division.of_groups(lengths, members, count)
            self.tally = Tally(self.size, len(members), weights is not None)
        self.size = count * self.division.room

    def get(self, index: int, size: int) -> PyTree:
        """Return a piece of `size` rows: data, weights, labels, lanes and units."""
        count, (step, device) = -(-self.size // (size * self.together)), divmod(index, self.together)
        return self._ahead.get((step, size), ((step + 1) % count, size))[device]

    def rest(self) -> None:
        """Let go of the chunks and of the threads, until the next piece is wanted."""
        self._ahead.rest()
        self.reader.rest()

    def place(self, row: int) -> str:
        """Name an independent row, or a step in the lanes, by its chunk."""
        if self.division is not None:
            index, row = divmod(row, self.division.room)
            row = self.division.span(index)[0] + self.division.arrange(index, np.zeros(0)).picks[row]
        return self.reader.place(row)

    def _cut(self, step: int, size: int) -> list[PyTree]:
        return [self._piece(step * self.together + device, size) for device in range(self.together)]

    def _piece(self, index: int, size: int) -> PyTree:
        reader, division = self.reader, self.division
        if division is None:
            return *reader.rows(index * size, min((index + 1) * size, reader.size), size), None, None
        start, stop = division.span(index)
        sources, extent = np.empty(stop - start, np.int32), division.extent(index)
        data, weights, labels = reader.rows(start, stop, stop - start, sources)
        weights = np.ones(stop - start, reader.dtype) if weights is None else weights
        of_rows = not reader.weighs_groups
        firsts = np.minimum(extent.starts, len(weights) - 1)
        own = (np.add.reduceat(weights, firsts) > 0 if of_rows else weights[firsts]) * (extent.lengths > 0)
        picks, shares, lanes, units = division.arrange(index, own.astype(reader.dtype), sources)
        shares = np.where(np.arange(size) < extent.size, weights[picks], 0) if of_rows else shares
        data, labels = indexing.pick(
            (extent._replace(size=stop - start).with_lags(data, self.lags, reader.dtype), labels), picks
        )
        return data, shares, labels, lanes, units


class _Outline(NamedTuple):
    """What is kept of a chunk. It says whether its weights are `of_groups`, if their number shows that."""

    size: int
    lengths: np.ndarray | None
    names: np.ndarray | None
    of_groups: bool | None

    @classmethod
    def of(cls, table: Table) -> "_Outline":
        groups = table.groups
        if groups is None:
            return cls(table.size, table.lengths, None, None)
        shows = table.weights is not None and len(groups.names) < table.size
        return cls(table.size, table.lengths, groups.names, groups.weights is not None if shows else None)

    @property
    def unit_lengths(self) -> np.ndarray:
        """Those of its sequences or groups. Without any, each row is a group."""
        return np.ones(self.size, int) if self.lengths is None else self.lengths


def _numbered(outlines: list[_Outline]) -> np.ndarray:
    """Return each group's place in the sorted order of all names."""
    names = [each.names for each in outlines if each.names is not None]
    if len(names) < len(outlines):
        raise ValueError("Some chunks of the stream have groups and some have none. Give groups in all of them.")
    if len({isinstance(each[0], str | bytes) for each in names}) > 1:
        raise ValueError("Some chunks of the stream name their groups with text and some do not. Choose one.")
    distinct, members, counts = np.unique(np.concatenate(names), return_inverse=True, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"Group {distinct[counts.argmax()]} has rows in {counts.max()} chunks of the stream, but each chunk must "
            "hold whole groups. If those are different groups, give them different names."
        )
    return members


def _weighs_groups(outlines: list[_Outline]) -> bool:
    kinds = {each.of_groups for each in outlines}
    if {True, False} <= kinds:
        raise ValueError("Some chunks of the stream have weights for each group and some for each row. Choose one.")
    return True in kinds
