"""The E-step over all the data."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.engine import piecewise
from jaxem.engine.fusing import fused_if_possible
from jaxem.engine.paths import fast, on_best_path
from jaxem.engine.problem import Problem
from jaxem.engine.scoring import (
    Builder,
    block_size_for,
    fast_kernel_of,
    for_gaps,
    is_trusted,
    offsets_of,
    remainder_scores,
    run_kernel,
    with_best_kernel,
)
from jaxem.form import Kernel, Params, Setting, Statistics
from jaxem.latents.discrete import Posterior
from jaxem.latents.latent import Inferred
from jaxem.linalg import in_runs
from jaxem.reduction import Block, map_blocks, sum_blocks, weighted
from jaxem.tracing import shortcut
from jaxem.trees import PyTree

T = TypeVar("T")

# Each attempt moves the kernel's pivot to the last attempt's mean, which gains a float's digits.
_ATTEMPTS = 3


class Expectation(NamedTuple):
    """The outcome of an E-step.

    Attributes:
        objective: the weighted log-likelihood with the penalty and the log prior.
        log_likelihood: the same without them; NaN where that would take another pass.
        noise: how much of the objective may be rounding.
        belief, marginals, beliefs: the latent's, unless the problem is local.
        natural, sums: on the fast path, W and the expected sums of the features, (K, F). NaN after a fallback.
        baseline: what an M-step on the general path keeps of each row, with its posterior in `marginals`.
    """

    objective: Array
    log_likelihood: Array
    noise: Array
    stats: Statistics
    belief: PyTree = None
    marginals: Array | None = None
    beliefs: PyTree = None
    natural: Any = None
    sums: Any = None
    baseline: PyTree = None


class _Totals(NamedTuple):
    evidence: Array
    cancelled: Array
    stats: Statistics
    accurate: Array


def expect(problem: Problem, params: Params, *, settled: bool = False, previous: PyTree = None) -> Expectation:
    """Run the E-step: one pass, and another only where the first was not accurate.

    That cannot happen where the parameters have `settled`, and knowing so makes a far smaller program. A
    stochastic latent goes on from its `previous` belief.
    """

    def without_sums(expectation: Expectation, attempt: Expectation) -> Expectation:
        unknown = jax.tree.map(lambda sums: jnp.full_like(sums, jnp.nan), attempt.sums)
        return expectation._replace(natural=unknown, sums=unknown)

    return on_best_path(
        problem,
        lambda problem: _expect(problem, params, settled, previous),
        lambda expectation: jnp.isfinite(expectation.objective),
        without_sums,
    )


def _expect(problem: Problem, params: Params, settled: bool, previous: PyTree) -> Expectation:
    offsets = offsets_of(problem, params)
    inferred = infer_all(problem, params, previous)
    if problem.is_enumerated:
        known = problem.with_posterior(inferred.marginals)
        totals = for_gaps(problem, lambda gaps: _guarded_pass(known, params, Setting(offsets, gaps), settled))
    else:
        total = problem.survey.total
        totals = _Totals(offsets[0] * total, 4 * total, Statistics(total[None], inferred.stats), jnp.array(True))
    totals = totals._replace(
        evidence=totals.evidence + inferred.evidence, cancelled=totals.cancelled + inferred.cancelled
    )
    constant, natural, sums = problem.constant, None, None
    if problem.expanded is not None:
        declared, sums, natural = totals.stats.values
        constant += jnp.where(problem.expanded.is_accurate(natural, sums), problem.expanded.constant, jnp.nan)
        cancelled = totals.cancelled + problem.expanded.cancelled(natural, sums)
        totals = totals._replace(stats=totals.stats._replace(values=declared), cancelled=cancelled)
    evidence, counts = totals.evidence + constant, totals.stats.counts
    # The penalty comes off to first order, which is exact to rounding if it is nearly the same for all values.
    spread = jnp.where(counts > 0, offsets - counts @ offsets / problem.survey.total, 0)
    exact = (spread**2 < problem.eps * (1 + abs(evidence) / problem.survey.total)).all()
    log_likelihood = jnp.where(exact, evidence - counts @ offsets, jnp.nan)
    log_prior = problem.log_prior(params)
    magnitude = jnp.abs(totals.evidence) + jnp.abs(constant) + jnp.abs(log_prior) + totals.cancelled
    # The last term carries an invalid weight into the objective.
    objective = evidence + log_prior + 0 * problem.survey.total
    noise = 2 * problem.eps * magnitude
    if problem.scorer.remainder is not None:
        # The barrier keeps this evaluation's LAPACK calls apart from those of the pass.
        noise, probed = lax.optimization_barrier(lax.stop_gradient((noise, params)))
        noise += counts @ _remainder_noise(problem, probed)
    noise = lax.stop_gradient(noise)
    found = inferred.belief, inferred.marginals, inferred.beliefs
    return Expectation(objective, log_likelihood, noise, totals.stats, *found, natural, sums)


def ends_on_fast_path(problem: Problem, params: Params) -> Array:
    """Tell whether the E-step at the user's parameters runs on the fast path."""
    if problem.expanded is None or not problem.guarded:
        return jnp.asarray(problem.fast_path)
    objective = expect(fast(problem), problem.inward(params), settled=True).objective
    # Under vmap, one fit takes all the others to the general path with it.
    return shortcut(jnp.isfinite(objective), lambda: jnp.array(True), lambda: jnp.array(False))


