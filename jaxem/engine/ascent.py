"""Gradient ascent on Q, by default or with the user's optax optimizer. Neither keeps a step that lowers Q."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxem import trees
from jaxem.engine import quasi_newton
from jaxem.engine.coordinates import Chart
from jaxem.engine.quasi_newton import Memory, Slope

_MAX_EVALUATIONS, _MAX_ROUNDS, _MAX_DOUBTS = 100, 4, 3
# Gains for each unit of weight: one that shows the start to be far off, and one of a step that is back within reach.
_FAR_GAIN, _WITHIN_REACH = 10.0, 0.03
# The longest move of a logarithmic coordinate in one step.
_LOG_STRIDE = 4.0
_LEAST_TRUST = 1e-10
_ROUGHEST = 1e-2
_STEEP = 10.0


class Hill(NamedTuple):
    """Q per unit of weight, over the coordinates of `chart`.

    Attributes:
        evaluate: gives the value and the gradient in one pass; `value` and `gradient` give one each.
        information: gives an estimate of the curvature along each coordinate.
        noise: how much of a value may be rounding.
    """

    evaluate: Callable[[Array], tuple[Array, Array]]
    value: Callable[[Array], Array]
    gradient: Callable[[Array], Array]
    chart: Chart
    information: Callable[[Array], Array]
    noise: Array

    def slope(self, information: Array, position: Array, gradient: Array) -> Slope:
        """Precondition a gradient, dropping the entries that ask for a move too small to represent."""
        # Near a boundary the squared scores vanish faster than the curvature does.
        least = jnp.where(self.chart.inward != 0, jnp.abs(gradient), gradient**2)
        curvature = jnp.maximum(information, least)
        ascent = gradient / jnp.where(curvature > 0, curvature, 1)
        # Far from the maximum they are much too large. A step that can be felt lets the search find the true scale.
        resolution, far = self.chart.resolution, gradient * ascent > 1e-3
        # One outlier makes the slope in a log scale steep, and yet only one row's worth in this metric.
        far |= (self.chart.inward != 0) & (jnp.abs(gradient) > _STEEP)
        ascent = jnp.where(far, jnp.sign(ascent) * jnp.maximum(jnp.abs(ascent), 64 * resolution), ascent)
        lost = jnp.abs(self.chart.confined(position, gradient, ascent)) <= 0.5 * resolution
        return Slope(position, jnp.where(lost, 0, gradient), jnp.where(lost, 0, ascent))


class Climb(NamedTuple):
    """The outcome of an ascent.

    Attributes:
        first_gradient, information: those where it began.
        headroom: twice the gain that the curvature along that gradient left room for, if it was measured.
        stuck: whether it could not move and never will.
    """

    position: Array
    first_gradient: Array
    information: Array
    headroom: Array | float
    stuck: Array


class _Search(NamedTuple):
    """A round of the ascent. `base` is the value where it began; it is `afar` once it has gained a great deal."""

    here: Slope
    value: Array
    step: Array
    memory: Memory
    first_gradient: Array
    headroom: Array
    goal: Array
    base: Array
    afar: Array
    doubts: Array
    evaluations: Array
    done: Array


def climb(hill: Hill, precision: float) -> Climb:
    """Run L-BFGS, preconditioned by the information, until the distance left is `precision` times the first.

    Far from the maximum the information is no guide, and one coordinate's gain hides what the others lose. There
    each follows the sign of its own slope, until a new round can begin with the information of that place.
    """
    start = hill.chart.origin

    def one_round(state: tuple[Climb, Array, Array]) -> tuple[Climb, Array, Array]:
        so_far, rounds, _ = state
        information = hill.information(so_far.position)
        search = _run(hill, information, so_far.position, precision)
        position = search.here.position
        opening = trees.select(rounds == 0, (search.first_gradient, information, search.headroom), so_far[1:4])
        # The noise is that of the distant start, so in a later round doubts need not mean that rounding has taken over.
        again = search.afar | ((rounds > 0) & (search.doubts >= _MAX_DOUBTS))
        return Climb(position, *opening, (position == start).all()), rounds + 1, again

    blank = Climb(start, start, start, jnp.zeros((), start.dtype), jnp.array(False))
    state = (blank, jnp.zeros((), jnp.int32), jnp.array(True))
    return lax.while_loop(lambda state: state[2] & (state[1] < _MAX_ROUNDS), one_round, state)[0]


def _run(hill: Hill, information: Array, start: Array, precision: float) -> _Search:
    negligible = (4 * jnp.finfo(start.dtype).eps) ** 2

    def try_step(search: _Search) -> _Search:
        first, old = search.evaluations == 0, search.here
        value, gradient = hill.evaluate(old.position + search.step)
        new = hill.slope(information, old.position + search.step, gradient)
        gain, base = value - search.value, jnp.where(first, value, search.base)
        no_worse = jnp.isfinite(value + gradient @ search.step) & (value >= base)
        accepted = first | jnp.where(search.afar, no_worse, quasi_newton.improves(gain, hill.noise, old, new))
        afar = search.afar | (accepted & (value - base > _FAR_GAIN + 4 * hill.noise))
        memory, _ = quasi_newton.remember(search.memory, old, new, accepted & ~first, least=0.02)
        here = trees.select(accepted, new._replace(gradient=jnp.where(afar, gradient, new.gradient)), old)

        before, after = old.gradient @ search.step, new.gradient @ search.step
        shorter = _shortened(hill.chart, search.step, old.gradient, new.gradient)
        step = jnp.where(accepted, _onward(hill.chart, memory, here, search.step, afar), shorter)
        measured = (old.position == start).all() & jnp.isfinite(value) & (after < before) & (search.evaluations < 8)

        left = jnp.maximum(here.gradient @ step, jnp.where(accepted, here.gradient @ here.ascent, 0))
        # Near the end of a fit, so small a share of the distance would be finer than the coordinates' rounding.
        goal = jnp.clip(start.size * negligible, precision**2 * left, _ROUGHEST**2 * left)
        goal = jnp.where(afar, _WITHIN_REACH, jnp.where(first, goal, search.goal))
        # Short steps refused on the evidence of gradients alone mean that rounding has taken over.
        doubts = search.doubts + (~accepted & (jnp.abs(gain) <= hill.noise) & (before < 1e-4))
        going = (
            (left > jnp.maximum(goal, negligible))
            & (doubts < _MAX_DOUBTS)
            & (here.position + step != here.position).any()
        )
        return _Search(
            here=here,
            value=jnp.where(accepted, value, search.value),
            step=step,
            memory=memory,
            first_gradient=jnp.where(first, gradient, search.first_gradient),
            headroom=jnp.where(measured, jnp.minimum(search.headroom, before**2 / (before - after)), search.headroom),
            goal=goal,
            base=base,
            afar=afar,
            doubts=doubts,
            evaluations=search.evaluations + 1,
            done=~going | (search.evaluations >= _MAX_EVALUATIONS),
        )

    zeros, zero, count = jnp.zeros_like(start), jnp.zeros((), start.dtype), jnp.zeros((), jnp.int32)
    search = _Search(
        here=Slope(start, zeros, zeros),
        value=zero,
        step=zeros,
        memory=quasi_newton.empty(start),
        first_gradient=zeros,
        headroom=zero + jnp.inf,
        goal=zero,
        base=zero,
        afar=jnp.array(False),
        doubts=count,
        evaluations=count,
        done=jnp.array(False),
    )
    return lax.while_loop(lambda search: ~search.done, try_step, search)


def _shortened(chart: Chart, step: Array, old: Array, new: Array) -> Array:
    """Return what to try in place of a refused step, given the gradients at its ends."""
    before, after = old @ step, new @ step
    # A wild overshoot along some coordinates must not hold back those whose slope it has hardly changed.
    spared = (jnp.abs(new - old) < 0.5 * jnp.abs(old)) & (after < -1e3 * before)
    # That of the mean of a small component turns the slope of its scale as well.
    spared |= (chart.inward != 0) & ((chart.inward == 0) & (new * step < -1e3 * before)).any() & (before < 1e-2)
    return jnp.where(spared, step, step * jnp.clip(jnp.nan_to_num(before / (before - after)), 0.1, 0.5))


def _onward(chart: Chart, memory: Memory, here: Slope, last: Array, afar: Array) -> Array:
    """Return the step after one that was kept. From `afar` that is Rprop's (Riedmiller and Braun, 1993)."""
    by_signs = jnp.where(jnp.sign(last) == jnp.sign(here.gradient), 2 * last, -last / 4)
    # A probability that is no longer felt would run on until it underflows.
    by_signs = jnp.where((chart.inward * last < 0) & (jnp.abs(here.gradient) < 1e-4), 0, by_signs)
    step = jnp.where(afar, by_signs, quasi_newton.direction(memory, here, rescale=True))
    step = jnp.where(chart.inward != 0, jnp.clip(step, -_LOG_STRIDE, _LOG_STRIDE), step)
    step, plain = (chart.confined(here.position, here.gradient, move) for move in (step, here.ascent))
    return jnp.where(step @ here.gradient > 0, step, plain)


