"""The start of a state space model: guess the states from windows of the outcomes, then regress."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.engine.stretches import stretches_of
from jaxem.form import Params
from jaxem.latents.kalman.algebra import eliminate, safe_rsqrt
from jaxem.latents.kalman.moments import Moments, sum_rows
from jaxem.latents.kalman.orthogonal import orthogonalize
from jaxem.latents.kalman.system import NAMES, Regression, System, split_rows
from jaxem.rows import Rows, Survey
from jaxem.trees import PyTree

_NUM_WINDOWS = 2048
# The share of the errors of prediction that each noise starts with on top of its own: EM is slow to raise a small one.
_SLACK = 0.2


class Windows(NamedTuple):
    """B runs of W consecutive steps, in the user's coordinates.

    Attributes:
        y, x: (W, D, B) and (W, P, B); y is NaN past the end of a sequence.
        first, continued: (B,) whether a window begins a sequence, and whether it has a second step.
    """

    y: Array
    x: Array
    weights: Array
    first: Array
    continued: Array

    @classmethod
    def of(cls, rows: Rows, survey: Survey, num_states: int) -> "Windows":
        """Draw windows that are long enough to show so many states twice."""
        count = -(-num_states // split_rows(survey.sample, rows.dtype)[0].shape[1]) + 2
        drawn, steps = stretches_of(rows, survey, _NUM_WINDOWS, jnp.arange(count))
        y, x = jax.vmap(lambda data: split_rows(data, rows.dtype))(steps.data)
        y = jnp.where(steps.inside[:, :, None], y, jnp.nan)
        return cls(y.mT, x.mT, drawn.row_weights, steps.times == 0, steps.inside[1])

    @classmethod
    def unconnected(cls, data: PyTree, weights: Array) -> "Windows":
        """Return windows of rows whose order is not known."""
        y, x = (jnp.stack([each.T, each.T]) for each in split_rows(data, weights.dtype))
        return cls(y, x, weights, weights > 0, weights < 0)


def start_from(key: Array, windows: Windows, num_states: int, given: Params, floors: Array) -> System:
    """Return a system that roughly fits the windows, and that suits the matrices `given`."""
    weights, x, y = windows.weights / windows.weights.sum(), windows.x, _filled(windows)
    static = _regress(NAMES[2], given, jnp.zeros((0, len(weights)), y.dtype), x[0], y[0], weights)
    deviations = y - jax.vmap(static.drive)(x)
    before, after = _states(key, deviations, weights, num_states, given)
    dynamics = _regress(NAMES[1], given, before, x[1], after, jnp.where(windows.continued, weights, 0))
    emission = _regress(NAMES[2], given, before, x[0], y[0], weights)

    spread = _positive((before - (before @ weights)[:, None]) ** 2 @ weights, 1)
    innovations = _positive(jnp.diagonal(dynamics.covariance), spread)
    # A state that the windows happen to predict exactly must not start out as certain.
    innovations += jnp.finfo(y.dtype).eps * spread
    noise = dynamics.covariance + jnp.diag(_SLACK * innovations)
    errors = jnp.diagonal(emission.covariance + emission.states @ noise @ emission.states.T)
    firsts = weights * (windows.first + 1e-6)
    return System(
        Regression(0 * dynamics.states, 0 * dynamics.inputs, before @ firsts / firsts.sum(), jnp.diag(spread)),
        dynamics._replace(covariance=noise),
        emission._replace(covariance=emission.covariance + jnp.diag(_SLACK * errors + 4 * floors)),
    )


def _filled(windows: Windows) -> Array:
    """Give a missing outcome a neighbour's value, or else its column's mean."""

    def carry_over(last: Array, step: Array) -> tuple[Array, Array]:
        step = jnp.where(jnp.isnan(step), last, step)
        return step, step

    y = lax.scan(carry_over, windows.y[0], windows.y)[1]
    y = lax.scan(carry_over, y[-1], y, reverse=True)[1]
    seen = ~jnp.isnan(y[0])
    means = jnp.where(seen, y[0], 0) @ windows.weights / _positive(seen.astype(y.dtype) @ windows.weights, 1)
    return jnp.where(seen[None], y, means[None, :, None])


def _states(key: Array, deviations: Array, weights: Array, size: int, given: Params) -> tuple[Array, Array]:
    """Return states, (K, B), at the first and the second step of each window.

    They are the principal components of the outcomes to come, except where a given emission says what they are.
    """
    scales = lax.rsqrt(_positive(deviations[0] ** 2 @ weights, 1))
    standard = deviations * scales[None, :, None]
    stacks = jnp.concatenate([standard[:-1], standard[1:]], axis=2).reshape(-1, 2 * len(weights))
    shares = jnp.concatenate([weights, weights])[None] / 2

    def refine(axes: Array, _: None) -> tuple[Array, None]:
        return orthogonalize(0.01 * axes + (axes @ stacks * shares) @ stacks.T)[0].vectors, None

    axes = jax.random.normal(key, (size, len(stacks)), jnp.float32).astype(weights.dtype)
    states = lax.scan(refine, axes, length=3)[0] @ stacks
    states = eliminate((states * shares) @ states.T, lift=True).whitener @ states
    if "emission" in given:
        views = [given["emission"] * scales[:, None]]
        while "dynamics" in given and len(views) < len(deviations) - 1:
            views.append(views[-1] @ given["dynamics"])
        design = jnp.concatenate(views)
        whitener = eliminate(design.T @ design, lift=True).whitener
        solver = whitener.T @ (whitener @ design.T)
        implied = solver @ stacks[: len(design)]
        square = (implied**2 * shares).sum() / size
        states = implied + square * safe_rsqrt(square) * (states - solver @ (design @ states))
    return states[:, : len(weights)], states[:, len(weights) :]


def _regress(names: tuple, given: Params, states: Array, inputs: Array, targets: Array, weights: Array) -> Regression:
    """Return the least squares fit of rows (..., B), with the slopes and the bias that are `given`."""
    shapes = (len(targets), len(states)), (len(targets), len(inputs)), (len(targets),), (len(targets),) * 2
    zeros = [jnp.zeros(shape, targets.dtype) for shape in shapes]
    fit = Regression(*(given.get(name, zero) if zero.size else zero for name, zero in zip(names, zeros, strict=True)))
    residuals = targets - fit.states @ states - fit.drive(inputs)
    weight, mean, products = sum_rows([states, inputs, residuals], weights)
    moments = Moments(weight, mean, products / _positive(weight, 1), fit, jnp.ones_like(fit.bias))
    free = np.repeat([name not in given for name in names[:-1]], [len(states), len(inputs), 1])
    fit, noise = moments.regress(fit, jnp.asarray(free))
    return fit._replace(covariance=noise.root @ noise.root.T)


def _positive(values: Array, fallback: Array | float) -> Array:
    return jnp.where(values > 0, values, fallback)
