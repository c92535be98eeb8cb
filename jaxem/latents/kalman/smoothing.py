"""The half of the smoother that reads the outcomes: means forward and back, and the covariances on the way back."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.kalman.algebra import half_square, in_lanes, times, transposed
from jaxem.latents.kalman.gains import Gains
from jaxem.latents.kalman.observations import Observations, Series
from jaxem.latents.kalman.system import System
from jaxem.rows import untiled
from jaxem.tracing import shortcut
from jaxem.trees import PyTree

Step = Callable[[Array, Gains, PyTree], tuple[Array, PyTree]]
Visit = Callable[[Array, PyTree], tuple[Array, PyTree]]


class Schedule(NamedTuple):
    """The gains of all rows: their own, or a table in which each row has its `places`, (L, C)."""

    series: Series
    gains: Gains
    places: Array | None = None

    def by_row(self) -> "Schedule":
        """Give each row its own gains."""
        if self.places is None:
            return self
        return Schedule(self.series, jax.tree.map(lambda leaf: jnp.moveaxis(leaf[self.places], 1, -1), self.gains))

    def sweep(self, step: Step, start: Array, rows: PyTree, *, reverse: bool = False) -> PyTree:
        """Scan `step(state, gains, row)`, which is affine in its state (K, C), through the sequences.

        If they are cut, a first pass finds what each lane does to the state that it is entered with.
        """
        if self.places is None:
            return self._scan(lambda state, row: step(state, *row), start, (self.gains, rows), reverse)
        common = jnp.where(self.series.padding, 0, self.places).max(1)
        alike = (self.series.padding | (self.places == common[:, None])).all(1)

        def together(state: Array, row: PyTree) -> tuple[Array, PyTree]:
            return step(state, jax.tree.map(lambda leaf: leaf[row[0]], self.gains), row[-1])

        def apart(state: Array, row: PyTree) -> tuple[Array, PyTree]:
            return step(state, jax.tree.map(lambda leaf: jnp.moveaxis(leaf[row[1]], 0, -1), self.gains), row[-1])

        def either(state: Array, row: PyTree) -> tuple[Array, PyTree]:
            return shortcut(row[2], lambda: together(state, row), lambda: apart(state, row))

        def scan(visit: Visit) -> PyTree:
            return self._scan(visit, start, (common, self.places, alike, rows), reverse)

        if self.series.cut:
            return scan(either)
        if self.places.shape[1] == 1:
            return scan(together)
        return shortcut(alike.all(), lambda: scan(together), lambda: scan(apart))

    def _scan(self, visit: Visit, start: Array, steps: PyTree, reverse: bool) -> PyTree:
        def with_transfer(lane: tuple[Array, Array], row: PyTree) -> tuple[tuple[Array, Array], None]:
            def push(tangent: Array) -> tuple[Array, Array]:
                return jax.jvp(lambda state: visit(state, row)[0], lane[:1], (tangent,))

            return jax.vmap(push, 1, (None, 1))(lane[1]), None

        if self.series.cut:
            lanes = lax.scan(with_transfer, (jnp.zeros_like(start), _identities(start)), steps, reverse=reverse)[0]
            start = _entries(lambda state, end, transfer: transfer @ state + end, start, lanes, reverse)
        return lax.scan(visit, start, steps, reverse=reverse)[1]


class Filtered(NamedTuple):
    """Given the steps so far: each row's log-likelihood, (N,), and the means of its state and its sources, as tiles."""

    log_evidence: Array
    means: Array
    sources: Array


def filter_means(system: System, observations: Observations, schedule: Schedule) -> Filtered:
    """Run the filter's means forward."""
    series, count = schedule.series, len(observations.values)
    drives = jnp.where(series.first[None], system.initial.bias[:, None], system.dynamics.drive(series.x))

    def step(mean: Array, gains: Gains, row: PyTree) -> tuple[Array, Filtered]:
        first, drive, values, emission = row
        predicted = jnp.where(first[None], 0, system.dynamics.states @ mean) + drive
        errors = values - times(observations.emission if emission is None else emission, predicted)
        mean, reached = predicted + times(gains.gain, errors), times(gains.reach, errors)
        return mean, Filtered(-half_square(reached[:count]) - gains.log_root, mean, reached[count:])

    emissions = observations.emission if series.gaps else None
    rows = series.steps == 0, series.tiled(drives), series.tiled(observations.values), emissions
    filtered = schedule.sweep(step, jnp.zeros_like(rows[1][0]), rows)
    return filtered._replace(log_evidence=filtered.log_evidence.ravel() + observations.constant)


def smooth_means(schedule: Schedule, means: Array, sources: Array, last: Array | None = None) -> tuple[Array, Array]:
    """Return the states and their ω, both (K, N), given all steps. `last` is the ξ at the end of each lane.

    Noise that is added to the sources and to `last` makes these a draw.
    """
    size = means.shape[1]

    def step(white: Array, gains: Gains, row: PyTree) -> tuple[Array, tuple[Array, Array]]:
        padding, mean, sources = row
        # Padding may have had another row's gains.
        sources += jnp.where(padding[None], 0, times(gains.back, white))
        return sources[:size], (mean + times(gains.root, white), sources[size:])

    padding = schedule.series.padding
    if last is None:
        last, sources = jnp.zeros_like(means[0]), jnp.where(padding[:, None], 0, sources)
    states, noises = schedule.sweep(step, last, (padding, means, sources), reverse=True)
    return untiled(states), untiled(noises)


def smooth_covariances(schedule: Schedule) -> Array:
    """Return the covariance of each row's ξ given all steps, (L, K, K, C). The rows have their own gains."""
    gains = schedule.gains
    size = gains.root.shape[1]

    def step(covariance: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        back, rest = row[0][:size], row[1][:size]
        return sandwiched(back, covariance) + times(rest, transposed(rest)), covariance

    def with_transfer(lane: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        return (step(lane[0], row)[0], times(row[0][:size], lane[1])), None

    start, steps = _identities(gains.root[0]), (gains.back, gains.rest)
    if schedule.series.cut:
        lanes = lax.scan(with_transfer, (jnp.zeros_like(start), start), steps, reverse=True)[0]
        start = _entries(lambda state, end, transfer: sandwiched(transfer, state) + end, start, lanes, True)
    return lax.scan(step, start, steps, reverse=True)[1]


def sandwiched(matrix: Array, covariance: Array) -> Array:
    """Return the covariance of `matrix` times a variable."""
    return times(times(matrix, covariance), transposed(matrix))


def preceding(tiles: Array) -> Array:
    """Return for each row, (L, ..., C), the values of the row before it. A sequence's first row gets another's."""
    return jnp.concatenate([jnp.roll(tiles[-1:], 1, axis=-1), tiles[:-1]])


def _identities(like: Array) -> Array:
    return in_lanes(jnp.eye(len(like), dtype=like.dtype), like.reshape(len(like), -1, like.shape[-1]))


def _entries(cross: Callable[..., Array], start: Array, lanes: tuple[Array, ...], reverse: bool) -> Array:
    """Return the state that each lane is entered with, where `cross(state, *lane)` is the one that it hands on."""
    lanes = tuple(jnp.moveaxis(each, -1, 0) for each in lanes)
    entries = lax.scan(lambda state, lane: (cross(state, *lane), state), start[..., 0], lanes, reverse=reverse)[1]
    return jnp.moveaxis(entries, 0, -1)
