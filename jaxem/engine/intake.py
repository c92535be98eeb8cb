"""From the user's arguments to a problem."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxem import trees
from jaxem.data import as_rows
from jaxem.engine.arguments import as_params, require_count, require_model
from jaxem.engine.ascent import OptimizerState, start_optimizer
from jaxem.engine.checks import check_columns, check_data, check_size, check_value, check_windows
from jaxem.engine.coordinates import Chart, make_space
from jaxem.engine.problem import Problem
from jaxem.engine.shapes import conform, shapes_of
from jaxem.engine.starts import call_init
from jaxem.engine.survey import bound_on_gaps, glance, take_survey
from jaxem.form import Params
from jaxem.model import Model, accepts
from jaxem.padding import Padding
from jaxem.rows import Rows, Survey
from jaxem.sequences import Packing


class Intake(NamedTuple):
    """A checked problem, the parameters that the user gave, whether those are all, and the rest of `Placement`."""

    problem: Problem
    params: Params
    complete: bool
    packing: Packing | None
    padding: Padding | None
    flat: bool


def take_in(
    model: Model,
    params: Params,
    data: Any,
    *,
    fixed: Any = (),
    argument: str = "params",
    num_runs: int = 0,
    pad: bool = False,
    moments: bool = True,
    **annotations: Any,
) -> Intake:
    """Check the arguments as far as their values are known. Only `init` may leave parameters out.

    Parameters that no run starts from may lie outside their constraints, as those of a finite difference do.
    A caller that reads no `moments` from the survey spares a pass. `pad` and `annotations` are those of `as_rows`.
    """
    require_model(model)
    model = model if annotations.get("groups") is None else _by_group(model)
    given = as_params(params, argument)
    # A start that takes no weights would count the padding.
    pad = pad and not trees.is_traced(given) and (not num_runs or model.init is None or accepts(model.init, "weights"))
    rows, packing, padding, flat = as_rows(model, data, pad=pad, **annotations)
    # Only its chunks say whether a stream has groups.
    model = _by_group(model) if rows.is_streamed and rows.units is not None else model
    given = given if rows.layout is None else rows.layout.beside(given)
    num_values, own_start = model.latent.num_values, not jax.tree.leaves(given)
    if own_start and (model.init is None or argument != "init"):
        raise ValueError(f"{argument} is needed" + ": this model has no start of its own." * (argument == "init"))
    size = (padding or rows).size if packing is None else packing.extent.size
    if own_start and model.form is not None and num_values > size:
        raise ValueError(f"data has {size} rows, too few to start {num_values:,} components from.")

    unweighted = size if padding is not None and annotations.get("weights") is None else None
    survey, gaps = None if moments or rows.layout is not None else glance(rows, num_values, unweighted), 0
    if survey is None:
        survey = take_survey(rows, num_values, unweighted)
        gaps = _inspect(model, *trees.values((rows, survey)), fitting=num_runs > 0, own_start=own_start)

    shapes = given
    if model.init is not None:
        leaves, structure = jax.tree.flatten(survey)
        shapes = _own_shapes(model, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), rows.dtype)
        given = conform(given, shapes_of(shapes), argument, partial=argument == "init")
    if num_runs:
        check_size(shapes, rows.dtype, num_runs)

    space = make_space(model, shapes, fixed)
    rules = dict(zip(trees.by_path(shapes), zip(space.constraints, space.held, strict=True), strict=True))
    leaves = []
    for path, leaf in trees.by_path(given).items():
        constraint, held = rules[path]
        # Held integers of a user's model may be indices.
        is_index = held and model.init is None and not jnp.issubdtype(leaf.dtype, jnp.floating)
        exact = leaf.dtype == rows.dtype and not getattr(leaf, "weak_type", False)
        leaves.append(leaf if is_index or exact else leaf.astype(rows.dtype))
        if num_runs:
            check_value(leaves[-1], constraint, held, trees.name(argument, path))
    problem = Problem(model, dataclasses.replace(rows, gaps=gaps), survey, space)
    given = jax.tree.unflatten(jax.tree.structure(given), leaves)
    return Intake(problem, given, len(leaves) == len(rules), packing, padding, flat)


def _inspect(model: Model, rows: Rows, survey: Survey, *, fitting: bool, own_start: bool) -> Any:
    """Check the data if its values are known, and return the bound on a row's gaps that the model must allow for."""
    gaps = None if model.form is not None or model.latent.marginalizes else 0
    if trees.is_traced(survey):
        return gaps
    survey = jax.tree.map(np.asarray, survey)
    check_data(model, rows, survey)
    if model.form is not None and fitting:
        if lags := getattr(model.latent, "lags", 0):
            check_windows(rows, survey, lags)
        check_columns(rows, survey, need_start=own_start)
    return bound_on_gaps(rows) if gaps is None and survey.incomplete else 0


def with_optimizer(problem: Problem, optimizer: Any, optimizer_steps: int) -> Problem:
    """Give the problem the user's optimizer."""
    require_count("optimizer_steps", optimizer_steps, least=1, most=10**6)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be an optax optimizer such as optax.adam(0.01), not {optimizer!r}.")
    return dataclasses.replace(problem, optimizer=optimizer, optimizer_steps=optimizer_steps)


def resumed(problem: Problem, params: Params, state: OptimizerState | None) -> OptimizerState | None:
    """Return the optimizer state of an earlier fit, or a fresh one if there is none for this optimizer."""
    if problem.optimizer is None:
        return None
    fresh = start_optimizer(problem.optimizer, Chart(problem.space, params, problem.rows.dtype))
    # A state that was loaded from a file has the same paths, but not the optimizer's own classes.
    old, new = trees.by_path(state), trees.by_path(fresh)
    if jax.tree.map(jnp.shape, old) != jax.tree.map(jnp.shape, new):
        return fresh
    return jax.tree.unflatten(jax.tree.structure(fresh), [jnp.asarray(old[path], new[path].dtype) for path in new])


def _by_group(model: Model) -> Model:
    return model if model.by_group is None else dataclasses.replace(model.by_group, automatic=model.automatic)


@functools.lru_cache(maxsize=256)
def _own_shapes(model: Model, structure: Any, leaves: tuple[Any, ...], dtype: np.dtype) -> Params:
    """Return the shapes of the model's own start. The survey's sample stands for the data."""

    def start(survey: Survey) -> Params:
        summary = model.form and model.form.summarize(survey, model.latent.num_values)
        return call_init(model, jax.random.key(0), Rows(survey.sample, dtype=dtype), {}, summary)

    return jax.eval_shape(start, jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves]))
