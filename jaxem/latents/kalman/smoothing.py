"""The half of the smoother that reads the outcomes: means forward and back, and the covariances on the way back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.kalman.algebra import half_square, in_lanes, times, transposed
from jaxem.latents.kalman.gains import Gains
from jaxem.latents.kalman.observations import Observations, Series
from jaxem.latents.kalman.system import System
from jaxem.relay import entries, in_all, largest
from jaxem.rows import untiled
from jaxem.tracing import shortcut
from jaxem.trees import PyTree

# From a state, the gains and a row, to the next state and the row's results.
Step = Callable[[Array, Gains, PyTree], tuple[Array, PyTree]]
Finish = Callable[[Gains, PyTree, PyTree], PyTree]


class Schedule(NamedTuple):
    """The gains of all rows: their own, (L, ..., C), or a table of `distinct` steps, whose last serves all later."""

    series: Series
    gains: Gains
    distinct: Array | int | None = None

    def at(self, steps: Array) -> Gains:
        """Return the table's gains at one step of a sequence, or on a new first axis at several."""
        assert self.distinct is not None
        places = jnp.minimum(steps, self.distinct - 1)
        return jax.tree.map(
            lambda leaf: leaf.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False), self.gains
        )

    def roots(self) -> Array:
        """Return the root of each row's filtered covariance, (L, K, K, C)."""
        return self.gains.root if self.distinct is None else jnp.moveaxis(self.at(self.series.steps).root, 1, -1)

    def sweep(self, step: Step, finish: Finish, start: Array, rows: PyTree, *, reverse: bool = False) -> PyTree:
        """Scan `step`, which is affine in its state (K, C), and return `finish(gains, row, results)` of each row.

        If the sequences are cut, a first pass finds what each lane does to the state that it is entered with.
        """

        def whole(state: Array, gains: Gains, row: PyTree) -> tuple[Array, PyTree]:
            state, results = step(state, gains, row)
            return state, finish(gains, row, results)

        def with_transfer(lane: tuple[Array, Array], gains: Gains, row: PyTree) -> tuple[tuple[Array, Array], None]:
            def push(tangent: Array) -> tuple[Array, Array]:
                return jax.jvp(lambda state: step(state, gains, row)[0], lane[:1], (tangent,))

            return jax.vmap(push, 1, (None, 1))(lane[1]), None

        def in_step() -> PyTree:
            # Each operation in a scan costs more than its work, so all that can waits for one large product.
            gains = self.at(self._common())
            results = lax.scan(lambda state, each: step(state, *each), start, (gains, rows), reverse=reverse)[1]
            return jax.vmap(finish)(gains, rows, results)

        if self.series.cut:
            lanes = self.scan(with_transfer, (jnp.zeros_like(start), _identities(start)), rows, reverse)[0]
            start = entries(
                lambda state, end, transfer: transfer @ state + end, start, lanes, self.series.spread, reverse
            )
        alone = self.series.steps.shape[1] == 1
        # To lay out large gains for each step of one lane would cost more than it saves.
        if self.series.cut or self.distinct is None or (alone and len(start) > 12):
            return self.scan(whole, start, rows, reverse)[1]
        if alone:
            return in_step()
        return shortcut(self._alike().all(), in_step, lambda: self.scan(whole, start, rows, reverse)[1])

    def scan(self, step: Callable[..., Any], start: PyTree, rows: PyTree, reverse: bool) -> tuple[PyTree, PyTree]:
        """Scan `step(state, gains, row)` down the lanes. Gains that all lanes share come without lanes."""
        if self.distinct is None:
            return lax.scan(lambda state, each: step(state, *each), start, (self.gains, rows), reverse=reverse)

        def visit(state: PyTree, each: PyTree) -> tuple[PyTree, PyTree]:
            steps, common, alike, row = each

            def together() -> tuple[PyTree, PyTree]:
                return step(state, self.at(common), row)

            def apart() -> tuple[PyTree, PyTree]:
                return step(state, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), self.at(steps)), row)

            return together() if len(steps) == 1 else shortcut(alike, together, apart) if self.series.cut else apart()

        return lax.scan(visit, start, (self.series.steps, self._common(), self._alike(), rows), reverse=reverse)

    def _common(self) -> Array:
        return largest(self.series.steps.max(1), self.series.spread)

    def _alike(self) -> Array:
        """Say at which steps, (L,), all rows but the padding have the same gains."""
        assert self.distinct is not None
        alike = self.series.steps >= jnp.minimum(self._common(), self.distinct - 1)[:, None]
        return in_all((self.series.padding | alike).all(1), self.series.spread)


