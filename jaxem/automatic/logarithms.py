"""A derivative for 0 log 0. JAX's is NaN, and in float32 the sigmoid of 17 is already a probability of exactly 1."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

from jaxem.automatic.graph import DATA, PARAMS, Graph, Node, ancestors, evaluate
from jaxem.trees import PyTree


def call_differentiably(function: Callable[..., Array], params: PyTree, x: PyTree, z: Array) -> Array:
    """Return `function(params, x, z)`, in which a count of zero times any logarithm has a derivative of zero."""
    traced = jax.make_jaxpr(function)(params, x, z)
    sides = [side for side, tree in ((PARAMS, params), (DATA, x), (PARAMS, z)) for _ in jax.tree.leaves(tree)]
    inputs = [Node("input", side, aval) for side, aval in zip(sides, traced.in_avals, strict=True)]
    outputs = Graph(_guarded).inline(traced, inputs)
    if traced.effects or not any(node.name == "guarded" for node in ancestors(outputs)):
        return function(params, x, z)
    return evaluate(outputs, dict(zip(inputs, jax.tree.leaves((params, x, z)), strict=True)))[0]


def _guarded(graph: Graph, node: Node) -> Node | None:
    if node.name not in ("xlogy", "xlog1py") or node.inputs[0].side & PARAMS or not node.inputs[1].side & PARAMS:
        return None
    function, pole = (special.xlogy, 0) if node.name == "xlogy" else (special.xlog1py, -1)
    # Nearer than this, a third derivative overflows.
    margin = float(jnp.finfo(node.aval.dtype).tiny) ** 0.3

    def operation(count: Array, value: Array) -> list[Array]:
        return [function(count, jnp.where((count == 0) & (value - pole < margin), 1, value))]

    return dataclasses.replace(node, name="guarded", operation=operation)
