"""The parts of a step, for those who write their own loop. `m_step(..., e_step(...))` is `step`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxem import trees
from jaxem.engine import arguments, checks, inference, intake
from jaxem.engine.compiling import compiled
from jaxem.engine.expectation import expect
from jaxem.engine.maximization import adapted, maximize
from jaxem.engine.problem import Problem, summarized, weighted
from jaxem.engine.reduction import Block
from jaxem.form import Params
from jaxem.latents.discrete import IMPOSSIBLE, Posterior
from jaxem.model import Model


def step(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    fixed: Any = (),
    optimizer: optax.GradientTransformation | None = None,
    optimizer_steps: int = 10,
) -> Params:
    """Return the parameters after one textbook step. The arguments are those of `fit`; an optimizer starts afresh."""
    problem, params, _ = intake.take_in(model, params, data, weights=weights, labels=labels, fixed=fixed, num_runs=1)
    return _take_step(intake.with_optimizer(problem, optimizer, optimizer_steps), params)


def e_step(model: Model, params: Params, data: Any, *, labels: Any = None) -> Array:
    """Return the posterior, (N, K), that the other pieces take. Any other distribution over z will do for them."""
    return inference.posterior(model, params, data, labels=labels)


def m_step(
    model: Model,
    params: Params,
    data: Any,
    posterior: Any,
    *,
    weights: Any = None,
    fixed: Any = (),
    optimizer: optax.GradientTransformation | None = None,
    optimizer_steps: int = 10,
) -> Params:
    """Return the parameters that maximize `q_function`. `params` holds the fixed values and starts any ascent."""
    problem, params, _ = intake.take_in(
        model, params, data, weights=weights, posterior=posterior, fixed=fixed, num_runs=1
    )
    return _take_step(intake.with_optimizer(problem, optimizer, optimizer_steps), params)


def q_function(model: Model, params: Params, data: Any, posterior: Any, *, weights: Any = None) -> Array:
    """Return Q = Σᵢ wᵢ Σ_z posterior[i, z] log p(xᵢ, z | params), plus the model's `log_prior`."""
    return _total(_expected_score, model, params, data, posterior, weights)


def lower_bound(model: Model, params: Params, data: Any, posterior: Any, *, weights: Any = None) -> Array:
    """Return Q plus the entropy of `posterior`.

    It is at most the log-likelihood (plus the `log_prior`), and equal to it when `posterior` is that of `params`.
    """
    return _total(_bound, model, params, data, posterior, weights)


def _take_step(problem: Problem, params: Params) -> Params:
    probe = _probe(problem, params)
    checks.check_probe(problem.model, probe)
    traced = trees.is_traced((problem, params, probe))
    updated, objective = compiled(_step, 2, outermost=not traced, hot=problem.is_large)(problem, params, traced)
    if not traced and problem.rows.posterior is None and not np.isfinite(objective):
        checks.refuse_start(problem, params, inference.row_evidence(problem, params))
    return updated


_probe = jax.jit(checks.probe_hooks)


def _step(problem: Problem, params: Params, differentiable: bool) -> tuple[Params, Array]:
    problem = adapted(summarized(problem), params)
    inner = problem.inward(params)
    expectation = expect(problem, inner)
    state = intake.resumed(problem, inner, None)
    update = maximize(problem, inner, expectation, state, rough=False, differentiable=differentiable)
    return problem.restore(update.params, params), expectation.objective


def _total(
    function: inference.RowFunction, model: Model, params: Params, data: Any, posterior: Any, weights: Any
) -> Array:
    total = inference.per_row(function, model, params, data, weights=weights, posterior=posterior).sum()
    if model.log_prior is None:
        return total
    return total + model.log_prior(jax.tree.map(jnp.asarray, arguments.as_params(params, "params")))


def _expected_score(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    scores = jnp.where(posterior.scores < 0.1 * IMPOSSIBLE, -jnp.inf, posterior.scores)
    terms = posterior.probabilities * jnp.where(posterior.probabilities > 0, scores, 0)
    return weighted(terms.sum(0), block.rows.row_weights)


def _bound(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    logs = jnp.log(jnp.where(posterior.probabilities > 0, posterior.probabilities, 1))
    return _expected_score(problem, params, block, posterior._replace(scores=posterior.scores - logs))
