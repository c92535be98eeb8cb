"""From the user's arguments to a problem, with an error that names the cause for whatever is wrong."""

import dataclasses
import functools
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxem import trees
from jaxem.data import as_array, as_rows, check_values
from jaxem.constraints import Constraint
from jaxem.engine.ascent import OptimizerState, start_optimizer
from jaxem.engine.coordinates import Chart, make_space
from jaxem.engine.problem import Problem
from jaxem.engine.result import Result
from jaxem.engine.starts import call_init
from jaxem.engine.survey import most_gaps, take_survey
from jaxem.form import Params
from jaxem.model import Model
from jaxem.rows import Rows, Survey


class Intake(NamedTuple):
    """A checked problem, the parameters that the user gave, and whether those are all of them."""

    problem: Problem
    params: Params
    complete: bool


def take_in(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    posterior: Any = None,
    fixed: Any = (),
    argument: str = "params",
    constrained: bool = True,
) -> Intake:
    """Check the arguments as far as their values are known.

    Only `init` may leave parameters out. Unless they must be `constrained`, parameters may lie anywhere, as those of
    a finite difference do.
    """
    require_model(model)
    rows = as_rows(model, data, weights, labels, posterior)
    survey = take_survey(rows, model.latent.num_values)
    if not trees.is_traced(survey):
        rows = _checked(model, rows, survey)

    given = as_params(params, argument)
    shapes = given
    if model.init is not None:
        shapes = _own_shapes(model, *_abstract(survey), rows.dtype)
        given = _conform(given, shapes, argument)
    elif not jax.tree.leaves(given):
        raise ValueError(f"{argument} is needed: this model has no start of its own.")
    missing = [path for path in trees.by_path(shapes) if path not in trees.by_path(given)]
    if missing and argument != "init":
        raise ValueError(f"{argument} lacks {', '.join(repr('/'.join(path)) for path in missing)}.")

    space = make_space(model, shapes, fixed)
    rules = dict(zip(trees.by_path(shapes), zip(space.constraints, space.held, strict=True), strict=True))
    leaves = []
    for path, leaf in trees.by_path(given).items():
        constraint, held = rules[path]
        # Held integers of a user's model may be indices.
        is_index = held and model.init is None and not jnp.issubdtype(leaf.dtype, jnp.floating)
        exact = leaf.dtype == rows.dtype and not getattr(leaf, "weak_type", False)
        leaves.append(leaf if is_index or exact else leaf.astype(rows.dtype))
        if constrained:
            check_value(leaves[-1], constraint, held, trees.name(argument, path))
    return Intake(
        Problem(model, rows, survey, space), jax.tree.structure(given).unflatten(leaves), not missing
    )


def check_value(leaf: Array | np.ndarray, constraint: Constraint, held: bool, name: str) -> None:
    """Refuse a parameter outside its constraint."""
    if leaf.ndim < constraint.event_ndim:
        raise ValueError(
            f"{name} has shape {leaf.shape}, but its constraint needs {constraint.event_ndim} axes."
        )
    if trees.is_traced(leaf):
        return
    value = np.asarray(leaf)
    invalid = np.isnan(value).any() or (not held and np.isinf(value).any())
    violation = "must be finite" if invalid else constraint.violation(value)
    if violation is not None:
        shown = np.array2string(value, precision=6, threshold=12, max_line_width=200).replace("\n", "")
        raise ValueError(f"{name} {violation}, but it is {shown}.")


def with_optimizer(problem: Problem, optimizer: Any, optimizer_steps: int) -> Problem:
    """Give the problem the user's optimizer."""
    require_count("optimizer_steps", optimizer_steps, least=1, most=10**6)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be an optax optimizer such as optax.adam(0.01), but it is {optimizer!r}."
        )
    return dataclasses.replace(problem, optimizer=optimizer, optimizer_steps=optimizer_steps)


def resumed(problem: Problem, params: Params, state: OptimizerState | None) -> OptimizerState | None:
    """Return the optimizer state of an earlier fit, or a fresh one if there is none for this optimizer."""
    if problem.optimizer is None:
        return None
    fresh = start_optimizer(problem.optimizer, Chart(problem.space, params, problem.rows.dtype))
    same = jax.tree.structure(state) == jax.tree.structure(fresh)
    return (
        state
        if same and jax.tree.all(jax.tree.map(lambda a, b: a.shape == jnp.shape(b), state, fresh))
        else fresh
    )


