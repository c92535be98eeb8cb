"""Q, the surrogate that an M-step raises: its gain, its gradient and its curvature."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.engine.expectation import Expectation, infer_all
from jaxem.engine.paths import on_best_path
from jaxem.engine.piecewise import over_terms
from jaxem.engine.problem import Problem
from jaxem.engine.remainder import expected_scores, informed, recall, remainder_gradient
from jaxem.engine.scoring import (
    Builder,
    block_size_for,
    offsets_of,
    remainder_scores,
    with_best_kernel,
)
from jaxem.form import Kernel, Params
from jaxem.latents.discrete import IMPOSSIBLE
from jaxem.latents.latent import MIN_BLOCKS, Inferred, Term
from jaxem.reduction import Block, sum_blocks
from jaxem.tracing import value_and_grad

T = TypeVar("T")


def q_gain(problem: Problem, anchor: Params, expectation: Expectation, params: Params) -> Array:
    """Return Q(params | anchor) - Q(anchor | anchor), prior included, per unit of weight."""
    return q_gain_and_gradient(problem, anchor, expectation, params, with_gradient=False)[0]


def q_gradient(problem: Problem, anchor: Params, expectation: Expectation, params: Params | None = None) -> Params:
    """Return the gradient of `q_gain`. At the anchor, the default, it is also that of the objective."""
    return on_best_path(
        problem,
        lambda problem: q_gain_and_gradient(problem, anchor, expectation, params, with_gain=False)[1],
        trees.all_finite,
    )


def q_gain_and_gradient(
    problem: Problem,
    anchor: Params,
    expectation: Expectation,
    params: Params | None,
    *,
    with_gain: bool = True,
    with_gradient: bool = True,
) -> tuple[Array, Params]:
    """Return both from one pass. XLA would not drop the part that is not wanted, so that is None."""
    at_anchor = params is None
    params, stats = anchor if params is None else params, expectation.stats
    problem = informed(problem, expectation.marginals, expectation.baseline)

    def wanted(gain: Any, gradient: Params) -> tuple[Any, Params]:
        return gain if with_gain else None, gradient if with_gradient else None

    def summarized_part(params: Params) -> Array:
        return problem.log_prior(params) + stats.counts @ offsets_of(problem, params) + problem.form.q(params, stats)

    def block_part(_: Builder, kernel: Kernel, block: Block) -> tuple[Array, Params]:
        probabilities, before, regular = recall(problem, anchor, kernel, block)
        # Batched LAPACK calls of the two evaluations would deadlock a CPU if they ran at once.
        trial, weights, possible = params, probabilities * block.weights[None], probabilities > 0
        if not at_anchor:
            trial, weights = lax.optimization_barrier((trial, weights))
        gain = gradient = None
        if with_gain:
            gain = block.weights @ (expected_scores(probabilities, remainder_scores(problem, trial, block)) - before)
        if with_gradient:
            gradient = remainder_gradient(problem, trial, block, weights, possible, regular)
        return wanted(gain, gradient)

    def term_part(term: Term, block: Block) -> tuple[Array, Params]:
        weights, scores, before = term.read(block)
        if before is None:
            before = scores(anchor) if with_gain else jnp.zeros_like(weights)
        trial, before = (params, before) if at_anchor else lax.optimization_barrier((params, before))
        return wanted(*value_and_grad(lambda params: (weights * (scores(params) - before)).sum(), trial))

    gain, gradient = value_and_grad(summarized_part, params)
    total = wanted(gain - summarized_part(anchor), gradient)
    if problem.expanded is not None:
        own = functools.partial(problem.expanded.q, sums=expectation.sums, anchor=expectation.natural)
        total = jax.tree.map(jnp.add, total, wanted(*value_and_grad(own, params)))
    if problem.scorer.remainder is not None:
        total = jax.tree.map(jnp.add, total, _sum_with_kernel(problem, anchor, block_part))
    for own in over_terms(lambda term: (term.summary or term).total(term_part), problem, expectation):
        total = jax.tree.map(jnp.add, total, own)
    return jax.tree.map(lambda leaf: leaf / problem.survey.total, total)


def squared_scores(
    problem: Problem,
    anchor: Params,
    params: Params,
    pull_back: Callable[[Params], Array],
    expectation: Expectation | None = None,
) -> Array:
    """Estimate the diagonal of the complete-data Fisher information, per unit of weight.

    With a random sign on each row's gradient, the square of a block's sum has the sum of the squares as its mean.
    So one pass gives the estimate, with no gradient per row. `expectation` is the anchor's, if it is at hand.
    """
    inferred = infer_all(problem, anchor) if expectation is None else expectation
    problem = informed(problem, inferred.marginals, expectation and expectation.baseline)

    def squares(build: Builder, kernel: Kernel, block: Block) -> Array:
        x = block.rows.data
        probabilities, _, regular = recall(problem, anchor, kernel, block)
        weights = probabilities * block.weights[None]
        possible = (weights > 1e-20) & (kernel.block(x)[0] > 0.1 * IMPOSSIBLE)
        roots = signed_roots(jnp.where(possible, weights, 0), block)
        trial, possible = lax.optimization_barrier((params, possible))

        def kernel_probe(params: Params) -> Array:
            return jnp.where(possible, roots * build(params).block(x)[0], 0).sum()

        gradient = value_and_grad(kernel_probe, trial)[1]
        if problem.scorer.remainder is not None:
            rest = remainder_gradient(problem, trial, block, roots, possible, regular)
            gradient = jax.tree.map(jnp.add, gradient, rest)
        return pull_back(gradient) ** 2

    total = squared_terms(problem, params, pull_back, inferred)
    if problem.is_enumerated:
        total += _sum_with_kernel(problem, anchor, squares, min_blocks=MIN_BLOCKS)
    return total / problem.survey.total


def squared_terms(
    problem: Problem, params: Params, pull_back: Callable[[Params], Array], inferred: Expectation | Inferred
) -> Any:
    """Return the latent's share of `squared_scores`, not yet divided by the total weight."""

    def term_squares(term: Term, block: Block) -> Array:
        weights, scores, _ = term.read(block)
        roots = signed_roots(weights, block)
        return pull_back(value_and_grad(lambda params: (roots * scores(params)).sum(), params)[1]) ** 2

    return sum(over_terms(lambda term: term.total(term_squares, MIN_BLOCKS), problem, inferred))


def _sum_with_kernel(
    problem: Problem, params: Params, function: Callable[[Builder, Kernel, Block], T], min_blocks: int = 1
) -> T:
    def run(build: Builder, gaps: int) -> T:
        kernel = build(params)
        size = min(block_size_for(problem, kernel), -(-problem.rows.size // min_blocks))
        return sum_blocks(functools.partial(function, build, kernel), problem.rows, size)

    return with_best_kernel(problem, params, functools.partial(offsets_of, problem), run)


def signed_roots(weights: Array, block: Block) -> Array:
    """Return ±√weights, (..., B). The signs are an integer hash, which compiles far faster than random numbers."""
    num_values = math.prod(weights.shape[:-1])
    bits = block.positions.astype(jnp.uint32)[None] * num_values + jnp.arange(num_values, dtype=jnp.uint32)[:, None]
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31 > 0, 1, -1).astype(weights.dtype).reshape(weights.shape) * jnp.sqrt(jnp.abs(weights))
