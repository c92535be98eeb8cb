"""The objective's derivatives along given directions in free coordinates, per unit of weight."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.constraints import Constraint
from jaxem.engine.checks import Probe, check_probe, probe_hooks
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import expect
from jaxem.engine.maximization import adapted
from jaxem.engine.problem import Problem, summarized
from jaxem.engine.scoring import offsets_of
from jaxem.engine.surrogate import q_gradient, squared_scores
from jaxem.form import Params
from jaxem.tracing import full_precision
from jaxem.trees import is_traced, select


class Bend(NamedTuple):
    """Minus the Hessian times some directions, as rows; the gradient; the floor's share of it; and the objective."""

    products: Array
    gradient: Array
    support: Array
    objective: Array


class Landscape:
    """The objective of a problem around `params`, which are measured from the problem's origin."""

    def __init__(self, problem: Problem, params: Params) -> None:
        derived, self.params, probe = _settle(problem, params)
        check_probe(problem.model, probe)
        self.problem = derived.with_data_of(problem)
        self.eager = not is_traced((self.problem, self.params, probe))
        self._inset: Array | np.bool_ = np.False_
        self._unguarded = dataclasses.replace(problem.model, latent=problem.model.latent.unguarded())
        self._hurries = self.eager and self._unguarded != problem.model

    def first_bend(self, position: Array, directions: Array, count: Array) -> Bend:
        """Like `bend`. If that is not finite, this and all later ones move entries on a boundary just inside it.

        At 0 log 0, the derivative along any other parameter is NaN too.
        """
        found = self.bend(position, directions, count)
        if self.eager and np.isfinite(found.products).all():
            return found
        self._inset = ~jnp.isfinite(found.products).all()
        return select(self._inset, self.bend(position, directions, count * self._inset), found)

    def bend(self, position: Array, directions: Array, count: Array) -> Bend:
        """Differentiate along the first `count` rows of `directions`. Later products may be left at zero."""
        run = compiled(_bend, outermost=self.eager, hot=self.problem.is_large)
        arguments = self.params, position, directions, count, self._inset
        if self._hurries:
            found = run(dataclasses.replace(self.problem, model=self._unguarded), *arguments)
            if all(np.isfinite(part).all() for part in found):
                return found
            self._hurries = False
        return run(self.problem, *arguments)

    def complete_information(self, position: Array, directions: Array) -> Array:
        """Estimate what the curvature along each of the `directions` would be if z were observed."""
        return compiled(_complete_information, outermost=self.eager)(self.problem, self.params, position, directions)


@jax.jit
@full_precision
def _settle(problem: Problem, params: Params) -> tuple[Problem, Params, Probe]:
    problem = summarized(dataclasses.replace(problem, key=jax.random.key(0)))
    probe, problem = probe_hooks(problem, params), adapted(problem, params)
    return problem.with_data_of(None), problem.inward(params), probe


def _just_inside(problem: Problem, params: Params, wanted: Array) -> Params:
    def move(leaf: Array, constraint: Constraint) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        limits = jnp.finfo(leaf.dtype)
        step = jnp.maximum(limits.eps * jnp.abs(lax.stop_gradient(leaf)), float(limits.tiny) ** 0.4)
        step = jnp.where(constraint.on_boundary(leaf + step), -step, step)
        return leaf + jnp.where(wanted & constraint.on_boundary(leaf), step, 0)

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(move, leaves, problem.space.constraints))


def _bend(problem: Problem, anchor: Params, position: Array, directions: Array, count: Array, inset: Array) -> Bend:
    chart, rows = Chart(problem.space, anchor, problem.rows.dtype), problem.rows

    def slopes(position: Array) -> tuple[Array, tuple[Array, Array]]:
        params = _just_inside(problem, chart.params(position), inset)
        expectation = expect(problem, params, settled=True)
        shares = expectation.stats.counts / problem.survey.total
        support = jax.grad(lambda position: shares @ offsets_of(problem, chart.params(position)))(position)
        return chart.pull_back(position, q_gradient(problem, params, expectation)), (support, expectation.objective)

    def along(direction: Array) -> Bend:
        gradient, change, others = jax.jvp(slopes, (position,), (direction,), has_aux=True)
        return Bend(-change, gradient, *others)

    # A latent that ties rows together holds numbers for all of them, and again for each direction.
    held = rows.size * (rows.num_columns + problem.model.latent.num_values) + position.size
    size = min(max((1 << 20) // held, 1), 32, len(directions))

    def visit(index: Array, found: Bend) -> Bend:
        batch = lax.dynamic_slice_in_dim(directions, index * size, size)
        new = jax.vmap(along, out_axes=Bend(0, None, None, None))(batch)  # type: ignore[arg-type]
        return new._replace(products=lax.dynamic_update_slice_in_dim(found.products, new.products, index * size, 0))

    blank = Bend(*map(jnp.zeros_like, (directions, position, position, problem.survey.total)))
    return lax.fori_loop(0, -(-count // size), visit, blank)


def _complete_information(problem: Problem, anchor: Params, position: Array, directions: Array) -> Array:
    chart = Chart(problem.space, anchor, problem.rows.dtype)
    params = chart.params(position)
    return squared_scores(problem, params, params, lambda gradient: directions @ chart.pull_back(position, gradient))
