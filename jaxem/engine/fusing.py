"""A pass on a Hopper GPU, where fused kernels stand in for the products of a `Linear` block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import hopper
from jaxem.engine.problem import Problem
from jaxem.engine.scoring import infer
from jaxem.form import Kernel, Linear
from jaxem.reduction import Block, block_size, sum_blocks, weighted
from jaxem.tracing import differentiated_as, without_derivatives
from jaxem.trees import PyTree

# With fewer, most of each tile would be padding.
_FEWEST_VALUES, _FEWEST_FEATURES, _FEWEST_ROWS = 32, 16, 1 << 15


Sums = tuple[Array, PyTree]


def fused_if_possible(problem: Problem, kernel: Kernel, plainly: Callable[[], Sums]) -> tuple[Array, PyTree, Array]:
    """Return the log evidence and the kernel's sums, as `plainly` does, and whether they kept float32's accuracy."""

    def plain() -> tuple[Array, PyTree, Array]:
        return *plainly(), jnp.array(True)

    def fused() -> tuple[Array, PyTree, Array]:
        return lax.platform_dependent(cuda=lambda: fused_sums(problem, kernel), default=plain)

    return differentiated_as(without_derivatives(fused), plain()) if _can_fuse(problem, kernel) else plain()


def _can_fuse(problem: Problem, kernel: Kernel) -> bool:
    """Tell whether the kernel's product alone gives each row's posterior, on enough work and on one such card."""
    rows, block = problem.rows, kernel.block
    if not isinstance(block, Linear) or rows.dtype != jnp.float32 or not hopper.is_enabled():
        return False
    count, width = block.natural.shape
    return (
        count >= _FEWEST_VALUES
        and width > _FEWEST_FEATURES
        and rows.size >= _FEWEST_ROWS
        and problem.is_local
        and problem.model.latent.hard == (kernel.rescore is not None)
        and all(other is None for other in (problem.scorer.remainder, rows.labels, rows.posterior))
        # The compiler cannot cut a kernel into shards.
        and (rows.layout is None or jax.device_count() == 1)
    )


def fused_sums(problem: Problem, kernel: Kernel) -> tuple[Array, PyTree, Array]:
    """Make the pass on the fused kernels."""
    from jaxem.hopper import blocks

    linear = kernel.block
    assert isinstance(linear, Linear)

    def visit(block: Block) -> tuple[Array, PyTree, Array]:
        x = block.rows.data
        operands = blocks.split(linear, x)
        if kernel.rescore is None:
            evidence, sums = blocks.softly(operands, block.weights)
        else:
            # Once the choices are replaced, nothing reads these scores, and they are never computed.
            (scores, accumulate), choices = linear(x), blocks.choices(operands)
            evidence = kernel.rescore(x, choices)
            sums = accumulate(infer(problem, scores, block)._replace(choices=choices))
        return weighted(evidence, block.weights).sum(), sums, jnp.where(operands.accurate, 0, 1)

    # Only a soft pass stores its scores. Kernels this fast need long blocks to outweigh their launches.
    width = linear.natural.shape[1] + len(linear.natural) * (kernel.rescore is None)
    evidence, sums, faults = sum_blocks(visit, problem.rows, block_size(problem.rows.size, width // 4))
    return evidence, sums, faults == 0
