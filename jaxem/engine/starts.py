"""Where runs begin: the user's start, the model's own, or a random perturbation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.engine.coordinates import Chart
from jaxem.engine.problem import Problem
from jaxem.engine.stretches import sample_with_stretches
from jaxem.engine.surrogate import squared_scores
from jaxem.form import Params
from jaxem.model import Model, call_hook
from jaxem.rows import Rows


def call_init(
    model: Model, key: Array, rows: Rows, given: Params, summary: Any, digest: Any = None, stretches: Any = None
) -> Params:
    """Return the model's own start from a sample of rows."""
    assert model.init is not None
    optional = {
        "weights": rows.row_weights,
        "labels": rows.labels,
        "given": given,
        "summary": summary,
        "digest": digest,
        "gaps": rows.gaps,
        "stretches": stretches,
    }
    start = call_hook(model.init, key, rows.data, **optional)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, rows.dtype), start, is_leaf=trees.is_numbers)


def first_starts(problem: Problem, given: Params, complete: bool, key: Array, count: int) -> Params:
    """Return the start that holds all that is `given`, stacked on axis 0, or all `count` starts if nothing is.

    Starts are in the user's coordinates.
    """
    if complete:
        return _stack_one(given)
    if count == 1 or jax.tree.leaves(given):
        return _stack_one(_starter(problem, given)(key))
    # The first key does not depend on the count, so more restarts never give a worse fit.
    stacked = lax.map(_starter(problem, given), jnp.concatenate([key[None], jax.random.split(key, count - 1)]))
    return jax.vmap(functools.partial(_keep_held, problem, nth(stacked, 0)))(stacked)


def with_later_starts(problem: Problem, stacked: Params, given: Params, key: Array, count: int) -> Params:
    """Bring the `first_starts` up to `count`."""
    if len(jax.tree.leaves(stacked)[0]) == count:
        return stacked
    first, keys = nth(stacked, 0), jax.random.split(key, count - 1)
    if problem.model.init is None:
        others = jax.vmap(problem.outward)(perturb(problem, problem.inward(first), keys, farthest=10))
    else:
        held = {name: first[name] for name in problem.space.held_names} if isinstance(first, dict) else {}
        others = lax.map(_starter(problem, problem.model.latent.structure(given) | held), keys)
        others = jax.vmap(functools.partial(_keep_held, problem, first))(others)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), stacked, others)


def nth(stacked: Params, index: Array | int) -> Params:
    """Return one of some stacked parameters."""
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def perturb(problem: Problem, params: Params, keys: Array, farthest: float = 1) -> Params:
    """Return a copy of `params` for each key, moved at random by about a standard deviation of one row's estimate.

    Unconstrained entries move by up to `farthest` times that.
    """
    chart = Chart(problem.space, params, problem.rows.dtype)
    pull_back = functools.partial(chart.pull_back, chart.origin)
    information = squared_scores(problem.on_sample(), params, params, pull_back) * problem.model.latent.num_values
    spread = jnp.where(information > 1e-20, lax.rsqrt(jnp.maximum(information, 1e-20)), 0)
    # Matrices have so many entries that they would drown the rest.
    spread = jnp.where(chart.inward != 0, jnp.minimum(spread, 0.5), spread) * chart.dilution

    def move(key: Array) -> Params:
        draws = jax.random.normal(key, (spread.size + 1,), jnp.float32).astype(spread.dtype)
        reach = jnp.where((chart.inward == 0) & (chart.dilution == 1), farthest ** jax.nn.sigmoid(2 * draws[0]), 1)
        return chart.params(chart.origin + reach * spread * draws[1:])

    return jax.vmap(move)(keys)


def _starter(problem: Problem, given: Params) -> Callable[[Array], Params]:
    """Return the function from a key to the model's own start, with what is `given` in its place."""
    rows, stretches = sample_with_stretches(
        problem.rows, problem.survey, max(4096, 16 * problem.model.latent.num_values)
    )

    def start_from(key: Array) -> Params:
        start = call_init(problem.model, key, rows, given, problem.summary, problem.digest, stretches)
        known = trees.by_path(given)
        leaves = [known.get(path, leaf) for path, leaf in trees.by_path(start).items()]
        return jax.tree.unflatten(jax.tree.structure(start), leaves)

    return start_from


def _keep_held(problem: Problem, first: Params, other: Params) -> Params:
    """Give a later start the held values of the first. A partly held leaf is taken whole: it has constraints."""
    leaves, structure = jax.tree.flatten(first)
    space = problem.space
    return jax.tree.unflatten(
        structure,
        [
            old
            if held or (mask is not None and constraint.event_ndim)
            else new
            if mask is None
            else jnp.where(mask, old, new)
            for old, new, held, mask, constraint in zip(
                leaves, jax.tree.leaves(other), space.held, space.masks, space.constraints, strict=True
            )
        ],
    )


def _stack_one(params: Params) -> Params:
    return jax.tree.map(lambda leaf: leaf[None], params)
