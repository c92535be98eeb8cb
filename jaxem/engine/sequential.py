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
from jaxem.form import Params
from jaxem.latents.discrete import Enumerated
from jaxem.latents.latent import Forecast, Sequential
from jaxem.model import Model
from jaxem.parts import gather
from jaxem.rows import outcomes, with_outcomes
from jaxem.scale.entry import takes_any_data
from jaxem.sequences import pick
from jaxem.tracing import full_precision
from jaxem.trees import PyTree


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

    `given` holds the coming covariates of data that is a dict: its entries but "y", or just "x". Each has `horizon`
    rows, after an axis for the sequences if they differ.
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
    nested = _only_seems_to_have_covariates(model, taken.params, last)
    last = {"y": last} if nested else last
    ahead = _look_ahead(model, taken.params, states, last, _covariates(given, last, horizon), horizon, nested)
    return jax.tree.map(lambda leaf: leaf[0], ahead) if extent.kind == "single" else ahead


_gather = jax.jit(gather)


def _take_in(model: Model, params: Params, data: Any, labels: Any, lengths: Any) -> Intake:
    arguments.require_model(model)
    if not isinstance(model.latent, Sequential):
        raise ValueError(f"model must be a sequence model, but its latent is {type(model.latent).__name__}.")
    return intake.take_in(model, params, data, labels=labels, lengths=lengths)


def _only_seems_to_have_covariates(model: Model, params: Params, rows: PyTree) -> bool:
    """Tell whether "y" is but one of the outcomes, as a part of a product is. A form hands covariates back unfilled."""
    form = model.form
    unfilled: list[str] = []
    if outcomes(rows) is rows or form is None or not isinstance(model.latent, Enumerated):
        return False

    def fill(params: Params, rows: PyTree) -> None:
        probabilities = jnp.ones((model.latent.num_values, len(jax.tree.leaves(rows)[0])))
        unfilled.extend(
            name for name, value in form.fill(params, rows, probabilities, 0).items() if value is rows[name]
        )

    jax.eval_shape(fill, params, rows)
    return not unfilled


def _covariates(given: Any, last: PyTree, horizon: int) -> dict[str, Any]:
    """Return the coming covariates, each (S, horizon, ...)."""
    needed = [] if outcomes(last) is last else sorted(set(last) - {"y"})
    given = given if isinstance(given, Mapping) else {} if given is None else {"x": given}
    if sorted(given) != needed:
        raise ValueError(f"given must hold the coming values of the covariates {needed}, but it has {sorted(given)}.")
    found = {}
    for name in needed:
        array, (count, *shape) = as_array(given[name], f"given[{name!r}]"), last[name].shape
        leads = [(horizon,), (count, horizon)]
        if not any(array.shape[: len(lead)] == lead and array.size == np.prod([*lead, *shape]) for lead in leads):
            raise ValueError(f"given[{name!r}] must have shape {(horizon, *shape)}, but it has {array.shape}.")
        array = jnp.asarray(array, last[name].dtype).reshape(-1, horizon, *shape)
        found[name] = jnp.broadcast_to(array, (count, horizon, *shape))
    return found


@functools.partial(jax.jit, static_argnums=(0, 5, 6))
@full_precision
def _look_ahead(
    model: Model, params: Params, states: PyTree, last: PyTree, covariates: dict[str, Array], horizon: int, nested: bool
) -> Forecast:
    latent, form = model.latent, model.form
    assert isinstance(latent, Sequential)

    def fill(rows: PyTree, probabilities: Array) -> PyTree:
        assert form is not None
        gaps = sum(leaf[0].size for leaf in jax.tree.leaves(rows))
        filled = form.fill(params, rows["y"] if nested else rows, probabilities, gaps)
        return filled if nested else outcomes(filled)

    def one(state: PyTree, row: PyTree, covariates: dict[str, Array]) -> Forecast:
        unknown = jax.tree.map(lambda leaf: (leaf * jnp.nan)[None].repeat(horizon, 0), outcomes(row))
        future = with_outcomes(row, unknown)
        return latent.forecast(params, state, row, future | covariates if covariates else future, form and fill)

    return jax.vmap(one)(states, last, covariates)
