"""What a model says about each row at given parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.engine import checks, intake, paths
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import make_space
from jaxem.engine.expectation import expect, infer_all, map_posterior
from jaxem.engine.intake import Intake
from jaxem.engine.piecewise import answer_by_part
from jaxem.engine.problem import Problem, summarized
from jaxem.engine.scoring import with_subject
from jaxem.form import Params
from jaxem.indexing import only_where, pick
from jaxem.latents.discrete import Posterior, first_maximum
from jaxem.model import Model
from jaxem.parts import sum_parts
from jaxem.reduction import Block, weighted
from jaxem.relay import in_all
from jaxem.rows import outcomes, with_outcomes
from jaxem.scale.entry import takes_any_data
from jaxem.tracing import full_precision
from jaxem.trees import PyTree
from jaxem.units import Units

RowFunction = Callable[[Problem, Params, Block, Posterior], PyTree]


class Question(NamedTuple):
    """The latent's method that answers, and the function of a block's posterior that does where that is enough."""

    method: str | None
    of_rows: RowFunction | None = None


@takes_any_data
def log_likelihood(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
) -> Array:
    """Return log p(x) for each row, sequence or group, or log p(x, z) where z is labelled.

    With `weights` each value is multiplied by its own, so that they sum to a fit's `log_likelihood`.
    """
    taken = take_question(model, params, data, weights=weights, labels=labels, lengths=lengths, groups=groups)
    evidence = ask(EVIDENCE, taken)
    if taken.packing is None:
        return as_held(taken, evidence)
    if taken.problem.is_piecewise:
        return taken.packing.totals(evidence)
    return jax.device_put(pick(_totals(taken.problem.rows.units, evidence), np.arange(len(taken.packing.begins))))


@takes_any_data
def posterior(
    model: Model, params: Params, data: Any, *, labels: Any = None, lengths: Any = None, groups: Any = None
) -> PyTree:
    """Return p(z | x) for each row or group: probabilities (N, K), or the `Normal` of a real z. NaN if impossible.

    For sequences it is smoothed, and held as they are.
    """
    taken = take_question(model, params, data, labels=labels, lengths=lengths, groups=groups)
    return as_held(taken, ask(POSTERIOR, taken))


@takes_any_data
def predict(
    model: Model, params: Params, data: Any, *, labels: Any = None, lengths: Any = None, groups: Any = None
) -> PyTree:
    """Return the most probable z for each row or group: the lowest of a tie, and -1 if impossible.

    For sequences it is the most probable path, held as they are.
    """
    taken = take_question(model, params, data, labels=labels, lengths=lengths, groups=groups)
    return as_held(taken, ask(Question("mode", _mode), taken))


@takes_any_data
def impute(
    model: Model, params: Params, data: Any, *, labels: Any = None, lengths: Any = None, groups: Any = None
) -> PyTree:
    """Return the data with each NaN replaced by its expectation given all that is observed."""
    taken = take_question(model, params, data, labels=labels, lengths=lengths, groups=groups)
    filled = ask(Question(None, _filled), taken)
    if getattr(model.latent, "lags", 0):
        filled = with_outcomes(filled, outcomes(filled)[:, 0])
    flat = taken.flat and isinstance(filled, Array) and filled.ndim == 2
    return as_held(taken, filled[:, 0] if flat else filled)


def obstacle(model: Model, params: Params, data: Any, **annotations: Any) -> str | None:
    """Return a sentence that says what keeps a step from these parameters off the fast path, or None if nothing does.

    `annotations` are the `weights`, `labels`, `lengths` and `groups` of `fit`.
    """
    problem, params, *_ = intake.take_in(model, params, data, **annotations)
    if problem.fast_path:
        return None
    checks.check_probe(problem.model, jax.jit(checks.probe_hooks)(problem, params))
    found = paths.expansion_of(problem, params)
    return found if isinstance(found, str) else _DOUBTS[int(_doubt(problem, params))]


_DOUBTS = (
    None,
    "Some rows are outside the support, hold NaN that is not masked, or index past the end of a table.",
    "At these parameters the fast form is not finite, as at a probability or a rate of exactly zero.",
    "At these parameters the fast form would lose too many digits: a component is too thin, or too far from the rest.",
)


@jax.jit
@full_precision
def _doubt(problem: Problem, params: Params) -> Array:
    """Return the index of the first of `_DOUBTS` that applies."""
    problem = paths.with_expansion(summarized(problem), params, fitting=True)
    assert problem.expanded is not None
    expectation = expect(problem, problem.inward(params))
    of_data = problem.expanded.constant + problem.expanded.features(problem.survey.sample).sum()
    checked = of_data, (expectation.natural, expectation.sums), expectation.objective
    return jnp.select([~trees.all_finite(each) for each in checked], [1, 2, 3], 0)


def take_question(model: Model, params: Params, data: Any, **annotations: Any) -> Intake:
    """Take in the arguments of a function that only calls `ask`, and returns the answer `as_held`."""
    return intake.take_in(model, params, data, pad=True, moments=False, **annotations)


def ask(question: Question, taken: Intake, *arguments: Any) -> PyTree:
    """Return the answer for each row or group. If some are impossible, look for the mistake."""
    problem, params = taken.problem, taken.params
    guarded = trees.is_traced((problem, params, arguments))
    answer = compiled(_answer, 0, outermost=not guarded, hot=problem.is_large)
    values, sound, probe, failed = answer(question, dataclasses.replace(problem, guarded=guarded), params, arguments)
    checks.check_probe(problem.model, probe)
    # Only now does it show if the model closes over a traced value.
    if failed is not None and (trees.is_traced((failed, probe)) or failed):
        values, sound, *_ = answer(question, paths.switched_off(problem), params, arguments)
    if not trees.is_traced((sound, problem.rows, params)) and not sound:
        checks.explain(problem)
        check_constraints(problem.model, params)
    return values


def as_held(taken: Intake, values: PyTree) -> PyTree:
    """Arrange values for each row as the user holds the data."""
    arranged = taken.packing or taken.padding
    return values if arranged is None else arranged.restore(values)


def check_constraints(model: Model, params: Params) -> None:
    """Refuse parameters outside their constraints."""
    space = make_space(model, params, ())
    for i, (path, leaf) in enumerate(trees.by_path(params).items()):
        checks.check_value(leaf, space.constraints[i], space.held[i], trees.name("params", path))


def row_evidence(problem: Problem, params: Params) -> Array:
    """Return each row's or group's weighted log-likelihood at the user's parameters."""
    problem = dataclasses.replace(problem, rows=dataclasses.replace(problem.rows, origin=None))
    return compiled(_answer, 0, outermost=False)(EVIDENCE, paths.switched_off(paths.general(problem)), params)[0]


