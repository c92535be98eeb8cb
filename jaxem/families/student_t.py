"""The multivariate Student t family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import Constraint, positive, positive_definite
from jaxem.families.ellipsoids import Ellipsoids, Moments, Whitened
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition, prior_strength
from jaxem.families.gaussian import Gaussian, Scales
from jaxem.families.saddlepoint import deviance, stirling_error
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or, smallest_count
from jaxem.latents.discrete import Posterior
from jaxem.linalg import LOG_2PI
from jaxem.rows import Survey
from jaxem.tracing import shortcut

_NORMAL = Gaussian("full")
_LEAST_DOF, _MOST_DOF = 1e-2, 1e6
# Where a fit starts and the prior peaks, and about the information that one row has on 1 / dof.
_TYPICAL_DOF, _ROW_INFORMATION = 10.0, 2.0


class Tails(NamedTuple):
    """The statistics. All but the moments are (K,).

    Attributes:
        weights, moments: of the rows, each weighted by its expected precision as well.
        dof, slope, curvature: the total log density as a parabola in u = `dof` / new dof - 1.
    """

    weights: Array
    moments: Moments
    dof: Array
    slope: Array
    curvature: Array


@dataclass(frozen=True)
class StudentT(Family):
    """Heavy-tailed components, with `means` (K, D), scale matrices `scales` (K, D, D) and `dof` (K,).

    Means and scales take the EM step of a scale mixture of normals, with `Gaussian`'s floor and prior. That
    step would move large degrees of freedom very slowly, so they take a damped Newton step in 1 / dof on the
    t density itself, from sums of the same pass. They stay between 0.01 and a million, where nearly normal
    data ends.
    """

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"scales": positive_definite, "dof": positive}

    @property
    def shapes(self) -> Shapes:
        return {"means": ("K", "D"), "scales": ("K", "D", "D"), "dof": ("K",)}

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        means, scales, dof = (jnp.asarray(params[name])[z][None] for name in ("means", "scales", "dof"))
        normal, x = Ellipsoids(means, scales), jnp.reshape(x, (1, -1))

        def density(gaps: int) -> Array:
            return _log_densities(normal.whiten(x, gaps), dof[:, None])[0, 0]

        return shortcut(~jnp.isnan(x).any(), lambda: density(0), lambda: density(x.size))

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        normal_key, precision_key = jax.random.split(key)
        centred = {"means": jnp.zeros_like(params["means"]), "covariances": params["scales"]}
        half = 0.5 * params["dof"][z]
        precision = jax.random.gamma(precision_key, half, dtype=half.dtype) / half
        return params["means"][z] + _NORMAL.sample(centred, normal_key, z, None) * lax.rsqrt(precision)

    def embed(self, data: Array, weights: Array) -> Array:
        return _fenced(data, weights)

    def centres(self, given: Params) -> Array | None:
        return given.get("means")

    def start(self, partition: Partition, given: Params, summary: Scales) -> dict[str, Array]:
        normal = _NORMAL.start(partition._replace(data=_fenced(partition.data, partition.weights)), given, summary)
        dof = jnp.full_like(normal["means"][:, 0], _TYPICAL_DOF)
        return {"means": normal["means"], "scales": normal["covariances"], "dof": dof}

    def summarize(self, survey: Survey, num_values: int) -> Scales:
        # The variance of heavy tails says nothing of their scale.
        weights = jnp.ones_like(survey.sample[:, 0])
        sample = Partition.whole(_fenced(survey.sample, weights), weights)
        variances = sample.mean_squares(sample.data - sample.means(sample.data))[0]
        return _NORMAL.summarize(survey, num_values)._replace(prior=variances / num_values**2)

    def origin(self, survey: Survey, held: frozenset[str]) -> Array:
        return _NORMAL.origin(survey, held)

    def translate(self, params: Params, shift: Array) -> Params:
        return _NORMAL.translate(params, shift)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        normals, dof, previous = (
            Ellipsoids(params["means"], params["scales"]),
            params["dof"],
            setting.previous,
        )
        pivot = normals.pivot(previous and Statistics(previous.values.weights, previous.values.moments))

        def block(x: Array) -> tuple[Array, Callable[[Posterior], tuple]]:
            white = normals.whiten(x, setting.gaps)

            def accumulate(posterior: Posterior) -> tuple:
                shares = posterior.responsibilities
                precisions = (dof[:, None] + white.observed) / (dof[:, None] + white.distances)
                slopes, bends = jax.jvp(lambda dof: _slopes(white, dof), (dof[:, None],), (dof[:, None],))
                tails = [(shares * term).sum(1) for term in (slopes, slopes**2, bends + slopes)]
                return posterior.counts, normals.sums(white, shares * precisions, shares, pivot), tails

            return _log_densities(white, dof[:, None]) + setting.offsets[:, None], accumulate

        def finish(raw: tuple) -> tuple[Statistics, Array]:
            counts, sums, tails = raw
            moments, accurate = normals.moments(sums, pivot)
            slope, squares, bend = (ratio_or(total, counts, 0) for total in tails)
            # Both estimates of the curvature add up, which halves the step, as the scales move at the same
            # time. The slope's part keeps u within a half.
            squared = (squares + jnp.abs(bend)) ** 2 + 4 * slope**2
            curvature = jnp.sqrt(squared + smallest_count(counts.dtype) ** 1.5)
            return Statistics(counts, Tails(sums[0], moments, dof, counts * slope, counts * curvature)), accurate

        return Kernel(block, finish, normals.width(setting.gaps) + 4 * len(dof), normals.cancellation())

    def penalty(self, params: Params, summary: Scales) -> Array | None:
        return _NORMAL.penalty(_as_normal(params), summary)

    def log_prior(self, params: Params, summary: Scales) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        tails = 0.5 * _ROW_INFORMATION * ((1 / params["dof"] - 1 / _TYPICAL_DOF) ** 2).sum()
        return _NORMAL.log_prior(_as_normal(params), summary) - prior_strength(params) * tails

    def q(self, params: Params, stats: Statistics) -> Array:
        normals, tails = Ellipsoids(params["means"], params["scales"]), stats.values
        change = tails.dof / params["dof"] - 1
        spread = stats.counts @ normals.half_log_det + 0.5 * tails.weights @ normals.expected_distances(tails.moments)
        return change @ (tails.slope - 0.5 * tails.curvature * change) - spread

    def maximize(self, params: Params, stats: Statistics, summary: Scales, held: frozenset[str]) -> Params:
        tails = stats.values
        centres, spreads = tails.moments
        means = params["means"] if "means" in held else centres
        shares = ratio_or(tails.weights, stats.counts, 0)[:, None, None]
        moments = Moments(means, shares * (spreads + Ellipsoids.square(centres - means)))
        normal = _NORMAL.maximize(_as_normal(params), Statistics(stats.counts, moments), summary, held - {"scales"})

        pull = prior_strength(params) * _ROW_INFORMATION / tails.dof
        slope = tails.slope + pull * (1 / _TYPICAL_DOF - 1 / tails.dof)
        dof = tails.dof / (1 + ratio_or(slope, tails.curvature + pull / tails.dof, 0))
        # A value that is already out of bounds may stay, since to force it back could lower the likelihood.
        old = lax.stop_gradient(params["dof"])
        dof = jnp.clip(dof, jnp.minimum(_LEAST_DOF, old), jnp.maximum(_MOST_DOF, old))
        return {"means": normal["means"], "scales": normal["covariances"], "dof": dof}

    def collapsed(self, params: Params, summary: Scales) -> Array | bool:
        return _NORMAL.collapsed(_as_normal(params), summary)

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        return _NORMAL.fill(_as_normal(params), x, probabilities, gaps)


def _as_normal(params: Params) -> Params:
    return {**params, "covariances": params["scales"]}


def _log_normalizer(dof: Array, size: Array | int) -> Array:
    """Return by how much the log density at the mean exceeds the normal's: of order 1 / dof, and accurate."""
    half, extra = 0.5 * dof, 0.5 * size * jnp.ones_like(dof)
    errors = stirling_error(half + extra) - stirling_error(half)
    return deviance(half + extra, half, extra) - 0.5 * jnp.log1p(extra / half) + errors


