"""The smoother as a whole, and what is asked of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.latents.kalman.algebra import Factors, eliminate, padded, times, transposed
from jaxem.latents.kalman.gains import Chain, Gains, by_row, by_step
from jaxem.latents.kalman.moments import Moments, sum_rows
from jaxem.latents.kalman.observations import Observations, Series, observe
from jaxem.latents.kalman.smoothing import (
    Filtered,
    Schedule,
    filter_means,
    sandwiched,
    smooth_covariances,
    smooth_means,
)
from jaxem.latents.kalman.spreads import sum_spreads
from jaxem.latents.kalman.system import Regression, System
from jaxem.latents.latent import Answer, Inferred, Normal
from jaxem.reduction import weighted
from jaxem.relay import summed
from jaxem.rows import untiled
from jaxem.tracing import batch_first, differentiated_as, shortcut
from jaxem.trees import PyTree

T = TypeVar("T")

# A long sequence shares its gains if they settle within half so many steps, and the work saved repays compiling.
_TABLE_LENGTH = 512
_LEAST_SHARED_WORK = 1 << 20


class Pass(NamedTuple):
    """A filter that has run. Its states are measured from `centre`, and `system` is the user's.

    Attributes:
        factors, noise: those of the system's three covariances, stacked, and of the outcomes' alone.
    """

    system: System
    centre: Array
    factors: Factors
    noise: Factors
    observations: Observations
    schedule: Schedule
    filtered: Filtered

    def smoothed(self) -> tuple[Array, Array]:
        """Return the means of the states and of their white noise, both (K, N)."""
        return smooth_means(self.schedule, self.filtered)

    def residuals(self, states: Array) -> Array:
        """Return the outcomes' expected white noise, (D, N)."""
        series, seen = self.schedule.series, self.observations
        if not series.gaps:
            return seen.white - seen.loading @ states
        return seen.white - untiled(jax.vmap(times)(seen.loading, series.tiled(states)))

    def answer(self, values: PyTree) -> Answer:
        """Answer with values for each row."""
        return Answer(self.filtered.log_evidence, values)


@functools.partial(jax.jit, static_argnums=0)
def ask(question: Callable[..., T], system: System, series: Series, *arguments: Array) -> T:
    """Filter, and return `question` of that `Pass`.

    Derivatives take no shortcuts: a collapse has none where the emission loses rank, and those of a covariance can
    still be changing when it has settled.
    """
    plain, thrifty = (functools.partial(_run, question, thrifty=each) for each in (False, True))
    if series.spread:
        # A rule is traced only once a derivative is taken, when the shards' axis may no longer have its name.
        value = thrifty(*lax.stop_gradient((system, series)), arguments)
        return differentiated_as(value, plain(system, series, arguments))
    run = jax.custom_jvp(thrifty)
    run.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return run(system, series, arguments)


