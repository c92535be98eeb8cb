"""What a model says about each row at given parameters, and simulation from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import trees
from jaxem.data import as_array
from jaxem.engine import arguments, checks, intake
from jaxem.engine.coordinates import make_space
from jaxem.engine.expectation import map_posterior
from jaxem.engine.problem import Problem, weighted
from jaxem.engine.reduction import Block
from jaxem.form import Params
from jaxem.latents.discrete import Posterior, first_maximum
from jaxem.model import Model, accepts, call_hook
from jaxem.tracing import full_precision
from jaxem.trees import PyTree

RowFunction = Callable[[Problem, Params, Block, Posterior], PyTree]


def log_likelihood(model: Model, params: Params, data: Any, *, weights: Any = None, labels: Any = None) -> Array:
    """Return log p(x) for each row, (N,), or log p(x, z) where z is labelled.

    With `weights` each value is multiplied by its row's, so that they sum to a fit's `log_likelihood`.
    """
    return per_row(_weighted_evidence, model, params, data, weights=weights, labels=labels)


def posterior(model: Model, params: Params, data: Any, *, labels: Any = None) -> Array:
    """Return p(z | x) for each row, (N, K). An impossible row gives NaN."""
    return per_row(_probabilities, model, params, data, labels=labels)


def predict(model: Model, params: Params, data: Any, *, labels: Any = None) -> Array:
    """Return the most probable z for each row, (N,): the lowest of a tie, and -1 for an impossible row."""
    return per_row(_mode, model, params, data, labels=labels)


def impute(model: Model, params: Params, data: Any, *, labels: Any = None) -> PyTree:
    """Return the data with each NaN replaced by its expectation given the rest of its row."""
    filled = per_row(_filled, model, params, data, labels=labels)
    return filled[:, 0] if isinstance(filled, Array) and filled.ndim == 2 and np.ndim(data) == 1 else filled


def sample(
    model: Model, params: Params, key: Array | int, n: int | None = None, *, given: Any = None
) -> tuple[PyTree, Array]:
    """Draw `n` rows and return `(x, z)`. `given` holds one row of covariates for each draw, and implies `n`."""
    arguments.require_model(model)
    if model.sample is None:
        raise ValueError("model cannot be sampled: give it a sample hook, from (params, key) to one (x, z).")
    if given is not None:
        if not accepts(model.sample, "given"):
            raise ValueError("given has no meaning here: this model's sample hook takes no covariates.")
        given = jax.tree.map(lambda leaf: as_array(leaf, "given"), given, is_leaf=trees.is_numbers)
        shapes = [leaf.shape for leaf in jax.tree.leaves(given)]
        n = shapes[0][0] if n is None and shapes[0] else n
        if any(shape[:1] != (n,) for shape in shapes):
            raise ValueError(f"given must have one row for each of the n={n} draws, but has shapes {shapes}.")
    arguments.require_count("n", n, least=0, most=2**31 - 1)
    params = arguments.as_params(params, "params")
    _check_constraints(model, params)
    return _sample(model, params, arguments.as_key(key), n, given)


def per_row(function: RowFunction, model: Model, params: Params, data: Any, **annotations: Any) -> PyTree:
    """Check the arguments, and return `function` of each block's posterior."""
    problem, params, _ = intake.take_in(model, params, data, **annotations)
    values, sound, probe = _map_rows(function, problem, params)
    checks.check_probe(model, probe)
    if not trees.is_traced((sound, problem.rows, params)) and not sound:
        checks.explain(problem)
        _check_constraints(model, params)
    return values


def _check_constraints(model: Model, params: Params) -> None:
    space = make_space(model, params, ())
    for i, (path, leaf) in enumerate(trees.by_path(params).items()):
        checks.check_value(leaf, space.constraints[i], space.held[i], trees.name("params", path))


def row_evidence(problem: Problem, params: Params) -> Array:
    """Return each row's weighted log-likelihood at the user's parameters."""
    problem = dataclasses.replace(problem, rows=dataclasses.replace(problem.rows, origin=None))
    return _map_rows(_weighted_evidence, problem, params)[0]


@jax.jit
def total_evidence(problem: Problem, params: Params) -> Array:
    """Return the weighted log-likelihood at the user's parameters."""
    return row_evidence(problem, params).sum()


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _map_rows(function: RowFunction, problem: Problem, params: Params) -> tuple[PyTree, Array, checks.Probe]:
    """Also say whether every row that has weight is possible."""
    probe = checks.probe_hooks(problem, params)

    def visit(block: Block, posterior: Posterior) -> tuple[PyTree, Array]:
        sound = jnp.isfinite(posterior.log_evidence) | (block.rows.row_weights == 0)
        return function(problem, params, block, posterior), sound

    values, sound = map_posterior(problem, params, visit)
    return values, sound.all(), probe


def _weighted_evidence(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    return weighted(posterior.log_evidence, block.rows.row_weights)


def _probabilities(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    return jnp.where(jnp.isfinite(posterior.log_evidence)[None], posterior.probabilities, jnp.nan).T


def _mode(problem: Problem, params: Params, block: Block, posterior: Posterior) -> Array:
    return jnp.where(jnp.isfinite(posterior.log_evidence), first_maximum(posterior.scores), -1).astype(jnp.int32)


def _filled(problem: Problem, params: Params, block: Block, posterior: Posterior) -> PyTree:
    x = block.rows.data
    expected = problem.form.fill(params, x, posterior.probabilities, block.rows.gaps or 0)
    return jax.tree.map(lambda x, expected: jnp.where(jnp.isnan(x), expected, x), x, expected)


@functools.partial(jax.jit, static_argnums=(0, 3))
@full_precision
def _sample(model: Model, params: Params, key: Array, n: int, given: PyTree) -> tuple[PyTree, Array]:
    def draw(row: tuple[Array, PyTree]) -> tuple[PyTree, Array]:
        assert model.sample is not None
        return call_hook(model.sample, params, row[0], given=row[1])

    # Batches bound the memory of a hook that gathers a matrix for every row.
    size = max(1, (1 << 24) // sum(leaf.size for leaf in jax.tree.leaves(params)))
    rows = jax.random.split(arguments.typed_key(key), n), given
    return jax.vmap(draw)(rows) if n <= size else lax.map(draw, rows, batch_size=size)
