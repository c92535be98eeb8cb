"""The E-step over all the data, and the function Q that it defines."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.engine.problem import Problem, weighted
from jaxem.engine.reduction import Block, block_size, map_blocks, sum_blocks
from jaxem.form import Kernel, Params, Setting, Statistics, cancellation_limit
from jaxem.latents.discrete import IMPOSSIBLE, Posterior
from jaxem.tracing import shortcut
from jaxem.trees import PyTree

T = TypeVar("T")
Builder = Callable[[Params], Kernel]

# Each attempt moves the kernel's pivot to the last attempt's mean, which gains a float's digits.
_ATTEMPTS = 3


class Expectation(NamedTuple):
    """The outcome of an E-step.

    Attributes:
        objective: the weighted log-likelihood with the penalty and the log prior.
        log_likelihood: the same without them; NaN where that would take another pass.
        noise: how much of the objective may be rounding.
    """

    objective: Array
    log_likelihood: Array
    noise: Array
    stats: Statistics


class _Totals(NamedTuple):
    evidence: Array
    cancelled: Array
    stats: Statistics
    accurate: Array


def expect(problem: Problem, params: Params, *, settled: bool = False) -> Expectation:
    """Run the E-step: one pass, and another only where the first was not accurate.

    That cannot happen where the parameters have `settled`, and knowing so makes a far smaller program.
    """
    offsets = _offsets(problem, params)
    totals = for_gaps(problem, lambda gaps: _guarded_pass(problem, params, Setting(offsets, gaps), settled))
    evidence, counts = totals.evidence + problem.constant, totals.stats.counts
    # The penalty comes off to first order, which is exact to rounding if it is nearly the same for all values.
    spread = jnp.where(counts > 0, offsets - counts @ offsets / problem.survey.total, 0)
    exact = (spread**2 < problem.eps * (1 + abs(evidence) / problem.survey.total)).all()
    log_likelihood = jnp.where(exact, evidence - counts @ offsets, jnp.nan)
    log_prior = problem.log_prior(params)
    magnitude = abs(totals.evidence) + abs(problem.constant) + abs(log_prior) + totals.cancelled
    # The last term carries an invalid weight into the objective.
    objective = evidence + log_prior + 0 * problem.survey.total
    noise = 2 * problem.eps * magnitude
    if problem.form.remainder is not None:
        # The barrier keeps this evaluation's LAPACK calls apart from those of the pass.
        noise, probed = lax.optimization_barrier(lax.stop_gradient((noise, params)))
        noise += counts @ _remainder_noise(problem, probed)
    return Expectation(objective, log_likelihood, lax.stop_gradient(noise), totals.stats)


def q_gain(problem: Problem, anchor: Params, stats: Statistics, params: Params) -> Array:
    """Return Q(params | anchor) - Q(anchor | anchor), prior included, per unit of weight."""
    return q_gain_and_gradient(problem, anchor, stats, params, with_gradient=False)[0]


def q_gradient(problem: Problem, anchor: Params, stats: Statistics, params: Params | None = None) -> Params:
    """Return the gradient of `q_gain`. At the anchor, the default, it is also that of the objective."""
    return q_gain_and_gradient(problem, anchor, stats, params, with_gain=False)[1]


def q_gain_and_gradient(
    problem: Problem,
    anchor: Params,
    stats: Statistics,
    params: Params | None,
    *,
    with_gain: bool = True,
    with_gradient: bool = True,
) -> tuple[Array, Params]:
    """Return both from one pass. XLA would not drop the part that is not wanted, so that is None."""
    at_anchor = params is None
    params = anchor if params is None else params

    def wanted(gain: Any, gradient: Params) -> tuple[Any, Params]:
        return gain if with_gain else None, gradient if with_gradient else None

    def summarized_part(params: Params) -> Array:
        return problem.log_prior(params) + stats.counts @ _offsets(problem, params) + problem.form.q(params, stats)

    def block_part(_: Builder, kernel: Kernel, block: Block) -> tuple[Array, Params]:
        before = _remainder_scores(problem, anchor, block)
        posterior = _infer(problem, kernel.block(block.rows.data)[0] + before, block)
        # Batched LAPACK calls of the two evaluations would deadlock a CPU if they ran at once.
        trial, weights = params, posterior.responsibilities
        if not at_anchor:
            trial, weights = lax.optimization_barrier((trial, weights))
        possible = (posterior.probabilities > 0) & jnp.isfinite(before)
        gain = gradient = None
        if with_gain:
            after = _remainder_scores(problem, trial, block)
            gain = (weights * jnp.where(possible, after - before, 0)).sum()
        if with_gradient:
            gradient = _remainder_gradient(problem, trial, block, weights, possible, _all_moderate(before))
        return wanted(gain, gradient)

    gain, gradient = _value_and_grad(summarized_part, params)
    total = wanted(gain - summarized_part(anchor), gradient)
    if problem.form.remainder is not None:
        total = jax.tree.map(jnp.add, total, _sum_with_kernel(problem, anchor, block_part))
    return jax.tree.map(lambda leaf: leaf / problem.survey.total, total)


def squared_scores(problem: Problem, anchor: Params, params: Params, pull_back: Callable[[Params], Array]) -> Array:
    """Estimate the diagonal of the complete-data Fisher information, per unit of weight.

    With a random sign on each row's gradient, the square of a block's sum has the sum of the squares as its mean.
    So one pass gives the estimate, with no gradient per row.
    """

    def squares(build: Builder, kernel: Kernel, block: Block) -> Array:
        x = block.rows.data
        scores = kernel.block(x)[0] + _remainder_scores(problem, anchor, block)
        posterior = _infer(problem, scores, block)
        possible = (posterior.responsibilities > 1e-20) & (scores > 0.1 * IMPOSSIBLE)
        roots = jnp.where(possible, jnp.sqrt(jnp.maximum(posterior.responsibilities, 1e-20)), 0)
        roots *= _random_signs(problem.model.latent.num_values, block)
        trial, possible = lax.optimization_barrier((params, possible))

        def kernel_probe(params: Params) -> Array:
            return jnp.where(possible, roots * build(params).block(x)[0], 0).sum()

        gradient = _value_and_grad(kernel_probe, trial)[1]
        if problem.form.remainder is not None:
            rest = _remainder_gradient(problem, trial, block, roots, possible, _all_moderate(scores))
            gradient = jax.tree.map(jnp.add, gradient, rest)
        return pull_back(gradient) ** 2

    return _sum_with_kernel(problem, anchor, squares, min_blocks=32) / problem.survey.total


def map_posterior(problem: Problem, params: Params, function: Callable[[Block, Posterior], T]) -> T:
    """Return `function` of every block and its posterior, with rows on axis 0. No penalty applies."""
    form = problem.form

    def run(build: Builder, gaps: int) -> T:
        kernel = build(params)

        def visit(block: Block) -> T:
            posterior, _ = _run_kernel(problem, params, kernel, block)
            base = form.base(block.rows.data)
            if base is not None:
                scores, evidence = posterior.scores + base[None], posterior.log_evidence + base
                # A row outside the support has no posterior.
                probabilities = jnp.where(jnp.isfinite(base)[None], posterior.probabilities, jnp.nan)
                posterior = posterior._replace(scores=scores, log_evidence=evidence, probabilities=probabilities)
            return function(block, posterior)

        return map_blocks(visit, problem.with_gaps(gaps).rows, _block_size(problem, kernel))

    zeros = jnp.zeros(problem.model.latent.num_values, problem.rows.dtype)
    return _with_best_kernel(problem, params, lambda _: zeros, run)


def scores_of(problem: Problem, params: Params, block: Block) -> Array:
    """Return the scores, (K, B), of a few rows, without the base."""

    def compute(gaps: int) -> Array:
        kernel = problem.form.kernel(params, Setting(_offsets(problem, params), gaps))

        def visit(block: Block) -> Array:
            return _with_remainder(problem, params, kernel.block(block.rows.data)[0], block).T

        return map_blocks(visit, block.rows, block_size(block.rows.size, _width(problem, kernel))).T

    return for_gaps(problem, compute)


def for_gaps(problem: Problem, function: Callable[[int], T]) -> T:
    """Call `function` with a static bound on the missing entries of a row."""
    rows = problem.rows
    if rows.gaps is not None:
        return function(rows.gaps)
    return shortcut(~problem.survey.incomplete, lambda: function(0), lambda: function(rows.num_columns))


def _guarded_pass(problem: Problem, params: Params, setting: Setting, settled: bool) -> _Totals:
    can_fail = False

    def run(kernel: Kernel) -> _Totals:
        nonlocal can_fail

        def sums(block: Block) -> tuple[Array, PyTree]:
            posterior, accumulate = _run_kernel(problem, params, kernel, block)
            return weighted(posterior.log_evidence, block.weights).sum(), accumulate(posterior)

        evidence, raw = sum_blocks(sums, problem.rows, _block_size(problem, kernel))
        stats, accurate = kernel.finish(raw)
        can_fail = accurate is not True
        # A log density has terms of order one even where they sum to nothing. Rescored values may have any unit.
        cancellation = kernel.cancellation(stats) if callable(kernel.cancellation) else kernel.cancellation
        sizes = 4 + cancellation if kernel.rescore is None else 0
        cancelled = jnp.where(stats.counts > 0, stats.counts * sizes, 0).sum()
        return _Totals(evidence, lax.stop_gradient(cancelled), stats, jnp.asarray(accurate))

    @jax.jit
    def exact(previous: Statistics | None) -> _Totals:
        return run(problem.form.kernel(params, setting._replace(previous=previous)))

    fast = _fast_kernel(problem, params, setting)
    if settled and fast is not None:
        return shortcut(_trusted(problem, fast), lambda: run(fast), lambda: exact(None))
    blank = trees.zeros_like(jax.eval_shape(exact, None))
    attempts = _ATTEMPTS if can_fail and not settled else 1
    if fast is None and attempts == 1:
        return exact(None)
    first = blank if fast is None else shortcut(_trusted(problem, fast), lambda: run(fast), lambda: blank)

    def mend(totals: _Totals, _: None) -> tuple[_Totals, None]:
        return shortcut(totals.accurate, lambda: totals, lambda: exact(lax.stop_gradient(totals.stats))), None

    return lax.scan(mend, first, length=attempts)[0]


def _fast_kernel(problem: Problem, params: Params, setting: Setting) -> Kernel | None:
    kernel = problem.form.fast_kernel(params, setting) if problem.is_large else None
    # A given posterior has no choices to rescore.
    return None if kernel is not None and kernel.rescore and problem.rows.posterior is not None else kernel


def _all_moderate(scores: Array) -> Array:
    """Tell whether all scores are so far from overflow that their derivatives are finite too."""
    return jnp.abs(lax.stop_gradient(scores)).sum() < 1e15


def _trusted(problem: Problem, kernel: Kernel) -> Array:
    cancellation = 0.0 if callable(kernel.cancellation) else kernel.cancellation
    return jnp.all(jnp.asarray(cancellation) < cancellation_limit(problem.rows.dtype))


def _offsets(problem: Problem, params: Params) -> Array:
    penalty = problem.form.penalty(params, problem.summary)
    return jnp.zeros(problem.model.latent.num_values, problem.rows.dtype) if penalty is None else -penalty


def _infer(problem: Problem, scores: Array, block: Block) -> Posterior:
    return problem.model.latent.infer(scores, block.rows, block.weights)


def _run_kernel(
    problem: Problem, params: Params, kernel: Kernel, block: Block
) -> tuple[Posterior, Callable[[Posterior], PyTree]]:
    scores, accumulate = kernel.block(block.rows.data)
    posterior = _infer(problem, _with_remainder(problem, params, scores, block), block)
    if kernel.rescore is not None and posterior.choices is not None:
        posterior = posterior._replace(log_evidence=kernel.rescore(block.rows.data, posterior.choices))
    return posterior, accumulate


def _width(problem: Problem, kernel: Kernel) -> int:
    if problem.form.remainder is None:
        return kernel.width
    return kernel.width + problem.model.latent.num_values * problem.rows.num_columns


def _block_size(problem: Problem, kernel: Kernel) -> int:
    return block_size(problem.rows.size, _width(problem, kernel), least=0 if problem.form.remainder is None else 2048)


def _remainder_scores(problem: Problem, params: Params, block: Block) -> Array:
    remainder = problem.form.remainder
    if remainder is None:
        return jnp.zeros((1, 1), problem.rows.dtype)
    return problem.model.latent.tabulate(remainder, params, block.rows.data).astype(problem.rows.dtype)


def _remainder_noise(problem: Problem, params: Params) -> Array:
    """Measure the rounding error of a row's score, (K,), for a function whose cancellation nobody declares.

    Over steps of a few units in the last place, the second differences of a smooth function are rounding alone.
    """
    block = problem.sample(64)

    def shrunk_scores(factor: Array) -> Array:
        shrunk = jax.tree.map(lambda p: p * factor if jnp.issubdtype(p.dtype, jnp.floating) else p, params)
        return _remainder_scores(problem, shrunk, block)

    scores = lax.map(shrunk_scores, 1 - 11 * problem.eps * jnp.arange(5, dtype=problem.rows.dtype))
    errors = jnp.diff(scores, n=2, axis=0)
    likely = (scores[:1] > scores[:1].max(1, keepdims=True) - 5) & jnp.isfinite(errors)
    return jnp.abs(jnp.where(likely, errors, 0).sum(2) / jnp.maximum(likely.sum(2), 1)).max(0)


def _with_remainder(problem: Problem, params: Params, scores: Array, block: Block) -> Array:
    return scores if problem.form.remainder is None else scores + _remainder_scores(problem, params, block)


def _remainder_gradient(
    problem: Problem, params: Params, block: Block, weights: Array, possible: Array, regular: Array
) -> Params:
    """Return the gradient of the remainder's scores summed with weights (K, B), over the `possible` pairs.

    In a `regular` block every score is finite, so the other pairs need no stand-ins.
    """
    remainder, latent, x = problem.form.remainder, problem.model.latent, block.rows.data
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


def _with_best_kernel(
    problem: Problem, params: Params, offsets: Callable[[Params], Array], run: Callable[[Builder, int], T]
) -> T:
    """Call `run` with the fastest way to build a kernel that is accurate at `params`, and the bound on the gaps."""

    def choose(gaps: int) -> T:
        def exact(params: Params) -> Kernel:
            return problem.form.kernel(params, Setting(offsets(params), gaps))

        def fast(params: Params) -> Any:
            return _fast_kernel(problem, params, Setting(offsets(params), gaps))

        kernel = fast(params)
        if kernel is None:
            return run(exact, gaps)
        return shortcut(_trusted(problem, kernel), lambda: run(fast, gaps), lambda: run(exact, gaps))

    return for_gaps(problem, choose)


def _sum_with_kernel(
    problem: Problem, params: Params, function: Callable[[Builder, Kernel, Block], T], min_blocks: int = 1
) -> T:
    def run(build: Builder, gaps: int) -> T:
        kernel = build(params)
        size = min(_block_size(problem, kernel), -(-problem.rows.size // min_blocks))
        return sum_blocks(functools.partial(function, build, kernel), problem.rows, size)

    return _with_best_kernel(problem, params, functools.partial(_offsets, problem), run)


def _value_and_grad(function: Callable[[Params], Array], params: Params) -> tuple[Array, Params]:
    """Like `jax.value_and_grad`, with zeros for integer leaves."""
    value, gradient = jax.value_and_grad(function, allow_int=True)(params)
    return value, jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, value.dtype) if leaf.dtype == jax.dtypes.float0 else leaf, gradient
    )


def _random_signs(num_values: int, block: Block) -> Array:
    """Return ±1, (K, B), from an integer hash: it compiles far faster than a random number generator."""
    bits = block.positions.astype(jnp.uint32)[None] * num_values + jnp.arange(num_values, dtype=jnp.uint32)[:, None]
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return jnp.where(bits >> 31 > 0, 1, -1).astype(block.weights.dtype)