def as_key(key: Any) -> Array | np.ndarray:
    """Accept None, a seed, or a key in either of JAX's two styles."""
    if key is None or isinstance(key, Integral):
        return np.array([0, int(key or 0) % 2**32], np.uint32)
    if isinstance(key, Array | np.ndarray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.shape == (() if typed else (2,)) and (typed or key.dtype == np.uint32):
            return key
    raise ValueError(f"key must be one key from jax.random.key, or an integer seed, but it is {key!r}.")


def typed_key(key: Array) -> Array:
    """Finish `as_key`, inside a compiled function."""
    return key if key.ndim == 0 else jax.random.wrap_key_data(key, impl="threefry2x32")


def require_count(argument: str, value: Any, *, least: int, most: int) -> None:
    """Refuse anything but an integer in a range."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        hint = " It sets a shape, so it must be static under jit." if trees.is_traced(value) else ""
        raise ValueError(
            f"{argument} must be an integer from {least} to {most:,}, but it is {value!r}.{hint}"
        )


def require_model(model: Any) -> None:
    """Refuse anything but a model."""
    if not isinstance(model, Model):
        raise ValueError(f"model must be a jaxem.Model, but it is a {type(model).__name__}.")


def as_params(params: Any, argument: str) -> Params:
    """Return the parameters, or those of a result, with an array at every leaf."""
    params = params.params if isinstance(params, Result) else {} if params is None else params
    named = trees.by_path(params, is_leaf=trees.is_numbers)
    leaves = [as_array(leaf, trees.name(argument, path)) for path, leaf in named.items()]
    return jax.tree.structure(params, is_leaf=trees.is_numbers).unflatten(leaves)


def check_hooks(problem: Problem, params: Params) -> Array:
    """Call the user's functions once, while tracing, to see that they return scalars.

    The result depends on whatever they close over, so it is a tracer if any of that is.
    """
    model = problem.model
    values = {}
    if problem.form.remainder is not None:
        row = jax.tree.map(lambda leaf: leaf[0], problem.rows.data)
        values["log_joint"] = problem.form.remainder(params, row, jnp.zeros((), jnp.int32))
    if model.log_prior is not None:
        values["log_prior"] = model.log_prior(params)
    for hook, value in values.items():
        if not isinstance(value, Array | np.ndarray | np.number | int | float) or np.ndim(value):
            found = f"shape {value.shape}" if hasattr(value, "shape") else repr(type(value).__name__)
            raise ValueError(
                f"{hook} must return a scalar, but it returned {found}. Sum its terms over the columns."
            )
    return sum(values.values(), jnp.zeros(()))


def explain(problem: Problem) -> None:
    """Let the model refuse observations outside its support."""
    rows = problem.rows
    if problem.model.explain is None:
        return
    data = jax.tree.map(np.asarray, rows.data)
    if rows.weights is not None:
        # Rows of no weight take another's place, so that the rest keep their numbers.
        weights = np.asarray(rows.weights)
        source = np.where(weights > 0, np.arange(rows.size), weights.argmax())
        data = jax.tree.map(lambda leaf: leaf[source], data)
    message = problem.model.explain(data)
    if message is not None:
        raise ValueError(message)


def refuse_start(problem: Problem, params: Params, evidence: Array) -> None:
    """Say why the objective is not finite at the start, given each row's log-likelihood there."""
    explain(problem)
    values = np.asarray(evidence)
    bad = ~np.isfinite(values) & (np.asarray(problem.rows.row_weights) > 0)
    if not bad.any():
        cause = "log_prior is" if problem.model.log_prior is not None else "the sum of the log-likelihood is"
        raise ValueError(f"{cause} not finite at init. Start elsewhere, or rescale the data and the weights.")
    row = int(np.argmax(bad))
    where = f"row {row}" + (f" and {bad.sum() - 1} more" if bad.sum() > 1 else "")
    edges = [
        trees.name("init", path)
        for (path, leaf), constraint in zip(
            trees.by_path(params).items(), problem.space.constraints, strict=True
        )
        if constraint.on_boundary(leaf).any()
    ]
    hint = f" {' and '.join(edges)}: an entry is on the boundary of its constraint." if edges else ""
    if values[row] == -np.inf:
        raise ValueError(f"data is impossible under the start: init gives {where} probability zero.{hint}")
    if any(np.isnan(leaf[row]).any() for leaf in jax.tree.leaves(problem.rows.data)):
        hint += " That row of data holds NaN, so log_joint must mask missing entries."
    raise ValueError(f"log_joint is {values[row]} at init for data {where}: it must be finite or -inf.{hint}")


def _checked(model: Model, rows: Rows, survey: Survey) -> Rows:
    total, incomplete, moments = jax.device_get(
        (survey.total, survey.incomplete, (survey.means, survey.variances))
    )
    if not (0 < total < np.inf and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(moments))):
        check_values(rows)
        if model.form is not None:
            raise ValueError(
                f"data or weights are so large that their squares overflow {rows.dtype}. Rescale them."
            )
    # A few sizes of bound keep similar data sets from each compiling anew.
    gaps = int(most_gaps(rows)) if incomplete and model.form is not None else 0
    step = 1 << max(gaps.bit_length() - 2, 0)
    return dataclasses.replace(rows, gaps=min(-(-gaps // step) * step, rows.num_columns))


def _abstract(survey: Survey) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    """Return a hashable description of the survey, whose sample stands for the data."""
    leaves, structure = jax.tree.flatten(survey)
    return structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)


@functools.lru_cache(maxsize=256)
def _own_shapes(
    model: Model, structure: Any, leaves: tuple[jax.ShapeDtypeStruct, ...], dtype: np.dtype
) -> Params:
    def start(survey: Survey) -> Params:
        summary = model.form and model.form.summarize(survey, model.latent.num_values)
        return call_init(model, jax.random.key(0), Rows(survey.sample, dtype=dtype), {}, summary)

    return jax.eval_shape(start, structure.unflatten(leaves))


def _conform(given: Params, shapes: Params, argument: str) -> Params:
    """Check given parameters against those of the model's own start. Axes of length one may be left out."""
    named, wanted = trees.by_path(given), trees.by_path(shapes)
    if () in named and () not in wanted:
        raise ValueError(
            f"{argument} must be a dict of parameters, from {['/'.join(path) for path in wanted]}."
        )
    trees.spread(named, shapes, argument)
    leaves = []
    for path, leaf in named.items():
        shape = wanted[path].shape if path in wanted else None
        if shape is None or (leaf.shape != shape and leaf.shape != tuple(n for n in shape if n != 1)):
            raise ValueError(
                f"{trees.name(argument, path)} has shape {leaf.shape}, but this model and data need shape {shape}."
            )
        leaves.append(leaf if leaf.shape == shape else leaf.reshape(shape))
    return jax.tree.structure(given).unflatten(leaves)
