"""A derivative for a function that masks missing data after its arithmetic. JAX's is NaN: zero times NaN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.automatic.graph import DATA, MIXED, PARAMS, Graph, Node, ancestors, evaluate, known, unwrapped
from jaxem.trees import PyTree

Function = Callable[[PyTree, PyTree, Array], PyTree]


def masked_early(function: Function) -> Function:
    """Return an equal function of `(params, x, z)` in which no NaN of the data meets a parameter."""

    def wrapped(params: PyTree, x: PyTree, z: Array) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(params, x, z)
        sides = [side for side, tree in ((PARAMS, params), (DATA, x), (PARAMS, z)) for _ in jax.tree.leaves(tree)]
        inputs = [Node("input", side, aval) for side, aval in zip(sides, traced.in_avals, strict=True)]
        outputs = Graph(lambda graph, node: None).inline(traced, inputs)
        nodes = ancestors(outputs)
        mixed = [node for node in nodes if node.side == MIXED and node.is_float]
        raw = {each for node in mixed for each in node.inputs if _may_be_nan(each)} if any(map(_masks, mixed)) else ()
        # An operation that looks for NaN inside itself must go on seeing it.
        if traced.effects or not raw or any(_looks_for_nan(node.equation) for node in mixed):
            return function(params, x, z)

        given = dict(zip(inputs, jax.tree.leaves((params, x, z)), strict=True))
        plain = dict(zip(nodes, evaluate(nodes, given), strict=True))
        # The conditions keep their plain values, so they still see what is missing.
        kept = {node: value for node, value in plain.items() if node.side != MIXED or not node.is_float}
        kept |= {node: jnp.where(jnp.isnan(plain[node]), 1, plain[node]) for node in raw}
        pairs = zip(outputs, evaluate(outputs, kept), strict=True)
        values = [
            jnp.where(jnp.isnan(plain[node]), jnp.nan, twin) if node in mixed else plain[node] for node, twin in pairs
        ]
        return jax.tree.unflatten(jax.tree.structure(shapes), values)

    return wrapped


def _masks(node: Node) -> bool:
    """Tell whether the data chooses here between values. A density's test of its support chooses -inf or NaN."""
    if node.name != "select_n" or not node.inputs[0].side & DATA:
        return False
    constants = (known(unwrapped(case)) for case in node.inputs[1:])
    return not any(value is not None and not np.isfinite(value).any() for value in constants)


def _looks_for_nan(equation: Any) -> bool:
    """Tell whether an equation, or any inside it, compares a value with itself or tests that it is finite."""
    if equation is None:
        return False
    name, operands = equation.primitive.name, equation.invars
    if name == "is_finite" or (name in ("eq", "ne") and operands[0] is operands[1]):
        return True
    inner = (getattr(each, "jaxpr", each) for each in jax.tree.leaves(dict(equation.params)))
    return any(_looks_for_nan(each) for jaxpr in inner for each in getattr(jaxpr, "eqns", ()))


def _may_be_nan(node: Node) -> bool:
    """Tell whether this is real data that the function has not masked yet."""
    masked = (each.name == "select_n" and each.is_float for each in ancestors([node]))
    return node.side == DATA and node.is_float and not any(masked)