def _run(question: Callable[..., T], system: System, series: Series, arguments: PyTree, *, thrifty: bool) -> T:
    centre = _centre(*lax.stop_gradient((system, series)))
    centred, factors = system.about(centre), jax.vmap(eliminate)(system.stacked().covariance)
    roots = jax.vmap(lambda each: each.leading(len(centre)).root)(factors)
    chain = Chain(system.dynamics.states, roots[0], roots[1])
    noise = jax.tree.map(lambda leaf: leaf[2], factors).leading(len(series.y))
    observations = observe(centred.emission, noise, series, collapse=thrifty)

    def finish(schedule: Schedule) -> T:
        filtered = filter_means(centred, observations, schedule)
        return batch_first(question(Pass(system, centre, factors, noise, observations, schedule, filtered), *arguments))

    def separately() -> T:
        return finish(Schedule(series, by_row(chain, observations.emission, series)))

    worthwhile = thrifty and series.steps.size * len(centre) ** 3 >= _LEAST_SHARED_WORK
    if series.gaps or (series.cut and not worthwhile):
        return separately()
    length = _TABLE_LENGTH if series.cut else len(series.steps)
    table, distinct = by_step(chain, observations.emission, length, settling=thrifty)
    shared = Schedule(series, table, distinct)
    if not series.cut:
        return finish(shared)
    memory = jnp.linalg.matrix_power(table.back[distinct - 1, : len(centre)], length // 2)
    forgets = (memory**2).sum() < jnp.finfo(memory.dtype).eps
    return shortcut(forgets & (distinct <= length // 2), lambda: finish(shared), separately)


def _centre(system: System, series: Series) -> Array:
    """Return a state near which all stay if the outcomes lie far from zero, where its rounding would hide the noise."""
    some = slice(None, None, series.steps.size // 256 | 1)
    shares = (~series.missing[:, some] & (series.weights[some] > 0)[None]).astype(series.y.dtype)
    counts = summed(shares.sum(1), series.spread)
    y = series.y[:, some] - system.emission.inputs @ series.x[:, some]
    level = summed((shares * y).sum(1), series.spread) / jnp.maximum(counts, 1)
    variances = summed((shares * (y - level[:, None]) ** 2).sum(1), series.spread) / jnp.maximum(counts, 1)
    centre = system.resting_state(level, counts > 0)
    far = (counts > 1) & ((level - system.emission.bias) ** 2 > 64 * variances)
    return jnp.where(far.any() & jnp.isfinite(centre).all(), centre, 0)


def expected(run: Pass) -> Inferred:
    """Return the log-likelihood and the moments of the three regressions, stacked."""
    series, (states, noises) = run.schedule.series, run.smoothed()
    size, spreads = len(states), sum_spreads(run.schedule, run.observations.loading)
    anchor, before = run.system.stacked(), untiled(series.preceding(series.tiled(states)))
    regressors = size + len(series.x)
    identity = np.eye(regressors + anchor.bias.shape[1], dtype=states.dtype)

    def sums(parts: list[Array], weights: Array, spread: Array) -> tuple[Array, Array, Array, Array]:
        """Sum rows of the regressors, if there are any, and of the white noise, without and with the spread."""
        weight, mean, products = sum_rows(parts, weights)
        uncertain = np.r_[: len(spread) - len(parts[-1]), regressors : regressors + len(parts[-1])]
        places, uncertain = identity[:, uncertain[0] :][:, : len(mean)], identity[:, uncertain]
        products = places @ products @ places.T
        return weight, places @ mean, products, products + uncertain @ spread @ uncertain.T

    def coloured(weight: Array, mean: Array, products: Array, anchor: Regression, noise: Factors) -> Moments:
        scale = jnp.asarray(identity).at[regressors:, regressors:].set(noise.root)
        covariance = scale @ products @ scale.T / jnp.where(weight > 0, weight, 1)
        return Moments(weight, scale @ mean + padded(run.centre, len(mean)), covariance, anchor, noise.pivots)

    unseen = jnp.pad(run.observations.unseen, (size, 0))
    parts = (
        sums([noises], jnp.where(series.first, series.weights, 0), spreads.initial),
        sums([before, series.x, noises], jnp.where(series.first, 0, series.weights), spreads.dynamics),
        sums([states, series.x, run.residuals(states)], series.seen_weights, spreads.emission + unseen),
    )
    weights, means, _, products = map(jnp.stack, zip(*parts, strict=True))
    moments = jax.vmap(coloured)(weights, means, products, anchor, run.factors)
    evidence = weighted(run.filtered.log_evidence, series.weights).sum()
    cancelled = _cancelled(run, weights[2], means[2], products[2]) + _carried(run, *parts[1][:3])
    return Inferred(evidence, moments, moments, cancelled=lax.stop_gradient(cancelled))


def _cancelled(run: Pass, weight: Array, mean: Array, products: Array) -> Array:
    """Return the size of the terms that cancel in the errors of prediction, given the sums of the emission."""
    slopes, rows = run.system.emission.slopes, run.schedule.series.steps.size
    lengths = jnp.sqrt(weight * (weight * mean**2 + jnp.abs(jnp.diagonal(products))))[: slopes.shape[1]]
    sizes = jnp.abs(run.noise.whitener).sum(0)[:, None] * jnp.abs(slopes) * lengths[None]
    # The errors have either sign, so their rounding adds up only as a random walk does.
    return sizes.sum() / rows**0.5


def _carried(run: Pass, weight: Array, mean: Array, products: Array) -> Array:
    """Return the same for the steps of the states, whose rounding lingers if they have little noise of their own.

    The likelihood's slope in one step is the expected noise of that step over its covariance.
    """
    slopes, rows = run.system.dynamics.slopes, run.schedule.series.steps.size
    size, regressors = slopes.shape
    squares, own = products + weight * jnp.outer(mean, mean), slice(regressors, regressors + size)
    whitener = jax.tree.map(lambda leaf: leaf[1], run.factors).leading(size).whitener
    pulls = jnp.sqrt(jnp.abs((whitener * (squares[own, own] @ whitener)).sum(0)))
    # A typical rounding is a quarter of the largest, and counting more would end a slow fit early.
    return 0.25 * pulls @ jnp.abs(slopes) @ jnp.sqrt(jnp.abs(jnp.diagonal(squares)[:regressors])) / rows**0.5


def evidence(run: Pass) -> Answer:
    """Answer with no values."""
    return run.answer(None)


def mode(run: Pass) -> Answer:
    """Answer with the smoothed means."""
    return run.answer(run.smoothed()[0].T + run.centre[None])


def posterior(run: Pass) -> Answer:
    """Answer with each state given all steps."""

    def covariances(schedule: Schedule) -> Array:
        return smooth_covariances(schedule, lambda gains, covariance: _symmetric(sandwiched(gains.root, covariance)))

    return run.answer(Normal(mode(run).values, _for_each_row(covariances, run.schedule)))


def filtered(run: Pass) -> Answer:
    """Answer with each state given the steps so far."""

    def covariances(schedule: Schedule) -> Array:
        return jax.vmap(lambda root: _symmetric(times(root, transposed(root))))(schedule.roots())

    return run.answer(
        Normal(untiled(run.filtered.means).T + run.centre[None], _for_each_row(covariances, run.schedule))
    )


def pairs(run: Pass) -> Answer:
    """Answer with the covariance of the previous state and this one, given all steps."""

    def with_white(gains: Gains, covariance: Array) -> Array:
        """Return that of the previous ξ and this state."""
        return times(gains.back[: len(covariance)], transposed(times(gains.root, covariance)))

    def covariances(schedule: Schedule) -> Array:
        return jax.vmap(times)(schedule.series.preceding(schedule.roots()), smooth_covariances(schedule, with_white))

    return run.answer(_for_each_row(covariances, run.schedule))


def draw(run: Pass, keys: Array) -> Answer:
    """Answer with a path from the posterior for each key."""
    means = run.filtered.means

    def path(key: Array) -> Array:
        draws = jax.random.normal(key, (len(means) + 1, *means.shape[1:]), means.dtype)
        return smooth_means(run.schedule, run.filtered, draws)[0].T + run.centre[None]

    batch = max((1 << 21) // means.size, 1)
    return run.answer(lax.map(path, keys, batch_size=min(batch, len(keys))).swapaxes(0, 1))


def imputed(run: Pass) -> Answer:
    """Answer with the expected outcomes, (N, D)."""
    emission, states = run.system.about(run.centre).emission, run.smoothed()[0]
    explained = emission.states @ states + run.noise.root @ run.residuals(states)
    return run.answer((explained + emission.drive(run.schedule.series.x)).T)


def _for_each_row(covariances: Callable[[Schedule], Array], schedule: Schedule) -> Array:
    """Lay tiles (L, K, K, C) out as rows. Sequences of one length that share their gains need only one lane."""
    series, (length, count) = schedule.series, schedule.series.steps.shape

    def as_rows(schedule: Schedule) -> Array:
        found = jnp.moveaxis(covariances(schedule), -1, 1)
        return jnp.broadcast_to(found, (length, count, *found.shape[2:])).reshape(-1, *found.shape[2:])

    if schedule.distinct is None or series.cut or count == 1:
        return as_rows(schedule)
    lane = dataclasses.replace(series, steps=series.steps[:, :1], padding=series.padding[:, :1])
    equal = (
        series.padding.all(0) | (series.steps == lane.steps).all(0) & (series.padding == lane.padding).all(0)
    ).all()
    return shortcut(equal, lambda: as_rows(schedule._replace(series=lane)), lambda: as_rows(schedule))


def _symmetric(matrix: Array) -> Array:
    return 0.5 * (matrix + transposed(matrix))
