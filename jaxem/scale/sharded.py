"""Rows in equal shards on several devices. Each device works on its own, and only the results cross."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxem import trees
from jaxem.arrays import HostOrDevice
from jaxem.parts import fold_over, take
from jaxem.relay import SHARDS
from jaxem.rows import Layout, Part, Rows, Tally
from jaxem.trees import PyTree
from jaxem.units import Units

S = TypeVar("S")
T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sharded(Layout):
    """`size` rows, cut along some `axes` of a mesh. Data may go on past them, with copies that fill the last shards.

    If they are `intact`, the arrays of the rows' lanes and units are those of the shards, one after another.
    """

    mesh: Mesh | AbstractMesh = field(metadata={"static": True})
    axes: tuple[str, ...] = field(metadata={"static": True})
    size: int = field(default=0, metadata={"static": True})
    intact: bool = field(default=False, metadata={"static": True})
    tally: Tally | None = field(default=None, metadata={"static": True})
    resident = True

    @property
    def count(self) -> int:
        """The number of shards."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def fold(self, function: Callable[[Part], tuple[S, T]], rows: Rows, block: int, increment: Any) -> tuple[S, T]:
        room = -(-self.size // (self.count * rows.num_lanes)) * rows.num_lanes * self.count

        def in_shards(leaf: Array) -> Array:
            length = len(leaf) if self.intact else room if len(leaf) >= self.size else room * len(leaf) // self.size
            leaf = leaf if len(leaf) == length else _lengthened(leaf, length)
            return leaf.reshape(self.count, -1, *leaf.shape[1:])

        def visit(shard: PyTree) -> tuple[S, T]:
            number, columns, ties = shard
            part = Part(dataclasses.replace(rows.with_columns(columns), **ties), number)
            if room > self.size:
                weights = jnp.where(part.positions < self.size, part.rows.row_weights, 0)
                tame = rows.tame or rows.weights is None
                part = part._replace(rows=dataclasses.replace(part.rows, weights=weights, tame=tame))
            return function(part)

        ties = {"lanes": rows.lanes, "units": rows.units} if self.intact else {}
        numbers = jnp.arange(self.count, dtype=jnp.int32)
        return self.across(visit, (numbers, *jax.tree.map(in_shards, (rows.columns, ties))), increment)

    def across(self, function: Callable[[PyTree], tuple[S, T]], shards: PyTree, increment: Any) -> tuple[S, T]:
        """Like `fold_over`, with each entry of axis 0 on its own device."""
        spec = PartitionSpec(self.axes)
        # Under shard_map, a function could not index an array that it closes over, such as a parameter.
        addends, stacked = self.constrained(jax.vmap(function, axis_name=SHARDS)(self.constrained(shards, spec)), spec)
        if increment is None:
            total = jax.tree.map(lambda leaf: leaf.sum(0, dtype=leaf.dtype), addends)
        else:
            total = fold_over(lambda each: (each, None), self.constrained(addends, PartitionSpec()), increment)[0]
        return self.constrained(total, PartitionSpec()), stacked

    def collect(self, rows: Rows) -> Rows:
        return rows.with_columns(jax.tree.map(lambda leaf: leaf[: self.size], rows.columns))

    def on_host(self, rows: Rows) -> Iterator[tuple[str, Rows]]:
        rows = self.collect(jax.tree.map(np.asarray, everywhere(rows)))
        yield "", self._reunited(rows) if self.intact else rows

    def _reunited(self, rows: Rows) -> Rows:
        """Put rows in groups back in the user's order, and give sequences the user's numbers."""
        assert rows.units is not None
        assert rows.units.home is not None
        units, (firsts, members, sources) = rows.units, rows.units.home
        if self.tally is not None:
            return take(rows, lambda leaf: leaf[np.argsort(sources)[: self.tally.rows]])  # type: ignore[union-attr]
        shards = np.arange(self.size) // (self.size // self.count)
        owners, ranks = members.reshape(self.count, -1)[shards, units.owners], firsts[shards] + units.ranks
        return dataclasses.replace(rows, units=Units(owners, ranks, jnp.zeros(members.max() + 1), units.depth))

    def beside(self, params: PyTree) -> PyTree:
        if trees.is_traced(params) or not isinstance(self.mesh, Mesh):
            return params
        # An earlier fit's may be bound to other devices.
        return jax.device_get(everywhere(params))

    def constrained(self, tree: T, spec: PartitionSpec) -> T:
        """Tell the compiler where some arrays are to lie."""
        return lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec))

    def put(self, array: HostOrDevice, *, pad: bool = False, blank: bool = False) -> Array:
        """Spread an array. One that does not divide gets copies of its last row, or else lies whole on every device.

        `blank` pads with zeros.
        """
        short = -len(array) % self.count
        if trees.is_traced(array) or not isinstance(self.mesh, Mesh):
            return jnp.asarray(array)
        sharding = NamedSharding(self.mesh, PartitionSpec(None if short and not pad else self.axes))
        if not (short and pad) and isinstance(array, Array):
            return jax.device_put(array, sharding)
        host = np.asarray(everywhere(array))
        shape = (len(host) + short * pad, *host.shape[1:])

        def shard(index: Any) -> np.ndarray:
            start, stop, _ = index[0].indices(shape[0])
            if stop <= len(host):
                return host[start:stop]
            return np.concatenate([host[start:], np.repeat(host[-1:], stop - max(start, len(host)), 0) * (not blank)])

        with jax.ensure_compile_time_eval():
            return jax.make_array_from_callback(shape, sharding, shard)