@jax.jit
def total_evidence(problem: Problem, params: Params) -> Array:
    """Return the weighted log-likelihood at the user's parameters."""
    if not problem.rows.is_streamed and not problem.is_piecewise:
        return row_evidence(problem, params).sum()
    return sum_parts(lambda part: total_evidence(dataclasses.replace(problem, rows=part.rows), params), problem.rows)


_totals = jax.jit(Units.total)


def _answer(
    question: Question, problem: Problem, params: Params, arguments: tuple[Any, ...] = ()
) -> tuple[PyTree, Array, checks.Probe, Array | None]:
    """Also say whether all that has weight is possible, and whether a fast path that has no fallback failed."""
    probe, problem = checks.probe_hooks(problem, params), paths.with_expansion(problem, params, fitting=False)
    values, sound = paths.on_best_path(
        problem, lambda problem: _answer_on_path(question, problem, params, arguments), lambda answer: answer[1]
    )
    return values, sound, probe, ~sound if paths.can_fail(problem) else None


def _answer_on_path(
    question: Question, problem: Problem, params: Params, arguments: tuple[Any, ...]
) -> tuple[PyTree, Array]:
    rows = problem.rows
    if problem.is_piecewise:
        return answer_by_part(
            lambda own, keys: _answer_on_path(question, own, params, keys),
            problem,
            arguments,
            for_rows=not question.method,
        )
    if not problem.is_local and (question.method is not None or not problem.is_enumerated):
        method = getattr(problem.model.latent, question.method or "impute")
        evidence, values = with_subject(problem, params, lambda s: method(s, params, *arguments), fitting=False)
        weights = rows.row_weights if rows.units is None or rows.lanes is not None else rows.units.weights
        sound = jnp.isfinite(evidence) | (weights == 0)
        if question == EVIDENCE:
            return weighted(evidence, weights), sound.all()
        if rows.units is not None and rows.lanes is not None:
            sound = jnp.ones(len(rows.units.weights), bool).at[rows.units.owners].min(sound)
            sound = in_all(sound, rows.lanes.spread)[rows.units.owners]
        return only_where(sound, values), sound.all()

    def visit(block: Block, posterior: Posterior) -> tuple[PyTree, Array]:
        assert question.of_rows is not None
        sound = jnp.isfinite(posterior.log_evidence) | (block.rows.row_weights == 0)
        return question.of_rows(problem, params, block, posterior), sound

    if rows.posterior is None:
        problem = problem.with_posterior(infer_all(problem, params, fitting=False).marginals)
    values, sound = map_posterior(problem, params, visit)
    return values, sound.all()


def _weighted_evidence(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    return weighted(posterior.log_evidence, block.rows.row_weights)


EVIDENCE = Question("log_evidence", _weighted_evidence)


def _probabilities(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    return jnp.where(jnp.isfinite(posterior.log_evidence)[None], posterior.probabilities, jnp.nan).T


POSTERIOR = Question("posterior", _probabilities)


def _mode(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    return jnp.where(jnp.isfinite(posterior.log_evidence), first_maximum(posterior.scores), -1).astype(jnp.int32)


def _filled(problem: Problem, params: Params, block: Block, posterior: Posterior) -> PyTree:
    x = block.rows.data
    expected = problem.form.fill(params, x, posterior.probabilities, block.rows.gaps or 0)
    return jax.tree.map(lambda x, expected: jnp.where(jnp.isnan(x), expected, x), x, expected)
