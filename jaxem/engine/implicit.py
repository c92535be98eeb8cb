"""The implicit derivative of a maximum, from the equation that a step leaves it in place.

It does not matter how the fit got there. Leaves with a closed form enter through it, in their own coordinates: that
preconditions the solve and stays regular at probabilities of zero. The others enter through the gradient of the
objective in free coordinates.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.engine import linear
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import expect
from jaxem.engine.maximization import closed_form, plan
from jaxem.engine.problem import Problem
from jaxem.engine.surrogate import q_gradient, squared_scores
from jaxem.form import Params
from jaxem.tracing import without_derivatives


def at_maximum(problem: Problem, found: Params, start: Params, valid: Array) -> Params:
    """Return `found` with the derivatives of the maximum, which are NaN unless it is `valid`.

    Held entries follow `start`. So do those that the data says nothing about, as in an empty component.
    """
    space, dtype = problem.space, problem.rows.dtype
    if all(space.held):
        return start
    structure = jax.tree.structure(found)
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(start), space.held, space.masks, strict=True))
    anchor = [s if held else f if mask is None else jnp.where(mask, s, f) for f, s, held, mask in pairs]
    following = [s if held else f + (s - lax.stop_gradient(s)) for f, s, held, _ in pairs]
    ascended = plan(problem, found).ascended
    closed = [i for i, held in enumerate(space.held) if not held and not ascended[i]]
    chart = Chart(space, jax.tree.unflatten(structure, anchor), dtype, ascended)

    def join(params: Params, free: Array) -> Array:
        leaves = jax.tree.leaves(params)
        return ravel_pytree(([leaves[i] for i in closed], free if any(ascended) else None))[0]

    root, split = ravel_pytree(([anchor[i] for i in closed], chart.origin if any(ascended) else None))
    root = lax.stop_gradient(root)
    is_closed = jnp.arange(root.size) < sum(anchor[i].size for i in closed)

    def params_at(unknowns: Array) -> Params:
        values, free = split(unknowns)
        leaves = list(anchor) if free is None else jax.tree.leaves(chart.params(free))
        for i, value in zip(closed, values, strict=True):
            leaves[i] = value
        return jax.tree.unflatten(structure, leaves)

    def defect(unknowns: Array) -> Array:
        params, free = params_at(unknowns), split(unknowns)[1]
        expectation = expect(problem, params, settled=True)
        if free is not None:
            free = chart.pull_back(free, q_gradient(problem, params, expectation))
        return join(closed_form(problem, params, expectation).params, free) - jnp.where(is_closed, unknowns, 0)

    def survey_equation() -> tuple[Array, Array]:
        """Return the curvature along each unknown, and which equations say nothing."""
        information = squared_scores(problem, found, found, lambda g: join(g, chart.pull_back(chart.origin, g)))
        information = jnp.where((information > 1e-30) & jnp.isfinite(information), information, 1)
        probe = jnp.cos(jnp.arange(root.size, dtype=dtype)) * lax.rsqrt(information)
        response = jnp.abs(jax.jvp(defect, (root,), (probe,))[1])
        # A prior, or a probability near zero, curves the objective more than the scores show.
        stiffer = jnp.where(is_closed, 1, jnp.maximum(response * lax.rsqrt(information), 1))
        return information * stiffer, response < 1e-20 * jnp.where(is_closed, jnp.abs(probe), 1)

    curvature, silent = without_derivatives(survey_equation)
    start_unknowns = join(
        jax.tree.unflatten(structure, following), chart.locate(jax.tree.unflatten(structure, following))
    )

    def residual(unknowns: Array) -> Array:
        # A fit that stopped short still depends on its start, which must then get NaN too.
        unsettled = jnp.where(valid, 0, start_unknowns - root)
        step = defect(unknowns) / jnp.where(is_closed, 1, curvature)
        return jnp.where(silent, start_unknowns - unknowns, step + unsettled)

    return params_at(linear.at_root(residual, root, jnp.sqrt(curvature), valid))
