"""Factorizations of the parameters without LAPACK, whose batched calls are slow on a CPU and can deadlock it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import linalg
from jaxem.automatic.graph import Graph, Node

LAPACK = {"cholesky", "triangular_solve", "lu", "custom_linear_solve", "eigh", "svd", "qr"}


def without_lapack(graph: Graph, node: Node) -> Node | None:
    """Rewrite the two operations of a normal density, on the side of the parameters."""
    if node.name == "cholesky" and _is_symmetrized(node.inputs[0]):
        return graph.apply(lambda matrices: linalg.factor(matrices)[0], *node.inputs)
    if node.name != "triangular_solve" or not node.is_float:
        return None
    options = node.params

    def solve(matrices: Array, right: Array) -> Array:
        lower = jnp.tril(matrices if options["lower"] else matrices.mT, -int(options["unit_diagonal"]))
        inverses = _invert_lower(lower + linalg.identity_like(lower) if options["unit_diagonal"] else lower)
        inverses = inverses.mT if options["lower"] == options["transpose_a"] else inverses
        return inverses @ right if options["left_side"] else right @ inverses

    return graph.apply(solve, *node.inputs)


def _is_symmetrized(node: Node) -> bool:
    """Recognize (A + Aᵀ) / 2. Of any other matrix, LAPACK reads one triangle alone."""
    terms = node.inputs[0].inputs if node.name == "div" and node.inputs[0].name == "add" else ()
    return bool(terms) and terms[1].name == "transpose" and terms[1].inputs == terms[:1]


@jax.custom_jvp
def _invert_lower(matrices: Array) -> Array:
    """Invert lower triangular matrices, doubling the size of the diagonal blocks that are done."""
    size = matrices.shape[-1]
    inverses = linalg.identity_like(matrices) / linalg.diagonal(matrices)[..., None]
    rows, columns = np.indices((size, size))
    for level in range((size - 1).bit_length()):
        joining = np.broadcast_to((rows ^ columns) >> level == 1, matrices.shape)
        inverses -= inverses @ jnp.where(joining, matrices, 0) @ inverses
    return inverses


@_invert_lower.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverses = _invert_lower(*primals)
    return inverses, -inverses @ tangents[0] @ inverses
