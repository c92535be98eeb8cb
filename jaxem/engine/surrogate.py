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
from jaxem.engine.problem import Problem
from jaxem.engine.scoring import (
    Builder,
    block_size_for,
    infer,
    offsets_of,
    remainder_scores,
    with_best_kernel,
)
from jaxem.form import Kernel, Params
from jaxem.latents.discrete import IMPOSSIBLE
from jaxem.latents.latent import MIN_BLOCKS, Inferred, Term
from jaxem.reduction import Block, sum_blocks
from jaxem.tracing import shortcut

T = TypeVar("T")


def q_gain(problem: Problem, anchor: Params, expectation: Expectation, params: Params) -> Array:
    """Return Q(params | anchor) - Q(anchor | anchor), prior included, per unit of weight."""
    return q_gain_and_gradient(problem, anchor, expectation, params, with_gradient=False)[0]


def q_gradient(problem: Problem, anchor: Params, expectation: Expectation, params: Params | None = None) -> Params:
    """Return the gradient of `q_gain`. At the anchor, the default, it is also that of the objective."""
    return q_gain_and_gradient(problem, anchor, expectation, params, with_gain=False)[1]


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
    problem = problem.with_posterior(expectation.marginals)

    def wanted(gain: Any, gradient: Params) -> tuple[Any, Params]:
        return gain if with_gain else None, gradient if with_gradient else None

    def summarized_part(params: Params) -> Array:
        return problem.log_prior(params) + stats.counts @ offsets_of(problem, params) + problem.form.q(params, stats)

    def block_part(_: Builder, kernel: Kernel, block: Block) -> tuple[Array, Params]:
        before = remainder_scores(problem, anchor, block)
        posterior = infer(problem, kernel.block(block.rows.data)[0] + before, block)
        # Batched LAPACK calls of the two evaluations would deadlock a CPU if they ran at once.
        trial, weights = params, posterior.responsibilities
        if not at_anchor:
            trial, weights = lax.optimization_barrier((trial, weights))
        possible = (posterior.probabilities > 0) & jnp.isfinite(before)
        gain = gradient = None
        if with_gain:
            after = remainder_scores(problem, trial, block)
            gain = (weights * jnp.where(possible, after - before, 0)).sum()
        if with_gradient:
            gradient = _remainder_gradient(problem, trial, block, weights, possible, _all_moderate(before))
        return wanted(gain, gradient)

    def term_part(term: Term, block: Block) -> tuple[Array, Params]:
        weights, scores, before = term.read(block)
        if before is None:
            before = scores(anchor) if with_gain else jnp.zeros_like(weights)
        trial, before = (params, before) if at_anchor else lax.optimization_barrier((params, before))
        return wanted(*_value_and_grad(lambda params: (weights * (scores(params) - before)).sum(), trial))

    gain, gradient = _value_and_grad(summarized_part, params)
    total = wanted(gain - summarized_part(anchor), gradient)
    if problem.form.remainder is not None:
        total = jax.tree.map(jnp.add, total, _sum_with_kernel(problem, anchor, block_part))
    for term in _terms(problem, expectation):
        total = jax.tree.map(jnp.add, total, sum_blocks(functools.partial(term_part, term), term.rows, term.size))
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
    problem = problem.with_posterior(inferred.marginals)

    def squares(build: Builder, kernel: Kernel, block: Block) -> Array:
        x = block.rows.data
        scores = kernel.block(x)[0] + remainder_scores(problem, anchor, block)
        posterior = infer(problem, scores, block)
        possible = (posterior.responsibilities > 1e-20) & (scores > 0.1 * IMPOSSIBLE)
        roots = jnp.where(possible, jnp.sqrt(jnp.maximum(posterior.responsibilities, 1e-20)), 0)
        roots *= _random_signs(roots.shape, block)
        trial, possible = lax.optimization_barrier((params, possible))

        def kernel_probe(params: Params) -> Array:
            return jnp.where(possible, roots * build(params).block(x)[0], 0).sum()

        gradient = _value_and_grad(kernel_probe, trial)[1]
        if problem.form.remainder is not None:
            rest = _remainder_gradient(problem, trial, block, roots, possible, _all_moderate(scores))
            gradient = jax.tree.map(jnp.add, gradient, rest)
        return pull_back(gradient) ** 2

    def term_squares(term: Term, block: Block) -> Array:
        weights, scores, _ = term.read(block)
        roots = jnp.sqrt(jnp.abs(weights)) * _random_signs(weights.shape, block)
        return pull_back(_value_and_grad(lambda params: (roots * scores(params)).sum(), params)[1]) ** 2

    parts = [
        sum_blocks(functools.partial(term_squares, term), term.rows, min(term.size, -(-term.rows.size // MIN_BLOCKS)))
        for term in _terms(problem, inferred)
    ]
    if problem.is_enumerated:
        parts.append(_sum_with_kernel(problem, anchor, squares, min_blocks=MIN_BLOCKS))
    return sum(parts) / problem.survey.total


def _terms(problem: Problem, inferred: Expectation | Inferred) -> list[Term]:
    return [] if problem.is_local else problem.model.latent.terms(problem.subject, inferred.belief)


def _sum_with_kernel(
    problem: Problem, params: Params, function: Callable[[Builder, Kernel, Block], T], min_blocks: int = 1
) -> T:
    def run(build: Builder, gaps: int) -> T:
        kernel = build(params)
        size = min(block_size_for(problem, kernel), -(-problem.rows.size // min_blocks))
        return sum_blocks(functools.partial(function, build, kernel), problem.rows, size)

    return with_best_kernel(problem, params, functools.partial(offsets_of, problem), run)


def _remainder_gradient(
    problem: Problem, params: Params, block: Block, weights: Array, possible: Array, regular: Array
) -> Params:
    """Return the gradient of the remainder's scores summed with weights (K, B), over the `possible` pairs.

    In a `regular` block every score is finite, so the other pairs need no stand-ins.
    """
    remainder, latent, x = problem.form.remainder, problem.enumerated, block.rows.data
    assert remainder is not None

    def differentiate(weights: Array, tabulate: Callable[[Params], Array]) -> Params:
        return _value_and_grad(lambda params: (weights * tabulate(params).astype(weights.dtype)).sum(), params)[1]

    def quickly() -> Params:
        return differentiate(weights, lambda params: latent.tabulate_all(remainder, params, x, for_gradient=True))

    def safely() -> Params:
        masked = jnp.where(possible, weights, 0)
        gradient = differentiate(masked, lambda params: latent.tabulate_where(remainder, params, x, possible))
        return trees.select(possible.any(), gradient, trees.zeros_like(gradient))

    return shortcut(regular, quickly, safely) if problem.is_large else safely()


def _all_moderate(scores: Array) -> Array:
    """Tell whether all scores are so far from overflow that their derivatives are finite too."""
    return jnp.abs(lax.stop_gradient(scores)).sum() < 1e15


def _value_and_grad(function: Callable[[Params], Array], params: Params) -> tuple[Array, Params]:
    """Like `jax.value_and_grad`, with zeros for integer leaves."""
    value, gradient = jax.value_and_grad(function, allow_int=True)(params)
    return value, jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, value.dtype) if leaf.dtype == jax.dtypes.float0 else leaf, gradient
    )


def _random_signs(shape: tuple[int, ...], block: Block) -> Array:
    """Return ±1, (..., B), from an integer hash: it compiles far faster than a random number generator."""
    num_values = math.prod(shape[:-1])
    bits = block.positions.astype(jnp.uint32)[None] * num_values + jnp.arange(num_values, dtype=jnp.uint32)[:, None]
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31 > 0, 1, -1).astype(block.weights.dtype).reshape(shape)
