"""The observed information, and what it says about each direction: determined, flat, or run to a boundary.

No threshold on a Hessian's eigenvalues can tell a flat direction from a weak one: units and offsets stretch them,
rounding blurs them, and a fit that stops just short of the maximum bends a flat valley. So the weak directions
of a first Hessian are measured again, each on its own scale, and once more a Newton step further on. A curvature
is real if it is the same at both points, and more than the rounding of the complete-data information.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxem import linalg
from jaxem.analysis.curvature import Bend, Landscape
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import Chart
from jaxem.engine.problem import Problem
from jaxem.form import Params

# Directions with less curvature than this share of their coordinates' are measured again.
_WEAK = 0.03
# Toward a boundary, slope and curvature in a logarithm vanish together, so Newton's step stays longer than this.
_RUNNING = 0.2
# Second derivatives overflow float32 at a probability whose logarithm is much lower.
_DEEPEST = 27.0


class Information(NamedTuple):
    """The principal directions of the information per unit of weight, among the coordinates that are `inside`.

    Attributes:
        directions: as rows, each of about unit length in the complete-data information.
        curvatures: along each; zero where it is flat.
        slopes: the gradient along each.
        leaks: how much of each curved direction (row) may have got into each flat one (column) by error.
        inside: the coordinates that are needed, informed and off the boundary.
        bounded: those that have run to a boundary or rest on a floor.
        finite: whether all derivatives were.
    """

    position: Array
    directions: Array
    curvatures: Array
    slopes: Array
    leaks: Array
    inside: Array
    bounded: Array
    finite: Array


class _Sketch(NamedTuple):
    """The first Hessian: its eigenvalues in rising order, and their directions."""

    directions: Array
    curvatures: Array
    inside: Array
    num_weak: Array


def observe(landscape: Landscape) -> Information:
    """Measure the information at the landscape's parameters."""
    problem, params = landscape.problem, landscape.params

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        return compiled(function, outermost=landscape.eager)(*arguments)

    origin, axes = run(_axes, problem, params)
    complete = landscape.complete_information(origin, axes)
    position, order, probes, count = run(_first_probes, problem, params, complete)
    first = landscape.first_bend(position, probes, count)
    complete = landscape.complete_information(position, axes)
    hessian, bounded, deeper = run(_find_boundaries, problem, params, position, order, probes, first, complete)
    fading = landscape.complete_information(deeper, axes)
    sketch = run(_sketch, problem, params, hessian, bounded, complete, fading)
    complete = landscape.complete_information(position, sketch.directions)
    directions, curvatures = run(_rescale, sketch, complete)
    here = run(_refine, sketch, directions, curvatures, landscape.bend(position, directions, sketch.num_weak))
    onward = run(_newton_step, position, directions, here, first.gradient)
    there = run(_refine, sketch, directions, curvatures, landscape.bend(onward, directions, sketch.num_weak))
    return run(_conclude, position, sketch, directions, here, there, first.gradient, bounded)


def _chart(problem: Problem, params: Params) -> Chart:
    return Chart(problem.space, params, problem.rows.dtype)


def _axes(problem: Problem, params: Params) -> tuple[Array, Array]:
    origin = _chart(problem, params).origin
    return origin, jnp.eye(origin.size, dtype=origin.dtype)


def _unit_lengths(information: Array) -> Array:
    usable = (information > jnp.finfo(information.dtype).tiny ** 0.9) & jnp.isfinite(information)
    return jnp.where(usable, information, 1) ** -0.5


def _first_probes(problem: Problem, params: Params, complete: Array) -> tuple[Array, Array, Array, Array]:
    """Return where to differentiate, and the axes to do so along: the needed ones first, with their number."""
    chart = _chart(problem, params)
    lost = (chart.inward * chart.origin < -_DEEPEST) & ~(complete > 1e-10)
    order = jnp.argsort(~chart.needed)
    probes = jnp.diag(jnp.where(chart.inward != 0, 1, _unit_lengths(complete)))[order]
    return jnp.where(lost, -_DEEPEST * chart.inward, chart.origin), order, probes, chart.needed.sum()


