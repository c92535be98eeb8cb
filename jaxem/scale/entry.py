"""What lets a public function take streams, and arrays on a mesh with explicit axes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxem import trees
from jaxem.scale.sharded import automatic, with_types
from jaxem.scale.streamed import streams

T = TypeVar("T")
P = ParamSpec("P")


def takes_any_data(function: Callable[P, T]) -> Callable[P, T]:
    """Run the function with the mesh's axes automatic, as the engine and a user's model are written.

    One that takes `labels` but no `weights` answers for every row, whatever weight a chunk gives it.
    """
    parameters = inspect.signature(function).parameters
    every_row = "labels" in parameters and "weights" not in parameters

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=trees.is_numbers)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in arrays.values())]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        with streams(every_row) as finish:
            if mesh is None:
                return finish(function(*args, **kwargs))

            def call(arrays: dict[int, Array]) -> T:
                args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
                return function(*args, **kwargs)

            return finish(_with_automatic_axes(call, arrays, mesh))

    return wrapped


def _with_automatic_axes(function: Callable[[dict[int, Array]], T], arrays: dict[int, Array], mesh: Any) -> T:
    """Return the results with the mesh's own axis types again, and whole on every device if they are traced."""
    if trees.is_traced(trees.values(arrays)) or mesh.manual_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(arrays)

    def retyped(leaf: Any, types: tuple[AxisType, ...]) -> Any:
        known = trees.values(leaf)
        if trees.is_traced(known):
            return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))
        sharding = getattr(known, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.axis_names != mesh.axis_names:
            return leaf
        return jax.device_put(leaf, NamedSharding(with_types(sharding.mesh, types), sharding.spec))

    inner, outer = automatic(mesh), jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(outer if outer.empty else inner):
        result = function({i: retyped(leaf, inner.axis_types) for i, leaf in arrays.items()})
    return jax.tree.map(lambda leaf: retyped(leaf, mesh.axis_types), result)
