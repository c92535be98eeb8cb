"""The parts of a step, for those who write their own loop. `m_step(..., e_step(...))` is `step`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxem import trees
from jaxem.engine import arguments, checks, inference, intake, paths
from jaxem.engine.compiling import compiled
from jaxem.engine.expectation import expect, infer_all
from jaxem.engine.intake import Intake
from jaxem.engine.maximization import adapted, maximize
from jaxem.engine.piecewise import over_terms
from jaxem.engine.problem import Problem, summarized
from jaxem.engine.shapes import conform, shapes_of
from jaxem.form import Params
from jaxem.latents.discrete import IMPOSSIBLE, Discrete, Posterior
from jaxem.latents.latent import Term
from jaxem.model import Model
from jaxem.reduction import Block, weighted
from jaxem.scale.entry import takes_any_data
from jaxem.tracing import full_precision


class PosteriorAt(NamedTuple):
    """The posterior of a chain, a group or a real z, named by the parameters and labels that give it."""

    params: Params
    labels: Any = None


@takes_any_data
def step(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
    optimizer: optax.GradientTransformation | None = None,
    optimizer_steps: int = 10,
) -> Params:
    """Return the parameters after one textbook step. The arguments are those of `fit`; an optimizer starts afresh."""
    annotations = {"weights": weights, "labels": labels, "lengths": lengths, "groups": groups}
    problem, params, *_ = intake.take_in(model, params, data, fixed=fixed, num_runs=1, **annotations)
    return counted_step(intake.with_optimizer(problem, optimizer, optimizer_steps), params, None)[0]


@takes_any_data
def e_step(
    model: Model, params: Params, data: Any, *, labels: Any = None, lengths: Any = None, groups: Any = None
) -> Array | PosteriorAt:
    """Return the posterior that the other pieces take.

    For independent rows with a discrete z it is (N, K), and any other distribution over z will do for them.
    """
    taken = intake.take_in(model, params, data, labels=labels, lengths=lengths, groups=groups)
    return inference.ask(inference.POSTERIOR, taken) if taken.problem.is_local else PosteriorAt(taken.params, labels)


@takes_any_data
def m_step(
    model: Model,
    params: Params,
    data: Any,
    posterior: Any,
    *,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
    optimizer: optax.GradientTransformation | None = None,
    optimizer_steps: int = 10,
) -> Params:
    """Return the parameters that maximize `q_function`. `params` holds the fixed values and starts any ascent."""
    options = {"weights": weights, "lengths": lengths, "groups": groups, "fixed": fixed, "num_runs": 1}
    taken, anchor = _take_in(model, params, data, posterior, **options)
    return counted_step(intake.with_optimizer(taken.problem, optimizer, optimizer_steps), taken.params, anchor)[0]


@takes_any_data
def q_function(
    model: Model,
    params: Params,
    data: Any,
    posterior: Any,
    *,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
) -> Array:
    """Return Q = Σᵢ wᵢ E[log p(xᵢ, z | params)] under `posterior`, plus the model's `log_prior`."""
    taken, anchor = _take_in(model, params, data, posterior, weights=weights, lengths=lengths, groups=groups)
    return jax.block_until_ready(_q(taken, anchor) + _log_prior(taken))


@takes_any_data
def lower_bound(
    model: Model,
    params: Params,
    data: Any,
    posterior: Any,
    *,
    weights: Any = None,
    lengths: Any = None,
    groups: Any = None,
) -> Array:
    """Return Q plus the entropy of `posterior`.

    It is at most the log-likelihood (plus the `log_prior`), and equal to it when `posterior` is that of `params`.
    """
    taken, anchor = _take_in(model, params, data, posterior, weights=weights, lengths=lengths, groups=groups)
    if anchor is None:
        return inference.ask(inference.Question(None, _bound), taken).sum() + _log_prior(taken)
    gain = _q(taken, anchor) - _q(taken._replace(params=anchor), anchor)
    return jax.block_until_ready(inference.total_evidence(taken.problem, anchor) + gain + _log_prior(taken))