def infer_all(problem: Problem, params: Params, previous: PyTree = None, *, fitting: bool = True) -> Inferred:
    """Run the latent's own E-step. A local problem has none: its rows are inferred as they are read."""
    if problem.is_local:
        return Inferred(jnp.zeros((), problem.rows.dtype))
    return piecewise.infer(problem, params, previous, fitting=fitting)


def map_posterior(problem: Problem, params: Params, function: Callable[[Block, Posterior], T]) -> T:
    """Return `function` of every block and its posterior, with rows on axis 0. No penalty applies."""
    form = problem.scorer

    def run(build: Builder, gaps: int) -> T:
        kernel = build(params)

        def visit(block: Block) -> T:
            posterior, _ = run_kernel(problem, params, kernel, block)
            base = form.base(block.rows.data)
            if base is not None:
                scores, evidence = posterior.scores + base[None], posterior.log_evidence + base
                # A row outside the support has no posterior.
                probabilities = jnp.where(jnp.isfinite(base)[None], posterior.probabilities, jnp.nan)
                posterior = posterior._replace(scores=scores, log_evidence=evidence, probabilities=probabilities)
            return function(block, posterior)

        return map_blocks(visit, problem.with_gaps(gaps).rows, block_size_for(problem, kernel))

    zeros = jnp.zeros(problem.model.latent.num_values, problem.rows.dtype)
    return with_best_kernel(problem, params, lambda _: zeros, run)


def _guarded_pass(problem: Problem, params: Params, setting: Setting, settled: bool) -> _Totals:
    can_fail = False

    def run(kernel: Kernel, *, mended: bool = False) -> _Totals:
        nonlocal can_fail

        def sums(block: Block) -> tuple[Array, PyTree]:
            posterior, accumulate = run_kernel(problem, params, kernel, block)
            evidence = posterior.log_evidence if problem.is_local else jnp.zeros_like(block.weights)
            # In a shard on a CPU, a sum to one number is eight times as slow as one to a few.
            return in_runs(weighted(evidence, block.weights), 16).sum(0), accumulate(posterior)

        def plainly() -> tuple[Array, PyTree]:
            evidence, raw = sum_blocks(sums, problem.rows, block_size_for(problem, kernel))
            return evidence.sum(), raw

        # A fused pass can fail, so it is tried only where it would be mended.
        evidence, raw, in_range = fused_if_possible(problem, kernel, plainly) if mended else (*plainly(), True)
        stats, accurate = kernel.finish(raw)
        can_fail = accurate is not True
        # A log density has terms of order one even where they sum to nothing. Rescored values may have any unit.
        cancellation = kernel.cancellation(stats) if callable(kernel.cancellation) else kernel.cancellation
        sizes = 4 + cancellation if kernel.rescore is None else 0
        cancelled = jnp.where(stats.counts > 0, stats.counts * sizes, 0).sum()
        return _Totals(evidence, lax.stop_gradient(cancelled), stats, jnp.asarray(accurate & in_range))

    @jax.jit
    def exact(previous: Statistics | None) -> _Totals:
        return run(problem.scorer.kernel(params, setting._replace(previous=previous)))

    fast = fast_kernel_of(problem, params, setting)
    if settled and fast is not None:
        return shortcut(is_trusted(problem, fast), lambda: run(fast), lambda: exact(None))
    blank = trees.zeros_like(jax.eval_shape(exact, None))
    attempts = _ATTEMPTS if can_fail and not settled else 1
    if fast is None and attempts == 1:
        return exact(None)
    first = (
        blank if fast is None else shortcut(is_trusted(problem, fast), lambda: run(fast, mended=True), lambda: blank)
    )

    def mend(totals: _Totals, _: None) -> tuple[_Totals, None]:
        return shortcut(totals.accurate, lambda: totals, lambda: exact(lax.stop_gradient(totals.stats))), None

    return lax.scan(mend, first, length=attempts)[0]


def _remainder_noise(problem: Problem, params: Params) -> Array:
    """Measure the rounding error of a row's score, (K,), for a function whose cancellation nobody declares.

    Over steps of a few units in the last place, the second differences of a smooth function are rounding alone.
    """
    block = problem.sample(64)

    def shrunk_scores(factor: Array) -> Array:
        shrunk = jax.tree.map(lambda p: p * factor if jnp.issubdtype(p.dtype, jnp.floating) else p, params)
        return remainder_scores(problem, shrunk, block)

    scores = lax.map(shrunk_scores, 1 - 11 * problem.eps * jnp.arange(5, dtype=problem.rows.dtype))
    errors = jnp.diff(scores, n=2, axis=0)
    likely = (scores[:1] > scores[:1].max(1, keepdims=True) - 5) & jnp.isfinite(errors)
    return jnp.abs(jnp.where(likely, errors, 0).sum(2) / jnp.maximum(likely.sum(2), 1)).max(0)
