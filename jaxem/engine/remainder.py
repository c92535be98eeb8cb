"""The share of Q that takes the general path: what a pass needs of the E-step, and the gradient in one block."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.automatic.masks import masked_early
from jaxem.engine.expectation import Expectation
from jaxem.engine.problem import Problem
from jaxem.engine.scoring import Builder, block_size_for, infer, offsets_of, remainder_scores, with_best_kernel
from jaxem.form import Kernel, Params
from jaxem.parts import MOST_KEPT
from jaxem.reduction import Block, map_blocks
from jaxem.rows import tiled, untiled
from jaxem.tracing import shortcut, value_and_grad, written_out
from jaxem.trees import PyTree


def recall(problem: Problem, anchor: Params, kernel: Kernel, block: Block) -> tuple[Array, Array, Array]:
    """Return the posterior of the possible pairs, each row's expected remainder, and whether the block is regular.

    In a regular block all scores are so far from overflow that their derivatives are finite too.
    """
    rows = block.rows
    if rows.extras is not None and rows.posterior is not None:
        return written_out(untiled(rows.posterior)), rows.extras[0], rows.extras[1].all()
    scores = remainder_scores(problem, anchor, block)
    posterior = infer(problem, kernel.block(rows.data)[0] + scores, block)
    probabilities = jnp.where(jnp.isfinite(scores), posterior.probabilities, 0)
    return probabilities, expected_scores(probabilities, scores), jnp.abs(lax.stop_gradient(scores)).sum() < 1e15


def with_baseline(problem: Problem, anchor: Params, expectation: Expectation) -> Expectation:
    """Keep what `recall` computes, if it fits, so that no pass of an M-step scores the old parameters again."""
    rows = problem.with_posterior(expectation.marginals).rows
    held = rows.posterior is not None and not rows.is_streamed
    fits = held or rows.size * problem.model.latent.num_values <= MOST_KEPT
    if problem.scorer.remainder is None or not problem.is_large or not fits:
        return expectation

    def run(build: Builder, gaps: int) -> PyTree:
        kernel = build(anchor)

        def visit(block: Block) -> PyTree:
            probabilities, before, regular = recall(problem, anchor, kernel, block)
            return tiled(probabilities, rows.num_lanes), (before, jnp.broadcast_to(regular, before.shape))

        return map_blocks(visit, rows, block_size_for(problem, kernel))

    marginals, baseline = with_best_kernel(problem, anchor, functools.partial(offsets_of, problem), run)
    return expectation._replace(marginals=marginals, baseline=baseline)


def informed(problem: Problem, marginals: Array | None, baseline: PyTree) -> Problem:
    """Return the problem whose rows hold what is known of the E-step."""
    problem = problem.with_posterior(marginals)
    return dataclasses.replace(problem, rows=dataclasses.replace(problem.rows, extras=baseline))


def expected_scores(probabilities: Array, scores: Array) -> Array:
    """Return each row's expectation of scores (K, B), which may be anything where they have no probability."""
    return (probabilities * jnp.where(probabilities > 0, scores, 0)).sum(0)


def remainder_gradient(
    problem: Problem, params: Params, block: Block, weights: Array, possible: Array, regular: Array
) -> Params:
    """Return the gradient of the remainder's scores summed with weights (K, B), over the `possible` pairs.

    In a `regular` block the other pairs need no stand-ins.
    """
    assert problem.scorer.remainder is not None
    remainder, latent, x = masked_early(problem.scorer.remainder), problem.enumerated, block.rows.data

    def differentiate(weights: Array, tabulate: Callable[[Params], Array]) -> Params:
        return value_and_grad(lambda params: (weights * tabulate(params).astype(weights.dtype)).sum(), params)[1]

    def quickly() -> Params:
        return differentiate(weights, lambda params: latent.tabulate_all(remainder, params, x, for_gradient=True))

    def safely() -> Params:
        masked = jnp.where(possible, weights, 0)
        gradient = differentiate(masked, lambda params: latent.tabulate_where(remainder, params, x, possible))
        return trees.select(possible.any(), gradient, trees.zeros_like(gradient))

    return shortcut(regular, quickly, safely) if problem.is_large else safely()
