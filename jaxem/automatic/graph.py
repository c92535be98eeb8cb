"""A function as a flat graph, in which every value knows whether it depends on the data, the parameters or both."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.scipy import special

from jaxem import trees
from jaxem.lanes import as_function
from jaxem.tracing import immaterial

CONSTANT, DATA, PARAMS, MIXED = range(4)

# Operations that only move entries, and which of their operands they move. The others are indices.
MOVED = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy"), slice(None)),
    **dict.fromkeys(("slice", "split", "concatenate", "stack", "unstack", "tile", "pad"), slice(None)),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}
_CALLS = {"jit", "closed_call", "remat2", "checkpoint"}


class Obstacle(Exception):
    """What keeps a function from being expanded, as a sentence."""


@dataclass(frozen=True, eq=False)
class Node:
    """The value `operation(*inputs)[index]`. `place` is the line of the user's code that it comes from."""

    name: str
    side: int
    aval: Any = None
    inputs: tuple["Node", ...] = field(default=(), repr=False)
    operation: Callable[..., Sequence[Any]] = field(default=list, repr=False)
    index: int = 0
    equation: Any = field(default=None, repr=False)
    place: str = ""
    age: int = field(default_factory=itertools.count().__next__)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

    def redo(self, *operands: Any) -> Any:
        """Apply the same primitive to other operands."""
        primitive = self.equation.primitive
        result = primitive.bind(*operands, **self.params)
        return result[self.index] if primitive.multiple_results else result

    def move(self, values: Sequence[Any], indices: Callable[["Node"], Any]) -> Any:
        """Move other `values` as this operation moves its own, reading its other operands through `indices`."""
        given = dict(zip(range(len(self.inputs))[MOVED[self.name]], values, strict=True))
        return self.redo(*(given[i] if i in given else indices(each) for i, each in enumerate(self.inputs)))

    def obstacle(
        self, trouble: str = "is applied to a value that depends on both the data and the parameters"
    ) -> Obstacle:
        """Return the error that blames this operation."""
        return Obstacle(f"{self.name}{f' at {self.place}' if self.place else ''} {trouble}.")


def derived(function: Callable[..., Any], *inputs: Node) -> Node:
    """Return a value on the side of the parameters that nothing needs to look into."""
    return Node("derived", PARAMS, None, inputs, lambda *values: [function(*values)])


def ancestors(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes and all that they are computed from, in an order in which to compute them."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        new = set(waiting.pop().inputs) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.age)


def evaluate(nodes: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
    """Compute nodes from the values of the graph's inputs."""
    values, results = dict(given), {}
    for node in ancestors(nodes):
        if node not in values:
            if node.operation not in results:
                results[node.operation] = node.operation(*(values[each] for each in node.inputs))
            values[node] = results[node.operation][node.index]
    return [values[node] for node in nodes]


def known(node: Node) -> np.ndarray | None:
    """Return the value of a constant, unless it belongs to an enclosing transformation."""
    if node.side != CONSTANT or any(each.name == "tracer" for each in ancestors([node])):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(evaluate([node], {})[0])


def unwrapped(node: Node) -> Node:
    """Return what a node is a mere broadcast or cast of."""
    while node.name in ("broadcast_in_dim", "convert_element_type"):
        node = node.inputs[0]
    return node


class Graph:
    """Builds nodes, one for each distinct value.

    Attributes:
        conditions: boolean nodes, each on one side only, that must be true throughout for the rewrites to hold.
    """

    def __init__(self, rewrite: Callable[["Graph", Node], Node | None]) -> None:
        self.conditions: list[Node] = []
        self._rewrite, self._place = rewrite, ""
        self._made: dict[Hashable, list[Node]] = {}

    def apply(self, function: Callable[..., Any], *nodes: Node) -> Node:
        """Return the node of a function of nodes."""
        shapes = [jax.ShapeDtypeStruct(node.shape, node.aval.dtype) for node in nodes]
        # A fresh function keeps these one-off traces out of JAX's caches.
        return self.inline(jax.make_jaxpr(functools.partial(function))(*shapes), nodes)[0]

    def require(self, condition: Callable[..., Any], *nodes: Node) -> None:
        """Add to the conditions."""
        self.conditions.append(self.apply(condition, *nodes))

    def inline(self, traced: Any, inputs: Sequence[Node]) -> list[Node]:
        """Add the equations of a jaxpr, and return its outputs."""
        jaxpr, outer = getattr(traced, "jaxpr", traced), self._place
        constants = map(self._constant, getattr(traced, "consts", ()), (each.aval for each in jaxpr.constvars))
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(variable: Any) -> Node:
            return (
                self._constant(variable.val, variable.aval) if isinstance(variable, core.Literal) else nodes[variable]
            )

        for equation in jaxpr.eqns:
            self._place = outer or source_info_util.summarize(equation.source_info)
            outputs = self._add(jaxpr, equation, tuple(map(read, equation.invars)))
            nodes.update(zip(equation.outvars, outputs, strict=True))
        self._place = outer
        return [read(variable) for variable in jaxpr.outvars]

    def _constant(self, value: Any, aval: Any) -> Node:
        traced = trees.is_traced(value)
        plain = not traced and not aval.shape and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        key = (aval.dtype, np.asarray(value).tobytes()) if plain else id(value)
        node = Node("tracer" if traced else "constant", CONSTANT, aval, (), lambda: [value])
        return self._made.setdefault(key, [node])[0]

    def _add(self, jaxpr: core.Jaxpr, equation: Any, inputs: tuple[Node, ...]) -> list[Node]:
        name = _name(equation)
        if name in _CALLS:
            return self.inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)
        if name == "immaterial":
            return [inputs[1]]
        side = functools.reduce(operator.or_, (each.side for each in inputs), CONSTANT)
        key = (equation.primitive, inputs, tuple(equation.params.items()))
        if key not in self._made:
            operation = as_function(jaxpr, equation)
            nodes = [
                Node(name, side, variable.aval, inputs, operation, index, equation, self._place)
                for index, variable in enumerate(equation.outvars)
            ]
            self._made[key] = [self._rewrite(self, node) or node for node in nodes]
        return self._made[key]


def _name(equation: Any) -> str:
    """Name an operation. Of the functions with a derivative of their own, only a few are known to keep to the rules."""
    if "call_jaxpr" not in equation.params or equation.primitive.name in _CALLS:
        return equation.primitive.name
    origin = equation.params["call_jaxpr"].jaxpr.debug_info
    return _trusted().get(origin.func_src_info, f"{origin.func_name}, which has a custom derivative,")


@functools.cache
def _trusted() -> dict[str, str]:
    functions = {"xlogy": special.xlogy, "xlog1py": special.xlog1py, "immaterial": immaterial}
    return {
        equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info: name
        for name, function in functions.items()
        for equation in jax.make_jaxpr(function)(1.0, 1.0).eqns
        if "call_jaxpr" in equation.params
    }