class Filtered(NamedTuple):
    """Given the steps so far: each row's log-likelihood, (N,), and the means of its state and its sources, as tiles."""

    log_evidence: Array
    means: Array
    sources: Array


def filter_means(system: System, observations: Observations, schedule: Schedule) -> Filtered:
    """Run the filter's means forward."""
    series, (initial, dynamics, _) = schedule.series, system

    def step(mean: Array, gains: Gains, row: PyTree) -> tuple[Array, tuple[Array, Array]]:
        first, drive, values, emission = row
        predicted = jnp.where(first[None], initial.bias[:, None], dynamics.states @ mean + drive)
        errors = values - times(observations.emission if emission is None else emission, predicted)
        mean = predicted + times(gains.gain, errors)
        return mean, (mean, errors)

    def finish(gains: Gains, _: PyTree, results: tuple[Array, Array]) -> Filtered:
        mean, errors = results
        return Filtered(-half_square(times(gains.whitener, errors)) - gains.log_root, mean, times(gains.reach, errors))

    (length, num_lanes), emissions = series.steps.shape, observations.emission if series.gaps else None
    drives = (
        series.tiled(dynamics.drive(series.x))
        if len(series.x)
        else jnp.tile(dynamics.bias[None, :, None], (length, 1, 1))
    )
    rows = series.steps == 0, drives, series.tiled(observations.values), emissions
    filtered = schedule.sweep(step, finish, jnp.zeros((len(initial.bias), num_lanes), drives.dtype), rows)
    return filtered._replace(log_evidence=filtered.log_evidence.ravel() + observations.constant)


def smooth_means(schedule: Schedule, filtered: Filtered, draws: Array | None = None) -> tuple[Array, Array]:
    """Return the states and their ω, both (K, N), given all steps.

    With standard normal `draws`, (L + 1, K, C), the states are a path from the posterior.
    """
    size = filtered.means.shape[1]

    def step(white: Array, gains: Gains, row: PyTree) -> tuple[Array, Array]:
        padding, _, source, _, draw = row
        before = source + times(gains.back[:size], white)
        # Padding may have had another row's gains.
        if draw is None:
            return jnp.where(padding[None], 0, before), white
        return jnp.where(padding[None], draw, before + times(gains.rest, draw)), white

    def finish(gains: Gains, row: PyTree, white: Array) -> tuple[Array, Array]:
        _, mean, _, noise, _ = row
        return mean + times(gains.root, white), noise + times(gains.back[size:], white)

    last, draws = (jnp.zeros_like(filtered.means[0]), None) if draws is None else (draws[0], draws[1:])
    rows = schedule.series.padding, filtered.means, filtered.sources[:, :size], filtered.sources[:, size:], draws
    states, noises = schedule.sweep(step, finish, last, rows, reverse=True)
    return untiled(states), untiled(noises)


def smooth_covariances(schedule: Schedule, finish: Callable[[Gains, Array], PyTree]) -> PyTree:
    """Return `finish(gains, covariance)` of each row, with the covariance, (K, K, C), of its ξ given all steps."""
    size, count = schedule.gains.root.shape[1], schedule.series.steps.shape[1]

    def earlier(covariance: Array, gains: Gains) -> Array:
        return sandwiched(gains.back[:size], covariance) + in_lanes(gains.doubt, covariance)

    def step(covariance: Array, gains: Gains, padding: Array) -> tuple[Array, PyTree]:
        return jnp.where(padding[None, None], identities, earlier(covariance, gains)), finish(gains, covariance)

    def with_transfer(lane: tuple[Array, Array], gains: Gains, padding: Array) -> tuple[tuple[Array, Array], None]:
        transfer = jnp.where(padding[None, None], 0, times(gains.back[:size], lane[1]))
        return (step(lane[0], gains, padding)[0], transfer), None

    start = identities = _identities(jnp.zeros((size, count), schedule.gains.root.dtype))
    if schedule.series.cut:
        lanes = schedule.scan(with_transfer, (jnp.zeros_like(start), start), schedule.series.padding, True)[0]
        spread = schedule.series.spread
        start = entries(lambda state, end, transfer: sandwiched(transfer, state) + end, start, lanes, spread, True)
    return schedule.scan(step, start, schedule.series.padding, True)[1]


def sandwiched(matrix: Array, covariance: Array) -> Array:
    """Return the covariance of `matrix` times a variable."""
    return times(matrix, transposed(times(matrix, covariance)))


def _identities(like: Array) -> Array:
    return in_lanes(jnp.eye(len(like), dtype=like.dtype), like[None])
