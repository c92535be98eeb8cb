"""The engine's steps under scikit-learn's stopping rules, and its answers for each row.

`fit` cannot serve here. It stops on another measure, and takes a fall of the objective for a failure, while
`reg_covar` makes a step that may lower the likelihood.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import make_space
from jaxem.engine.expectation import expect, map_posterior
from jaxem.engine.maximization import maximize
from jaxem.engine.problem import Problem, summarized
from jaxem.engine.survey import take_survey
from jaxem.form import Params
from jaxem.latents.discrete import Posterior, first_maximum
from jaxem.model import Model
from jaxem.rows import Rows, Survey
from jaxem.sklearn.tables import as_table
from jaxem.trees import PyTree

# Python gets control back after so many steps, which bounds the history and lets Ctrl-C through.
_STRETCH = 32
_PIECE = 1 << 19


class Iterate(NamedTuple):
    """Parameters, and the mean objective at those before them."""

    params: Params
    bound: Any


Question = Callable[[Posterior], PyTree]
Rule = Callable[[Iterate, Iterate, Survey, Array], Array]


class Run(NamedTuple):
    """The last parameters, the mean objective before each step, whether the rule ended it, and any answer."""

    params: dict[str, np.ndarray]
    bounds: np.ndarray
    converged: bool
    answer: PyTree


def iterate(
    model: Model,
    rule: Rule,
    rows: Rows,
    survey: Survey,
    start: Iterate,
    tol: float,
    max_iter: int,
    question: Question | None = None,
) -> Run:
    """Take textbook steps until `rule(old, new, survey, tol)` holds or the objective is not finite.

    A `question` is answered for the padded rows in the same program, since a small fit is mostly waits for the device.
    """
    stretch = compiled(_stretch, 0, 1, 2, outermost=True, hot=is_large(model, rows))
    state, history, converged, values = start, np.empty(0, rows.dtype), False, None
    while len(history) < max_iter and not converged and np.isfinite(history[-1:]).all():
        budget = np.int32(min(_STRETCH, max_iter - len(history)))
        outcome = stretch(model, rule, question, rows, survey, state, rows.dtype.type(tol), budget)
        state, bounds, count, converged, values = jax.tree.map(np.asarray, outcome)
        history = np.concatenate([history, bounds[:count]])
    return Run(jax.tree.map(np.array, state.params), history, bool(converged), jax.tree.map(np.array, values))


def answer(question: Question, model: Model, params: Params, X: np.ndarray) -> np.ndarray:
    """Return what `question` reads from the posterior, for each row.

    Many rows go in pieces that stay in the cache, and each is copied in while the one before is computed.
    """
    count, num_columns = model.latent.num_values, X.shape[1]
    # A piece must outweigh the work on the parameters, which each repeats.
    least = 16 * count + 32 * sum(leaf.size for leaf in jax.tree.leaves(params)) // num_columns
    size = min(1 << max(_PIECE // (num_columns + count), least).bit_length(), len(X))

    def begin(start: int) -> Array:
        rows = as_table(X[start : start + size], count).rows
        return compiled(_answer, 0, 1, outermost=True, hot=is_large(model, rows))(question, model, params, rows)

    starts = [*range(0, len(X) - size, size), len(X) - size]
    coming = begin(0)
    values = np.empty((len(X), *coming.shape[1:]), coming.dtype)
    for start, following in itertools.zip_longest(starts, starts[1:]):
        piece, coming = coming, coming if following is None else begin(following)
        values[start : start + size] = np.asarray(piece)[:size]
    return values


def labels(posterior: Posterior) -> Array:
    """Ask for each row's most probable component."""
    return first_maximum(posterior.scores) if posterior.choices is None else posterior.choices


def evidence(posterior: Posterior) -> Array:
    """Ask for each row's log-likelihood, or minus its squared distance."""
    return posterior.log_evidence


def probabilities(posterior: Posterior) -> Array:
    """Ask for each row's posterior."""
    return posterior.probabilities.T


def is_large(model: Model, rows: Rows) -> bool:
    """Tell whether a pass takes long enough to repay a slower compilation."""
    return rows.size * rows.num_columns * model.latent.num_values >= 1 << 19


def _stretch(
    model: Model,
    rule: Rule,
    question: Question | None,
    rows: Rows,
    survey: Survey,
    start: Iterate,
    tol: Array,
    budget: Array,
) -> tuple[Iterate, Array, Array, Array, PyTree]:
    problem = summarized(Problem(model, rows, survey, make_space(model, start.params, ())))

    def going(carry: tuple[Iterate, Array, Array, Array]) -> Array:
        state, _, count, converged = carry
        return (count < budget) & ~converged & (jnp.isfinite(state.bound) | (count == 0))

    def step(carry: tuple[Iterate, Array, Array, Array]) -> tuple[Iterate, Array, Array, Array]:
        old, bounds, count, _ = carry
        expectation = expect(problem, old.params)
        update = maximize(problem, old.params, expectation, None, rough=False, differentiable=False)
        new = Iterate(update.params, expectation.objective / survey.total)
        return new, bounds.at[count].set(new.bound), count + 1, rule(old, new, survey, tol)

    first = start._replace(params=problem.inward(start.params))
    carry = first, jnp.zeros(_STRETCH, rows.dtype), jnp.int32(0), jnp.array(False)
    last, bounds, count, converged = lax.while_loop(going, step, carry)
    last = last._replace(params=problem.outward(last.params))
    return last, bounds, count, converged, question and _answer(question, model, last.params, rows)


def _answer(question: Question, model: Model, params: Params, rows: Rows) -> PyTree:
    survey = take_survey(rows, model.latent.num_values)
    problem = Problem(model, rows, survey, make_space(model, params, ()))
    return map_posterior(problem, params, lambda _, posterior: question(posterior))
