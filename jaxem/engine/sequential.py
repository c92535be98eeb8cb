"""What only a sequence model can say: filtering, pairs of steps, paths from the posterior, and forecasts."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.arrays import as_array
from jaxem.engine import arguments, intake
from jaxem.engine.inference import Question, as_held, ask
from jaxem.engine.intake import Intake
from jaxem.engine.shapes import outcome_places
from jaxem.form import Params
from jaxem.indexing import pick
from jaxem.latents.latent import Forecast, Sequential
from jaxem.model import Model
from jaxem.parts import gather
from jaxem.scale.entry import takes_any_data
from jaxem.tracing import full_precision
from jaxem.trees import Path, PyTree


@takes_any_data
def filtered(model: Model, params: Params, data: Any, *, labels: Any = None, lengths: Any = None) -> PyTree:
    """Return p(zₜ | x₁, ..., xₜ) for each step: probabilities, or a `Normal`."""
    taken = _take_in(model, params, data, labels, lengths)
    return as_held(taken, ask(Question("filtered"), taken))


@takes_any_data
def pair_posterior(model: Model, params: Params, data: Any, *, labels: Any = None, lengths: Any = None) -> PyTree:
    """Return p(zₜ₋₁, zₜ | x) for each step, (K, K), or for a real z their covariance. A first step has zeros."""
    taken = _take_in(model, params, data, labels, lengths)
    return as_held(taken, ask(Question("pairs"), taken))


@takes_any_data
def sample_posterior(
    model: Model, params: Params, data: Any, key: Array | int, n: int = 1, *, labels: Any = None, lengths: Any = None
) -> PyTree:
    """Draw `n` whole paths from p(z | x). A sequence's are (T, n, ...)."""
    arguments.require_count("n", n, least=1, most=2**31 - 1)
    taken = _take_in(model, params, data, labels, lengths)
    keys = jax.random.split(arguments.typed_key(arguments.as_key(key)), n)
    return as_held(taken, ask(Question("draw"), taken, keys))


@takes_any_data
def forecast(
    model: Model,
    params: Params,
    data: Any,
    horizon: int,
    *,
    given: Any = None,
    labels: Any = None,
    lengths: Any = None,
) -> Forecast:
    """Return the states and the outcomes of the next `horizon` steps; of several sequences, on a new leading axis.

    `given` holds the coming covariates of data that is a dict: its entries but "y", or just "x"; for a product,
    those of its parts by name. Each has `horizon` rows, after an axis for the sequences if they differ.
    """
    arguments.require_count("horizon", horizon, least=1, most=2**31 - 1)
    taken = _take_in(model, params, data, labels, lengths)
    assert taken.packing is not None
    extent, rows = taken.packing.extent, taken.problem.rows
    if not trees.is_traced(extent.lengths) and not extent.lengths.all():
        raise ValueError(f"Sequence {extent.lengths.argmin()} is empty, so there is nothing to forecast from.")
    ends = taken.packing.places(np.arange(len(extent.lengths)), extent.lengths - 1)
    states = pick(ask(Question("filtered"), taken), ends)
    last = pick(rows.data, ends) if rows.layout is None else _gather(rows, ends).data
    ahead = _look_ahead(model, taken.params, states, last, _covariates(model, given, last, horizon), horizon)
    return jax.tree.map(lambda leaf: leaf[0], ahead) if extent.kind == "single" else ahead


_gather = jax.jit(gather)


def _take_in(model: Model, params: Params, data: Any, labels: Any, lengths: Any) -> Intake:
    arguments.require_model(model)
    if not isinstance(model.latent, Sequential):
        raise ValueError(f"model must be a sequence model, but its latent is {type(model.latent).__name__}.")
    return intake.take_in(model, params, data, labels=labels, lengths=lengths)


def _covariates(model: Model, given: Any, last: PyTree, horizon: int) -> dict[Path, Array]:
    """Return the coming values of the leaves that are not outcomes, each (S, horizon, ...)."""
    leaves, explained = trees.by_path(last), outcome_places(model.form, last).values()
    needed = [path for place, path in enumerate(leaves) if place not in explained]
    named = trees.by_path(given, is_leaf=lambda node: node is not None and not isinstance(node, Mapping))
    given = {(*path, "x") if (*path, "x") in needed or not path else path: value for path, value in named.items()}
    if given.keys() != set(needed):
        wanted, held = (sorted(map("/".join, paths)) for paths in (needed, given))
        raise ValueError(f"given must hold the coming values of the covariates {wanted}, but it has {held}.")
    found = {}
    for path in needed:
        name, (count, *shape) = trees.name("given", path), leaves[path].shape
        array, leads = as_array(given[path], name), [(horizon,), (count, horizon)]
        if not any(array.shape[: len(lead)] == lead and array.size == np.prod([*lead, *shape]) for lead in leads):
            raise ValueError(f"{name} must have shape {(horizon, *shape)}, but it has {array.shape}.")
        array = jnp.asarray(array, leaves[path].dtype).reshape(-1, horizon, *shape)
        found[path] = jnp.broadcast_to(array, (count, horizon, *shape))
    return found


@functools.partial(jax.jit, static_argnums=(0, 5))
@full_precision
def _look_ahead(
    model: Model, params: Params, states: PyTree, last: PyTree, covariates: dict[Path, Array], horizon: int
) -> Forecast:
    latent, form = model.latent, model.form
    assert isinstance(latent, Sequential)

    def fill(rows: PyTree, probabilities: Array) -> PyTree:
        assert form is not None
        gaps = sum(leaf[0].size for leaf in jax.tree.leaves(rows))
        return form.outcomes(form.fill(params, rows, probabilities, gaps))

    def one(state: PyTree, row: PyTree, covariates: dict[Path, Array]) -> Forecast:
        unknown = {path: (leaf * jnp.nan)[None].repeat(horizon, 0) for path, leaf in trees.by_path(row).items()}
        future = jax.tree.unflatten(jax.tree.structure(row), (unknown | covariates).values())
        return latent.forecast(params, state, row, future, form and fill)

    return jax.vmap(one)(states, last, covariates)
