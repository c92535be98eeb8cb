"""Q, the surrogate that an M-step raises: its gain, its gradient and its curvature."""

import dataclasses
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
from jaxem.reduction import Block, map_blocks, sum_blocks
from jaxem.rows import tiled, untiled
from jaxem.tracing import shortcut, written_out

T = TypeVar("T")

# 64 MB in float32.
_MOST_KEPT = 1 << 24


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
    problem = problem.with_posterior(expectation.marginals)

    def wanted(gain: Any, gradient: Params) -> tuple[Any, Params]:
        return gain if with_gain else None, gradient if with_gradient else None

    def summarized_part(params: Params) -> Array:
        return problem.log_prior(params) + stats.counts @ offsets_of(problem, params) + problem.form.q(params, stats)

    def block_part(_: Builder, kernel: Kernel, block: Block) -> tuple[Array, Params]:
        if block.rows.extras is None or block.rows.posterior is None:
            probabilities, before, regular = _at_anchor(problem, anchor, kernel, block)
        else:
            probabilities, (before, regular) = written_out(untiled(block.rows.posterior)), block.rows.extras
        # Batched LAPACK calls of the two evaluations would deadlock a CPU if they ran at once.
        trial, weights, possible = params, probabilities * block.weights[None], probabilities > 0
        if not at_anchor:
            trial, weights = lax.optimization_barrier((trial, weights))
        gain = gradient = None
        if with_gain:
            gain = block.weights @ (_expected(probabilities, remainder_scores(problem, trial, block)) - before)
        if with_gradient:
            gradient = _remainder_gradient(problem, trial, block, weights, possible, regular.all())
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
        known = dataclasses.replace(problem, rows=dataclasses.replace(problem.rows, extras=expectation.baseline))
        total = jax.tree.map(jnp.add, total, _sum_with_kernel(known, anchor, block_part))
    for term in _terms(problem, expectation):
        total = jax.tree.map(jnp.add, total, (term.summary or term).total(term_part))
    return jax.tree.map(lambda leaf: leaf / problem.survey.total, total)


def with_baseline(problem: Problem, anchor: Params, expectation: Expectation) -> Expectation:
    """Keep the posterior and the remainder's expected scores, if they fit, so that no pass for Q repeats them."""
    rows = problem.with_posterior(expectation.marginals).rows
    held = rows.posterior is not None and not rows.is_streamed
    fits = held or rows.size * problem.model.latent.num_values <= _MOST_KEPT
    if problem.scorer.remainder is None or not problem.is_large or not fits:
        return expectation

    def run(build: Builder, gaps: int) -> tuple[Array, tuple[Array, Array]]:
        kernel = build(anchor)

        def visit(block: Block) -> tuple[Array, tuple[Array, Array]]:
            probabilities, before, regular = _at_anchor(problem, anchor, kernel, block)
            return tiled(probabilities, rows.num_lanes), (before, jnp.broadcast_to(regular, before.shape))

        return map_blocks(visit, rows, block_size_for(problem, kernel))

    marginals, baseline = with_best_kernel(problem, anchor, functools.partial(offsets_of, problem), run)
    return expectation._replace(marginals=marginals, baseline=baseline)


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
        roots = signed_roots(jnp.where(possible, posterior.responsibilities, 0), block)
        trial, possible = lax.optimization_barrier((params, possible))

        def kernel_probe(params: Params) -> Array:
            return jnp.where(possible, roots * build(params).block(x)[0], 0).sum()

        gradient = value_and_grad(kernel_probe, trial)[1]
        if problem.scorer.remainder is not None:
            rest = _remainder_gradient(problem, trial, block, roots, possible, _all_moderate(scores))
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

    return sum(term.total(term_squares, MIN_BLOCKS) for term in _terms(problem, inferred))


def _at_anchor(problem: Problem, anchor: Params, kernel: Kernel, block: Block) -> tuple[Array, Array, Array]:
    """Return the posterior of the possible pairs, each row's expected remainder, and whether the block is regular."""
    scores = remainder_scores(problem, anchor, block)
    posterior = infer(problem, kernel.block(block.rows.data)[0] + scores, block)
    probabilities = jnp.where(jnp.isfinite(scores), posterior.probabilities, 0)
    return probabilities, _expected(probabilities, scores), _all_moderate(scores)


def _expected(probabilities: Array, scores: Array) -> Array:
    return (probabilities * jnp.where(probabilities > 0, scores, 0)).sum(0)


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
    remainder, latent, x = problem.scorer.remainder, problem.enumerated, block.rows.data
    assert remainder is not None

    def differentiate(weights: Array, tabulate: Callable[[Params], Array]) -> Params:
        return value_and_grad(lambda params: (weights * tabulate(params).astype(weights.dtype)).sum(), params)[1]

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


def value_and_grad(function: Callable[[Params], Array], params: Params) -> tuple[Array, Params]:
    """Like `jax.value_and_grad`, with zeros for integer leaves."""
    value, gradient = jax.value_and_grad(function, allow_int=True)(params)
    return value, jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, value.dtype) if leaf.dtype == jax.dtypes.float0 else leaf, gradient
    )


def signed_roots(weights: Array, block: Block) -> Array:
    """Return ±√weights, (..., B). The signs are an integer hash, which compiles far faster than random numbers."""
    num_values = math.prod(weights.shape[:-1])
    bits = block.positions.astype(jnp.uint32)[None] * num_values + jnp.arange(num_values, dtype=jnp.uint32)[:, None]
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31 > 0, 1, -1).astype(weights.dtype).reshape(weights.shape) * jnp.sqrt(jnp.abs(weights))