def _log_densities(white: Whitened, dof: Array) -> Array:
    decay = (dof + white.observed) * jnp.log1p(white.distances / dof)
    return _log_normalizer(dof, white.observed) - 0.5 * (decay + white.observed * LOG_2PI) - white.half_log_det


def _slopes(white: Whitened, dof: Array) -> Array:
    """Return the derivatives of the log densities in -log dof, in a form that holds at large dof."""
    ratios = white.distances / dof
    peak = jax.jvp(lambda dof: _log_normalizer(dof, white.observed), (dof,), (dof,))[1]
    decay = dof * deviance(1 + ratios, jnp.ones_like(dof), ratios) - white.observed * ratios
    return 0.5 * decay / (1 + ratios) - peak


def _fenced(data: Array, weights: Array) -> Array:
    """Clip each column well outside its central nine tenths, so that no outlier starts a component."""
    order = jnp.argsort(lax.stop_gradient(data), axis=0)
    values = jnp.take_along_axis(data, order, axis=0)
    masses = jnp.where(jnp.isnan(values), 0, lax.stop_gradient(weights)[order]).cumsum(0)
    low, high = (
        jnp.nan_to_num(jnp.take_along_axis(values, (masses < share * masses[-1:]).sum(0, keepdims=True), axis=0))
        for share in (0.0501, 0.9499)
    )
    margin = jnp.where(high > low, 0.5 * (high - low), jnp.inf)
    return jnp.where(data < low - margin, low - margin, jnp.where(data > high + margin, high + margin, data))