def _find_boundaries(
    problem: Problem, params: Params, position: Array, order: Array, probes: Array, first: Bend, complete: Array
) -> tuple[Array, Array, Array]:
    """Return minus the Hessian, the coordinates on a boundary, and a position nearer still to those boundaries."""
    chart = _chart(problem, params)
    hessian = (first.products / probes.sum(1, keepdims=True))[jnp.argsort(order)]
    curvature, size = jnp.abs(jnp.diagonal(hessian)), jnp.maximum(problem.survey.total, problem.rows.size)
    pull, support = -chart.inward * first.gradient, chart.inward * first.support
    running = (pull > _RUNNING * curvature) & (pull < jnp.maximum(0.5 / size, 1e-3))
    arrived = (size * (curvature + jnp.abs(pull)) < 1e-4) | (chart.resolution > 0.02)
    # A variance stops on its way to zero where its slope is lost in the rounding of the complete-data information.
    arrived |= curvature < problem.eps**0.68 * complete
    bounded = chart.needed & (chart.inward != 0) & (running | arrived | (support > _RUNNING * curvature))
    return hessian, bounded, position - jnp.where(bounded, chart.inward, 0)


def _sketch(
    problem: Problem, params: Params, hessian: Array, bounded: Array, complete: Array, deeper: Array
) -> _Sketch:
    information = jnp.maximum(jnp.abs(jnp.diagonal(hessian)), complete)
    # What is known of a component fades with its weight.
    silent = (deeper < 0.6 * complete) | (information < jnp.finfo(hessian.dtype).tiny ** 0.9)
    inside = _chart(problem, params).needed & ~bounded & ~silent
    lengths = jnp.where(inside, _unit_lengths(information), 0)
    scaled = jnp.where(linalg.outer(inside, inside), lengths[:, None] * hessian * lengths[None], jnp.diag(~inside))
    curvatures, vectors = jnp.linalg.eigh(scaled)
    return _Sketch(vectors.T * lengths[None], curvatures, inside, (curvatures < _WEAK).sum())


def _rescale(sketch: _Sketch, complete: Array) -> tuple[Array, Array]:
    """Give the directions unit length in the complete-data information, where rounding is about epsilon."""
    sizes = jnp.maximum(jnp.maximum(jnp.abs(sketch.curvatures), complete), jnp.finfo(complete.dtype).eps)
    return sketch.directions / jnp.sqrt(sizes)[:, None], sketch.curvatures / sizes


def _refine(sketch: _Sketch, directions: Array, curvatures: Array, again: Bend) -> Array:
    """Return the information between the directions, with the weak ones' rows measured anew."""
    weak = jnp.arange(len(directions)) < sketch.num_weak
    measured = jnp.where(sketch.inside[None], again.products, 0) @ directions.T
    return linalg.symmetrize(
        jnp.where(weak[:, None], measured, jnp.where(weak[None], measured.T, jnp.diag(curvatures)))
    )


def _newton_step(position: Array, directions: Array, information: Array, gradient: Array) -> Array:
    curvatures, vectors = jnp.linalg.eigh(information)
    directions = vectors.T @ directions
    damped = jnp.maximum(curvatures, 0) / (curvatures**2 + jnp.finfo(position.dtype).eps ** 1.2)
    steps = directions @ jnp.nan_to_num(gradient) * damped
    return position + steps / jnp.maximum(10 * jnp.linalg.norm(steps), 1) @ directions


def _conclude(
    position: Array, sketch: _Sketch, directions: Array, here: Array, there: Array, gradient: Array, bounded: Array
) -> Information:
    curvatures, vectors = jnp.linalg.eigh(there)
    change = vectors.T @ (here - there) @ vectors
    real = (curvatures > jnp.finfo(here.dtype).eps ** 0.78) & (jnp.abs(jnp.diagonal(change)) < 0.5 * curvatures)
    leaks = jnp.where(linalg.outer(real, ~real), change / curvatures[:, None], 0)
    directions = vectors.T @ directions
    slopes = directions @ jnp.where(sketch.inside, gradient, 0)
    finite = jnp.isfinite(curvatures + slopes).all()
    return Information(
        position, directions, jnp.where(real, curvatures, 0), slopes, leaks, sketch.inside, bounded, finite
    )