def find_shards(data: Any, devices: Any) -> Sharded | None:
    """Return how to cut the rows: over `devices`, or as the data already is. Its size is yet to be filled in."""
    if devices is not None:
        mesh = _as_mesh(devices)
        return Sharded(mesh, tuple(mesh.axis_names))
    for leaf in jax.tree.leaves(data, is_leaf=trees.is_numbers):
        if trees.is_traced(leaf) and isinstance(leaf, Array):
            # A trace does not say which automatic axes cut an array. Cutting along the others too moves nothing.
            abstract = jax.typeof(leaf).sharding.mesh
            if abstract.size > 1 and abstract.are_all_axes_auto:
                return Sharded(abstract, tuple(abstract.axis_names))
        elif isinstance(leaf, Array) and isinstance(leaf.sharding, NamedSharding) and leaf.sharding.mesh.size > 1:
            first = (*leaf.sharding.spec, None)[0] or leaf.sharding.mesh.axis_names
            return Sharded(automatic(leaf.sharding.mesh), (first,) if isinstance(first, str) else tuple(first))
    return None


def automatic(mesh: Any) -> Any:
    """Return the mesh with every axis left to the compiler."""
    return with_types(mesh, (AxisType.Auto,) * len(mesh.axis_names))


def with_types(mesh: Any, types: tuple[AxisType, ...]) -> Any:
    """Return a mesh, concrete or abstract, with other types of axes."""
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, axis_types=types)
    return mesh.update(axis_types=types)


def everywhere(tree: T) -> T:
    """Give every process all of each array, so that NumPy can read it."""

    def replicated(leaf: Any) -> Any:
        if not isinstance(leaf, Array) or trees.is_traced(leaf) or leaf.is_fully_addressable:
            return leaf
        assert isinstance(leaf.sharding, NamedSharding)
        return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))

    return jax.tree.map(replicated, tree, is_leaf=trees.is_numbers)


def _lengthened(leaf: Array, length: int) -> Array:
    return jnp.pad(leaf, [(0, length - len(leaf))] + [(0, 0)] * (leaf.ndim - 1), mode="edge")


def _as_mesh(devices: Any) -> Mesh:
    if isinstance(devices, Mesh):
        return automatic(devices)
    if isinstance(devices, Integral) and not isinstance(devices, bool):
        if not 1 <= int(devices) <= jax.device_count():
            raise ValueError(f"devices must be from 1 to the {jax.device_count()} that JAX has, but it is {devices}.")
        devices = jax.devices()[: int(devices)]
    listed = list(np.ravel(np.array(devices, object))) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not listed or not all(isinstance(each, jax.Device) for each in listed) or len(set(listed)) < len(listed):
        raise ValueError(
            f"devices must be a number, a mesh, or distinct devices such as jax.devices(), but it is {devices!r}."
        )
    # A program that reads a stream can have only one mesh, and the user may have set it.
    around = jax.sharding.get_abstract_mesh()
    shape = around.shape if not around.empty and around.size == len(listed) else {"rows": len(listed)}
    return automatic(Mesh(np.array(listed).reshape(*shape.values()), tuple(shape)))
