"""Identities that turn an operation on both the data and the parameters into sums, products and selections.

Each rule sees a new node whose inputs are already rewritten, and returns its replacement or None.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from jaxem.automatic.graph import DATA, MIXED, MOVED, PARAMS, Graph, Node, known, unwrapped
from jaxem.automatic.lookups import as_lookup, indexed
from jaxem.automatic.matrices import without_lapack

# What `splitting` multiplies out.
_POLYNOMIAL = {"add", "add_any", "sub", "neg", "mul", "reduce_sum", "select_n", "convert_element_type", *MOVED}
_HIGHEST_POWER = 4
# The exponential of more than this would overflow or vanish in float32, where that of a sum need not.
_LARGEST_EXPONENT = 40

Halves = tuple[Node, Node]


def rewrite(graph: Graph, node: Node) -> Node | None:
    """Return a simpler equal of a node, if there is one."""
    if node.side != MIXED:
        return without_lapack(graph, node) if node.side == PARAMS and jax.default_backend() == "cpu" else None
    rewritten = _RULES[node.name](graph, node) if node.name in _RULES else None
    if rewritten is not None or node.name in _POLYNOMIAL:
        return rewritten
    lookup = as_lookup(graph, node, {})
    return lookup.node() if lookup else _by_cases(graph, node)


def _by_cases(graph: Graph, node: Node) -> Node | None:
    """Take a logarithm inside a selection, as the gamma density needs."""
    if node.name != "log" or node.inputs[0].name != "select_n":
        return None
    return graph.apply(lambda which, *cases: lax.select_n(which, *map(lax.log, cases)), *node.inputs[0].inputs)


def _halves(graph: Graph, node: Node, *, product: bool) -> Halves | None:
    """Write a value as the product, or the sum, of one of the data and one of the parameters."""
    if node.side != MIXED:
        neutral = graph.apply(lambda: jnp.full(node.shape, int(product), node.aval.dtype))
        return (node, neutral) if node.side == DATA else (neutral, node)
    moves = len(node.inputs) == 1 and (node.name in MOVED or node.name == "convert_element_type")
    if not node.is_float or not (moves or node.name in (("mul",) if product else ("add", "sub", "neg"))):
        return None
    parts = {each: _halves(graph, each, product=product) for each in set(node.inputs)}
    found = [part for each in node.inputs if (part := parts[each])]
    if len(found) < len(node.inputs):
        return None
    data, params = (graph.apply(node.redo, *side) for side in zip(*found, strict=True))
    return data, params


def _factors(graph: Graph, node: Node) -> Halves | None:
    """Return the halves of a product whose logarithm is wanted, unless a table of logarithms will do."""
    return None if node.side != MIXED or as_lookup(graph, node, {}) else _halves(graph, node, product=True)


def _logarithm(graph: Graph, node: Node) -> Node | None:
    halves = _factors(graph, node.inputs[0])
    return halves and graph.apply(lambda data, params: lax.log(data) + lax.log(params), *halves)


def _exponential(graph: Graph, node: Node) -> Node | None:
    halves = _halves(graph, node.inputs[0], product=False)
    for half in halves or ():
        graph.require(lambda half: ~(jnp.abs(half) > _LARGEST_EXPONENT), half)
    return halves and graph.apply(lambda data, params: lax.exp(data) * lax.exp(params), *halves)


def _wave(graph: Graph, node: Node) -> Node | None:
    """Expand the cosine or the sine of a sum, as the von Mises density needs."""
    halves = _halves(graph, node.inputs[0], product=False)
    if node.name == "cos":
        return halves and graph.apply(lambda a, b: lax.cos(a) * lax.cos(b) - lax.sin(a) * lax.sin(b), *halves)
    return halves and graph.apply(lambda a, b: lax.sin(a) * lax.cos(b) + lax.cos(a) * lax.sin(b), *halves)


def _multiplicative(graph: Graph, function: Callable[[Array], Array], operand: Node) -> Node | None:
    """Apply a function for which f(ab) = f(a) f(b)."""
    halves = _halves(graph, operand, product=True)
    return halves and graph.apply(lambda data, params: function(data) * function(params), *halves)


def _root(graph: Graph, node: Node) -> Node | None:
    return _multiplicative(graph, node.redo, node.inputs[0])


def _power(graph: Graph, node: Node) -> Node | None:
    base = node.inputs[0]
    exponent = known(unwrapped(node.inputs[1])) if node.name == "pow" else np.asarray(node.params.get("y", 2))
    if exponent is None or exponent.ndim or base.shape != node.shape or not node.is_float:
        return None
    if exponent == 2 and base.name == "sqrt" and _is_sum_of_squares(base.inputs[0]):
        return base.inputs[0]
    if exponent in range(1, _HIGHEST_POWER + 1):
        return graph.apply(lambda base: functools.reduce(lax.mul, [base] * int(exponent)), base)
    return _multiplicative(graph, lambda base: base ** exponent.item(), base)


def _is_sum_of_squares(node: Node) -> bool:
    return node.name == "reduce_sum" and node.inputs[0].name == "mul" and len(set(node.inputs[0].inputs)) == 1


def _product(graph: Graph, node: Node) -> Node | None:
    """Multiply by a factor one half at a time, which takes fewer features than multiplying it out."""
    if any(each.side != MIXED for each in node.inputs):
        return None
    for factor, other in (node.inputs, node.inputs[::-1]):
        if halves := _halves(graph, factor, product=True):
            return graph.apply(lambda other, data, params: other * data * params, other, *halves)
    return None


def _quotient(graph: Graph, node: Node) -> Node | None:
    numerator, denominator = node.inputs
    if not node.is_float:
        return None
    if denominator.side == MIXED:
        inverse = graph.apply(lambda value: value**-1, denominator)
        # If that has no rule either, it is the division that the user should hear about.
        return None if inverse.name == "integer_pow" else graph.apply(lax.mul, numerator, inverse)
    return graph.apply(lambda numerator, denominator: numerator * (1 / denominator), numerator, denominator)


def _times_logarithm(graph: Graph, node: Node) -> Node:
    log = jnp.log if node.name == "xlogy" else jnp.log1p
    dtype, (left, right) = node.aval.dtype, node.inputs

    def product(left: Array, right: Array) -> Array:
        left = jnp.broadcast_to(left.astype(dtype), node.shape)
        return left * jnp.broadcast_to(log(right.astype(dtype)), node.shape)

    if node.name == "xlogy" and not left.side & PARAMS and (halves := _factors(graph, right)):
        # The data keeps its 0 log 0, as in a count of zero with no exposure.
        return graph.apply(lambda left, data, params: special.xlogy(left, data) + product(left, params), left, *halves)
    return graph.apply(product, left, right)


def _contraction(graph: Graph, node: Node) -> Node | None:
    """Write a matrix product as a sum of products, which keeps a diagonal structure sparse."""
    contracted, batch = node.params["dimension_numbers"]
    shapes = [each.shape for each in node.inputs]
    free = [[axis for axis in range(len(shapes[i])) if axis not in (*contracted[i], *batch[i])] for i in range(2)]
    rank = len(node.shape)
    shape = (*node.shape, *(shapes[0][axis] for axis in contracted[0]))

    def spread(i: int, operand: Array) -> Array:
        first = len(batch[i]) + i * len(free[0])
        axes = [*range(len(batch[i])), *range(first, first + len(free[i])), *range(rank, len(shape))]
        ordered = operand.astype(node.aval.dtype).transpose([*batch[i], *free[i], *contracted[i]])
        return lax.broadcast_in_dim(ordered, [n if axis in axes else 1 for axis, n in enumerate(shape)], axes)

    def contract(left: Array, right: Array) -> Array:
        return lax.reduce_sum(spread(0, left) * spread(1, right), tuple(range(rank, len(shape))))

    return graph.apply(contract, *node.inputs) if node.is_float else None


def _linear(graph: Graph, node: Node) -> Node | None:
    """Replace a linear function of the last operand by its matrix, which keeps any derivative of its own."""
    *others, operand = node.inputs
    size = math.prod(operand.shape)
    if any(each.side & DATA for each in others) or len(node.equation.outvars) > 1 or size > 1024:
        return None

    def multiply(operand: Array, *others: Array) -> Array:
        basis = jnp.eye(size, dtype=operand.dtype).reshape(size, *operand.shape)
        columns = jax.vmap(lambda unit: node.operation(*others, unit)[0])(basis)
        return jnp.tensordot(operand.ravel(), columns, 1)

    return graph.apply(multiply, operand, *others)


def _branches(graph: Graph, node: Node) -> Node:
    which, *operands = node.inputs
    cases = [graph.inline(branch, operands)[node.index] for branch in node.params["branches"]]
    return graph.apply(lax.select_n, which, *cases)


def _selection(graph: Graph, node: Node) -> Node | None:
    """Take apart a condition that joins one on the data with one on the parameters."""
    which, *cases = node.inputs
    which = which.inputs[0] if which.name == "broadcast_in_dim" and not which.inputs[0].shape else which
    if which.side != MIXED or which.name not in ("and", "or", "not") or which.aval.dtype != bool:
        return None
    rules: dict[str, Callable[..., Array]] = {
        "and": lambda no, yes, a, b: jnp.where(a, jnp.where(b, yes, no), no),
        "or": lambda no, yes, a, b: jnp.where(a, yes, jnp.where(b, yes, no)),
        "not": lambda no, yes, a: jnp.where(a, no, yes),
    }
    return graph.apply(rules[which.name], *cases, *which.inputs)


def _equality(graph: Graph, node: Node) -> Node | None:
    """Decide from the data whether a sum of counts times logs of probabilities is zero, as the binomial asks."""

    def vanishes(value: Node) -> Node | None:
        if value.name == "add":
            left, right = map(vanishes, value.inputs)
            return left and right and graph.apply(jnp.logical_and, left, right)
        halves = _halves(graph, value, product=True) if value.side == MIXED else None
        if halves is None:
            return None
        graph.require(lambda counts: (counts == 0) | ~(counts < 1e-6), halves[0])
        graph.require(lambda logs: logs < -1e-30, halves[1])
        return graph.apply(lambda counts: counts == 0, halves[0])

    value, other = node.inputs
    zero = known(unwrapped(other))
    return vanishes(value) if zero is not None and not zero.any() and value.shape == node.shape else None


_RULES: dict[str, Callable[[Graph, Node], Node | None]] = {
    "log": _logarithm,
    "exp": _exponential,
    "mul": _product,
    "div": _quotient,
    "dot_general": _contraction,
    "cond": _branches,
    "select_n": _selection,
    "eq": _equality,
    **dict.fromkeys(("cos", "sin"), _wave),
    **dict.fromkeys(("sqrt", "rsqrt", "abs"), _root),
    **dict.fromkeys(("square", "integer_pow", "pow"), _power),
    **dict.fromkeys(("xlogy", "xlog1py"), _times_logarithm),
    **dict.fromkeys(("gather", "dynamic_slice"), indexed),
    **dict.fromkeys(("triangular_solve", "custom_linear_solve", "cumsum"), _linear),
}
