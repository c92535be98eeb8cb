"""Scoring a block of rows: which kernel to use, and the remainder that goes with it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxem.automatic.masks import masked_early
from jaxem.engine.problem import Problem
from jaxem.form import Kernel, Params, Setting, cancellation_limit
from jaxem.latents.discrete import Posterior
from jaxem.latents.latent import Subject
from jaxem.reduction import Block, block_size, map_blocks
from jaxem.rows import tiled
from jaxem.tracing import first_applicable
from jaxem.trees import PyTree

T = TypeVar("T")
Builder = Callable[[Params], Kernel]


def for_gaps(problem: Problem, function: Callable[[int], T]) -> T:
    """Call `function` with a static bound on the missing entries of a row."""
    return first_applicable([(holds, functools.partial(function, gaps)) for holds, gaps in _bounds_on_gaps(problem)])


def with_best_kernel(
    problem: Problem, params: Params, offsets: Callable[[Params], Array], run: Callable[[Builder, int], T]
) -> T:
    """Call `run` with the fastest way to build a kernel that is accurate at `params`, and the bound on the gaps."""

    def ways(holds: Array | bool, gaps: int) -> Iterator[tuple[Array | bool, Callable[[], T]]]:
        def exact(params: Params) -> Kernel:
            return problem.scorer.kernel(params, Setting(offsets(params), gaps))

        def fast(params: Params) -> Any:
            return fast_kernel_of(problem, params, Setting(offsets(params), gaps))

        if (kernel := fast(params)) is not None:
            yield holds & is_trusted(problem, kernel), lambda: run(fast, gaps)
        yield holds, lambda: run(exact, gaps)

    return first_applicable([way for bound in _bounds_on_gaps(problem) for way in ways(*bound)])


def fast_kernel_of(problem: Problem, params: Params, setting: Setting) -> Kernel | None:
    """Return the form's fast kernel, if it has one and it is worth compiling."""
    kernel = problem.scorer.fast_kernel(params, setting) if problem.is_large else None
    # Only a row that makes its own choice can be rescored.
    chooses = problem.is_local and problem.rows.posterior is None
    return None if kernel is not None and kernel.rescore and not chooses else kernel


def is_trusted(problem: Problem, kernel: Kernel) -> Array:
    """Tell whether a fast kernel's cancellation is small enough."""
    cancellation = 0.0 if callable(kernel.cancellation) else kernel.cancellation
    return jnp.all(jnp.asarray(cancellation) < cancellation_limit(problem.rows.dtype))


def offsets_of(problem: Problem, params: Params) -> Array:
    """Return what a fit adds to each value's scores, (K,): minus the penalty."""
    penalty = problem.form.penalty(params, problem.summary)
    if penalty is None:
        return jnp.zeros(problem.model.latent.num_values, problem.rows.dtype)
    return -penalty if problem.floored is None else jnp.where(problem.floored, -penalty, 0)


def block_size_for(problem: Problem, kernel: Kernel) -> int:
    """Return how many rows to score at once."""
    return block_size(problem.rows.size, _width(problem, kernel), least=0 if problem.scorer.remainder is None else 2048)


def run_kernel(
    problem: Problem, params: Params, kernel: Kernel, block: Block
) -> tuple[Posterior, Callable[[Posterior], PyTree]]:
    """Return a block's posterior, and the function from that to its sums."""
    scores, accumulate = kernel.block(block.rows.data)
    posterior = infer(problem, _with_remainder(problem, params, scores, block), block)
    if kernel.rescore is not None and posterior.choices is not None:
        posterior = posterior._replace(log_evidence=kernel.rescore(block.rows.data, posterior.choices))
    return posterior, accumulate


def infer(problem: Problem, scores: Array, block: Block) -> Posterior:
    """Normalize a block's scores."""
    return problem.enumerated.infer(scores, block.rows, block.weights)


def remainder_scores(problem: Problem, params: Params, block: Block) -> Array:
    """Return the part of the scores that takes the general path, (K, B), or a zero."""
    remainder = problem.scorer.remainder
    if remainder is None:
        return jnp.zeros((1, 1), problem.rows.dtype)
    return problem.enumerated.tabulate(masked_early(remainder), params, block.rows.data).astype(problem.rows.dtype)


def scores_of(problem: Problem, params: Params, block: Block) -> Array:
    """Return the scores, (K, B), of a few rows, without the base."""

    def compute(gaps: int) -> Array:
        kernel = problem.scorer.kernel(params, Setting(offsets_of(problem, params), gaps))

        def visit(block: Block) -> Array:
            return _with_remainder(problem, params, kernel.block(block.rows.data)[0], block).T

        return map_blocks(visit, block.rows, block_size(block.rows.size, _width(problem, kernel))).T

    return for_gaps(problem, compute)


def with_subject(problem: Problem, params: Params, function: Callable[[Subject], T], *, fitting: bool) -> T:
    """Call `function` with what the latent works on. Scores have the penalty if `fitting`, and else the base."""
    if not problem.is_enumerated:
        return for_gaps(problem, lambda gaps: function(problem.with_gaps(gaps).subject))
    rows, zeros = problem.rows, jnp.zeros(problem.model.latent.num_values, problem.rows.dtype)

    def tabulate(build: Builder, gaps: int) -> Array:
        kernel = build(params)

        def visit(block: Block) -> Array:
            scores = _with_remainder(problem, params, kernel.block(block.rows.data)[0], block)
            base = None if fitting else problem.scorer.base(block.rows.data)
            scores = problem.enumerated.restrict(scores if base is None else scores + base[None], block.rows)
            return tiled(scores, rows.num_lanes)

        return map_blocks(visit, rows, block_size_for(problem, kernel))

    scores = with_best_kernel(problem, params, lambda at: offsets_of(problem, at) if fitting else zeros, tabulate)
    return function(problem.subject._replace(scores=scores))


def _bounds_on_gaps(problem: Problem) -> list[tuple[Array | bool, int]]:
    rows = problem.rows
    return [(~problem.survey.incomplete, 0), (True, rows.num_columns)] if rows.gaps is None else [(True, rows.gaps)]


def _width(problem: Problem, kernel: Kernel) -> int:
    if problem.scorer.remainder is None:
        return kernel.width
    return kernel.width + problem.model.latent.num_values * problem.rows.num_columns


def _with_remainder(problem: Problem, params: Params, scores: Array, block: Block) -> Array:
    return scores if problem.scorer.remainder is None else scores + remainder_scores(problem, params, block)
