"""Values that the data picks from a table of the parameters, as a categorical density does."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.automatic.graph import CONSTANT, DATA, MIXED, MOVED, PARAMS, Graph, Node
from jaxem.lanes import ELEMENTWISE

# Each is a feature. With more, rereading the data costs less than the products do.
_MOST_CATEGORIES = 1024


class Lookup(NamedTuple):
    """Entry i of the value is `table[codes[i], i]`."""

    codes: Node
    table: Node

    def node(self) -> Node:
        """Return it as a node."""
        return Node("lookup", MIXED, jax.ShapeDtypeStruct(self.codes.shape, self.table.aval.dtype), self)


def indexed(graph: Graph, node: Node) -> Node | None:
    """Rewrite a gather or a dynamic slice by trying every value of the indices that come from the other side."""
    operand, (columns, extents, axes, pick) = node.inputs[0], _indexing(graph, node)
    foreign = {DATA: (PARAMS,), MIXED: (DATA, PARAMS)}.get(operand.side, (DATA,))
    tried = [i for i, column in enumerate(columns) if column.side in foreign]
    sides = {columns[i].side for i in tried}
    if len(sides) != 1 or any(column.side == MIXED for column in columns):
        return None
    sizes = [extents[i] for i in tried]
    if math.prod(sizes) > _MOST_CATEGORIES:
        raise node.obstacle(f"picks among more than {_MOST_CATEGORIES} entries")
    options = np.indices(sizes).reshape(len(sizes), -1)

    def encode(*chosen: Array) -> Array:
        code = chosen[0]
        for column, size in zip(chosen[1:], sizes[1:], strict=True):
            code = code * size + column
        return lax.broadcast_in_dim(code, node.shape, axes)

    def tabulate(operand: Array, *columns: Array) -> Array:
        def at(option: Array) -> Array:
            changed = {i: jnp.full(columns[i].shape, option[j], columns[i].dtype) for j, i in enumerate(tried)}
            return pick(operand, [changed.get(i, column) for i, column in enumerate(columns)])

        return jax.vmap(at, 1)(jnp.asarray(options))

    # The data's own type may be too narrow to count the options.
    wide = [graph.apply(lambda column: column.astype(int), columns[i]) for i in tried]
    for column, size in zip(wide, sizes, strict=True):
        graph.require(lambda column, size=size: (column >= 0) & (column < size), column)
    codes, table = graph.apply(encode, *wide), graph.apply(tabulate, operand, *columns)
    if table.side in (CONSTANT, PARAMS):
        return Lookup(codes, table).node()

    def choose(codes: Array, table: Array) -> Array:
        return jnp.where(codes[None] == lax.broadcasted_iota(codes.dtype, table.shape, 0), table, 0).sum(0)

    return graph.apply(choose, codes, table) if node.is_float else None


def _indexing(graph: Graph, node: Node) -> tuple[Sequence[Node], list[int], list[int], Callable[..., Any]]:
    """Return the index along each axis, how many values it has, the axes that it spans, and the operation on them."""
    operand, *columns = node.inputs
    extents = [size - taken + 1 for size, taken in zip(operand.shape, node.params["slice_sizes"], strict=True)]
    if node.name == "dynamic_slice":
        return columns, extents, [], lambda operand, columns: node.redo(operand, *columns)
    numbers, (indices,) = node.params["dimension_numbers"], columns
    width, last = indices.shape[-1], len(indices.shape) - 1
    joined = indices.name == "concatenate" and indices.params["dimension"] == last and len(indices.inputs) == width
    parts = [(part, 0) for part in indices.inputs] if joined else [(indices, j) for j in range(width)]
    return (
        [graph.apply(lambda part, j=j: lax.index_in_dim(part, j, last, keepdims=False), part) for part, j in parts],
        [extents[axis] for axis in numbers.start_index_map],
        [axis for axis in range(len(node.shape)) if axis not in numbers.offset_dims],
        lambda operand, columns: node.redo(operand, jnp.stack(columns, -1)),
    )


def as_lookup(graph: Graph, node: Node, seen: dict[Node, Lookup | None]) -> Lookup | None:
    """See a value as a lookup, if the data enters it through one array of codes alone."""
    if node not in seen:
        seen[node] = _as_lookup(graph, node, seen) if node.side == MIXED else None
    return seen[node]


def _as_lookup(graph: Graph, node: Node, seen: dict[Node, Lookup | None]) -> Lookup | None:
    if node.name == "lookup":
        return Lookup(*node.inputs)
    if node.name == "select_n" and [each.side & DATA for each in node.inputs].count(0) == len(node.inputs) - 1:
        which, *cases = node.inputs
        if which.side == DATA:
            codes = graph.apply(lambda which: jnp.broadcast_to(which, node.shape), which)
            return Lookup(codes, graph.apply(lambda *cases: jnp.stack(cases), *cases))
    moves = node.name in MOVED and len(node.inputs) == 1
    if not moves and node.name not in (*ELEMENTWISE, "xlogy", "xlog1py"):
        return None
    found = [as_lookup(graph, each, seen) for each in node.inputs]
    keys = {
        lookup and (lookup.codes, lookup.table.shape[0])
        for lookup, each in zip(found, node.inputs, strict=True)
        if each.side & DATA
    }
    if len(keys) != 1 or (key := keys.pop()) is None:
        return None
    operation = jax.vmap(
        lambda *operands: node.operation(*operands)[node.index], [0 if each else None for each in found]
    )
    table = graph.apply(
        operation, *(lookup.table if lookup else each for lookup, each in zip(found, node.inputs, strict=True))
    )
    return Lookup(graph.apply(node.redo if moves else lambda codes: jnp.broadcast_to(codes, node.shape), key[0]), table)