class OptimizerState(NamedTuple):
    """The optax state, the factor by which its updates are cut after they failed to raise Q, and Q's last slope."""

    inner: Any
    trust: Array
    steepness: Array


def start_optimizer(optimizer: optax.GradientTransformation, chart: Chart) -> OptimizerState:
    """Return a fresh state. The optimizer sees free coordinates, arranged like the parameters."""
    return OptimizerState(optimizer.init(chart.as_tree(chart.origin)), *jnp.ones(2, chart.origin.dtype))


def follow(
    hill: Hill, optimizer: optax.GradientTransformation, state: OptimizerState, num_updates: int, *, at_anchor: bool
) -> tuple[Climb, OptimizerState]:
    """Take `num_updates` of the user's optimizer, and keep them if together they raise Q.

    Q is evaluated on the way only if the optimizer reads it. `at_anchor` says that it is zero at the start.
    """
    chart, information = hill.chart, hill.information(hill.chart.origin)
    update = optax.with_extra_args_support(optimizer).update

    def loss(tree: Any) -> Array:
        return -hill.value(chart.as_vector(tree))

    def trust_at(gradient: Array) -> tuple[Array, Array]:
        """Restore the trust that was lost at a maximum once Q is steep again, as on a new batch."""
        slope = lax.stop_gradient(hill.slope(information, chart.origin, gradient))
        steepness = jnp.sqrt(slope.gradient @ slope.ascent)
        revived = steepness > jnp.maximum(10 * state.steepness, 3e-3)
        return jnp.where(revived, 1, state.trust), steepness

    def advance(carry: tuple[Array, Any, Array], count: Array) -> tuple[tuple[Array, Any, Array], None]:
        position, inner, first_gradient = carry
        value, gradient = hill.value(position), hill.gradient(position)
        # Adam's square root has no derivative where the gradient is exactly zero.
        live = gradient != 0
        descent = chart.as_tree(jnp.where(live, -gradient, 0))
        updates, inner = update(descent, inner, chart.as_tree(position), value=-value, grad=descent, value_fn=loss)
        first_gradient = jnp.where(count == 0, gradient, first_gradient)
        position += trust_at(first_gradient)[0] * jnp.where(live, chart.as_vector(updates), 0)
        return (position, inner, first_gradient), None

    start = chart.origin
    (position, inner, first_gradient), _ = lax.scan(advance, (start, state.inner, 0 * start), jnp.arange(num_updates))
    value, gradient = hill.evaluate(position)
    gain = value if at_anchor else value - hill.value(start)
    ends = Slope(start, first_gradient, first_gradient), Slope(position, gradient, gradient)
    # An optimizer that has not moved yet, as in a warm-up, keeps its state. One that went downhill starts afresh.
    idle = (position == start).all()
    rose = quasi_newton.improves(gain, hill.noise, *ends) & ~idle
    inner = trees.select(rose | idle, inner, start_optimizer(optimizer, chart).inner)
    still_rising = gradient @ (position - start) > 0
    trust, steepness = trust_at(first_gradient)
    trust = jnp.where(rose, jnp.minimum(trust * jnp.where(still_rising, 2, 1), 1), trust / 4)
    climb = Climb(jnp.where(rose, position, start), first_gradient, information, jnp.inf, trust < _LEAST_TRUST)
    return climb, OptimizerState(inner, jnp.maximum(trust, _LEAST_TRUST), steepness)
