"""Standard errors from the observed information, carried to the user's coordinates by the delta method."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem import linalg, trees
from jaxem.analysis.curvature import Landscape
from jaxem.analysis.information import Information, observe
from jaxem.engine import inference
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import Chart
from jaxem.engine.intake import take_in
from jaxem.engine.problem import Problem
from jaxem.engine.result import FitWarning
from jaxem.form import Params
from jaxem.model import Model
from jaxem.scale.entry import takes_any_data
from jaxem.tracing import full_precision

# Several square matrices of this side are held at once, and decomposed.
_MOST_ENTRIES = 12_000
# A fit ends at least this near its maximum, in standard deviations of one row's estimate.
_NEAR = 3e-3


class _Spread(NamedTuple):
    """The errors of the parameters.

    Attributes:
        root: R with covariance R Rᵀ, a row for each entry. The covariance itself may leave the dtype's range.
        bounded, unidentified: the entries that have no error, like the parameters.
        shortfall: how many standard errors away the maximum lies.
    """

    errors: Params
    root: Array
    bounded: Params
    unidentified: Params
    shortfall: Array


@takes_any_data
def standard_errors(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
) -> Params:
    """Return the standard errors of a fit, like `params`, from the curvature of its objective (prior included).

    They are 0 where held. They are NaN, with a warning, where an entry is on a boundary or not identified; the
    others are then given the entries on a boundary. The arguments are those of `fit`.
    """
    return _spread(model, params, data, fixed, weights=weights, labels=labels, lengths=lengths, groups=groups).errors


@takes_any_data
def parameter_covariance(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
) -> Array:
    """Return the covariance matrix of all entries of `params`, in the order of `jax.flatten_util.ravel_pytree`.

    The roots of its diagonal are the `standard_errors`. An entry that has none has NaN in its row and column.
    """
    root = _spread(model, params, data, fixed, weights=weights, labels=labels, lengths=lengths, groups=groups).root
    return full_precision(jnp.matmul)(root, root.T)


def _spread(model: Model, params: Params, data: Any, fixed: Any, **annotations: Any) -> _Spread:
    taken = take_in(model, params, data, fixed=fixed, num_runs=1, **annotations)
    problem, params = taken.problem, taken.params
    if model.latent.hard:
        raise ValueError("model assigns rows outright, so it has no likelihood to take errors from. Use bootstrap.")
    sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    moving = sum(size for size, held in zip(sizes, problem.space.held, strict=True) if not held)
    if moving > _MOST_ENTRIES:
        raise ValueError(
            f"params has {moving:,} entries that are not held, and the information matrix can have at most "
            f"{_MOST_ENTRIES:,} rows. Hold some with fixed, or use bootstrap."
        )
    if not moving:
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, problem.rows.dtype), params)
        return _Spread(zeros, jnp.zeros((sum(sizes), 0), problem.rows.dtype), None, None, jnp.zeros(()))

    landscape = Landscape(problem, params)
    if landscape.eager and not np.isfinite(inference.ask(inference.EVIDENCE, taken)).all():
        raise ValueError("data has a log-likelihood that is not finite at params, so they are not a fit to it.")
    information = observe(landscape)
    spread = compiled(_propagate, outermost=landscape.eager)(landscape.problem, landscape.params, information)
    if landscape.eager:
        _warn(spread, bool(information.finite))
    return spread


def _propagate(problem: Problem, params: Params, information: Information) -> _Spread:
    chart = Chart(problem.space, params, problem.rows.dtype)
    position, directions, curvatures, slopes, leaks, inside, bounded, finite = information
    unravel = ravel_pytree(chart.as_tree(position))[1]

    def entries(position: Array) -> Array:
        return ravel_pytree(problem.outward(chart.params(position)))[0].astype(position.dtype)

    def moves(direction: Array) -> Array:
        return jax.jvp(entries, (position,), (direction,))[1]

    changes = jax.vmap(moves, out_axes=1)(directions)
    # Squares could leave the range of the dtype.
    units = jnp.abs(changes).max(1)
    changes /= jnp.where(units > 0, units, 1)[:, None]
    variances = jnp.where(curvatures > 0, 1 / jnp.where(curvatures > 0, curvatures, 1), 0)
    # Any entry moves a little along a flat direction, which is known no better than rounding and the maximum allow.
    error = 25 * ((changes @ leaks) ** 2).sum(1) + changes**2 @ (
        (16 * problem.eps * variances) ** 2 + 100 * slopes @ slopes
    )
    flat = changes**2 @ (curvatures == 0) > jnp.minimum(error, 1e-3 * changes**2 @ variances)
    silent = chart.needed & ~inside & ~bounded
    flat |= moves(jnp.where(silent, 2 + jnp.cos(jnp.arange(silent.size, dtype=position.dtype)), 0)) != 0

    distance = jnp.sqrt(slopes**2 @ variances)
    shortfall = jnp.where(distance > _NEAR, distance * jnp.sqrt(problem.survey.total), 0)
    edge = ravel_pytree(_on_boundary(problem, params, chart.as_tree(bounded), unravel(units)))[0]
    root = changes * jnp.sqrt(variances / problem.survey.total)[None]
    root = jnp.where((edge | flat | ~finite)[:, None], jnp.nan, root)
    return _Spread(
        errors=unravel(units * jnp.linalg.norm(root, axis=1)),
        root=units[:, None] * root,
        bounded=unravel(edge.astype(root.dtype)),
        unidentified=unravel((flat & ~edge).astype(root.dtype)),
        shortfall=shortfall,
    )


def _on_boundary(problem: Problem, params: Params, bounded: Params, mobility: Params) -> list[Array]:
    """Mark the entries whose coordinates are `bounded`, and those that their constraint pins along with them."""
    space, marks = problem.space, []
    for i, (leaf, mark, moves) in enumerate(zip(*map(jax.tree.leaves, (params, bounded, mobility)), strict=True)):
        constraint, mask = space.constraints[i], space.masks[i]
        free = jnp.full(leaf.shape, not space.held[i]) if mask is None else ~mask
        mark = free & ((mark != 0) | constraint.on_boundary(leaf))
        if constraint.event_ndim == 1:
            mark |= mark.any(-1, keepdims=True) & (moves == 0)
        elif constraint.event_ndim == 2:
            mark = ~linalg.outer(~linalg.diagonal(mark), ~linalg.diagonal(mark))
        marks.append(free & mark)
    return marks


def _warn(spread: _Spread, finite: bool) -> None:
    causes = []
    if not finite:
        causes.append("All standard errors are NaN: a derivative of log_joint is not finite. See check_model.")
    else:
        if spread.shortfall > 1:
            causes.append(
                f"params is about {float(spread.shortfall):.2g} standard errors from a maximum, so the errors are "
                "not those of a fit. Pass the data, weights and fixed that the fit had, and let it converge."
            )
        if names := _names(spread.bounded):
            causes.append(f"Standard errors are NaN for {names}: on a boundary or a floor, or with no data.")
        if names := _names(spread.unidentified):
            causes.append(
                f"Standard errors are NaN for {names}: not identified. Hold entries with fixed, or add a prior."
            )
    if causes:
        warnings.warn(" ".join(causes), FitWarning, stacklevel=5)


def _names(marks: Params) -> str:
    counts = {path: (int(mark.sum()), mark.size) for path, mark in trees.by_path(jax.device_get(marks)).items()}
    return ", ".join(
        trees.name("params", path) + f" ({count} of {size} entries)" * (count < size)
        for path, (count, size) in counts.items()
        if count
    )