def _take_in(model: Model, params: Params, data: Any, posterior: Any, **options: Any) -> tuple[Intake, Params | None]:
    """Also return the parameters that name the posterior, if it is not a table."""
    if isinstance(posterior, PosteriorAt):
        taken = intake.take_in(model, params, data, labels=posterior.labels, **options)
        return taken, conform(posterior.params, shapes_of(taken.params), "posterior.params")
    if not isinstance(getattr(model, "latent", None), Discrete) or options["groups"] is not None:
        arguments.require_model(model)
        raise ValueError("posterior must be what e_step returned: a table does not describe this latent's posterior.")
    return intake.take_in(model, params, data, posterior=posterior, **options), None


def counted_step(problem: Problem, params: Params, anchor: Params | None) -> tuple[Params, Array]:
    """Return the parameters after a step, and the weight that each value of z took in it."""
    probe = _probe(problem, params)
    checks.check_probe(problem.model, probe)
    traced = trees.is_traced((problem, params, anchor, probe))
    step = compiled(_step, 3, outermost=not traced, hot=problem.is_large)
    updated, objective, failed = step(dataclasses.replace(problem, guarded=traced), params, anchor, traced)
    if failed is not None and failed:
        updated, objective, _ = step(paths.switched_off(problem), params, anchor, traced)
    if not traced and problem.rows.posterior is None and not np.isfinite(objective):
        checks.refuse_start(problem, params, inference.row_evidence(problem, params))
    # JAX may read the user's NumPy arrays in place, and they are free to change once the call returns.
    return jax.block_until_ready(updated)


_probe = jax.jit(checks.probe_hooks)


def _step(
    problem: Problem, params: Params, anchor: Params | None, differentiable: bool
) -> tuple[tuple[Params, Array], Array, Array | None]:
    """Also return the objective and, if the fast path ran with no fallback, whether it failed."""
    problem = paths.with_expansion(adapted(summarized(problem), params), params, fitting=True)
    inner = problem.inward(params)
    expectation = expect(problem, inner if anchor is None else problem.inward(anchor))
    if anchor is not None and problem.expanded is not None:
        expectation = expectation._replace(natural=problem.expanded.natural(inner))
    state = intake.resumed(problem, inner, None)
    update = maximize(problem, inner, expectation, state, rough=False, differentiable=differentiable)
    failed = trees.has_nan(update.params) | ~jnp.isfinite(expectation.objective)
    updated = problem.restore(update.params, params), expectation.stats.counts
    return updated, expectation.objective, failed if paths.can_fail(problem) else None


def _log_prior(taken: Intake) -> Array | float:
    log_prior = taken.problem.model.log_prior
    return 0.0 if log_prior is None else log_prior(jax.tree.map(jnp.asarray, taken.params))


def _q(taken: Intake, anchor: Params | None) -> Array:
    problem, total = taken.problem, jnp.zeros((), taken.problem.rows.dtype)
    if anchor is not None:
        total, marginals = _latent_part(problem, anchor, taken.params)
        taken = taken._replace(problem=problem.with_posterior(marginals))
    if problem.is_enumerated:
        total += inference.ask(inference.Question(None, _expected_score), taken).sum()
    return total


@jax.jit
@full_precision
def _latent_part(problem: Problem, anchor: Params, params: Params) -> tuple[Array | int, Array | None]:
    """Return the latent's terms of Q, and the rows' posterior."""
    inferred = infer_all(problem, anchor, fitting=False)

    def visit(term: Term, block: Block) -> Array:
        addends = term.read(block)
        return (addends.weights * addends.scores(params)).sum()

    return sum(over_terms(lambda term: term.total(visit), problem, inferred)), inferred.marginals


def _expected_score(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    scores = jnp.where(posterior.scores < 0.1 * IMPOSSIBLE, -jnp.inf, posterior.scores)
    terms = posterior.probabilities * jnp.where(posterior.probabilities > 0, scores, 0)
    return weighted(terms.sum(0), block.rows.row_weights)


def _bound(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    logs = jnp.log(jnp.where(posterior.probabilities > 0, posterior.probabilities, 1))
    return _expected_score(problem, params, block, posterior._replace(scores=posterior.scores - logs))
