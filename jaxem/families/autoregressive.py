"""The vector autoregression family, for hidden Markov models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.constraints import Constraint, positive_definite
from jaxem.families.ellipsoids import LOG_2PI, Ellipsoids, Moments, Whitened, safely_definite
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition, prior_strength
from jaxem.families.regression import fit_groups, least_squares, squashed
from jaxem.form import Kernel, Params, Setting, Statistics, ratio_or, smallest_count
from jaxem.latents.discrete import Posterior
from jaxem.rows import Survey


class Innovations(NamedTuple):
    """The weight of the usable steps, (K,), and the moments of their lags and their residuals under `params`."""

    observed: Array
    moments: Moments
    params: Params


class Scales(NamedTuple):
    """Variances, (D,), from the data: the floor, and those of the prior's pseudo-rows."""

    floor: Array
    prior: Array


@dataclass(frozen=True)
class Autoregressive(Family):
    """yₜ is normal about `intercepts` (K, D) + Σᵢ `coefficients[:, i - 1]` (K, order, D, D) yₜ₋ᵢ, with `covariances`.

    The likelihood is conditional: a step counts only if it and its lags are whole, so the first `order` steps of a
    sequence, and those at or just after a gap, say nothing. The floor and the prior are those of `LinearRegression`.
    A row is the window (order + 1, D), newest first.
    """

    order: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.order, int) or self.order < 1:
            raise ValueError(f"order must be a positive integer, but it is {self.order!r}.")

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"covariances": positive_definite}

    @property
    def lags(self) -> int:
        return self.order

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        own = {name: jnp.asarray(params[name])[z][None] for name in ("coefficients", "intercepts", "covariances")}
        return _score(own, _noise(own), x[None])[0][0, 0]

    def sample(self, params: Params, key: Array, z: Array, given: Array | None) -> Array:
        mean = params["intercepts"][z]
        if given is not None:
            mean += _slopes(params)[z] @ given.ravel()
        return mean + _noise(params).roots[z] @ jax.random.normal(key, mean.shape, mean.dtype)

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        means = _predictions(params, x[:, 1:].reshape(len(x), -1).T)
        return x.at[:, 0].set((probabilities[:, None] * means).sum(0).T)

    def views(self, data: Array, weights: Array) -> Array:
        # Regimes may differ in drift, in noise, in persistence or in level.
        data, weights = lax.stop_gradient((data, weights))
        residuals = _residuals(_fit_groups(Partition.whole(data, weights), {}), data)[0].T
        residuals = squashed(jnp.where(_usable(data)[:, None], residuals, jnp.nan), weights)
        level = squashed(data[:, 1], weights)
        return jnp.stack([residuals, jnp.abs(residuals), residuals * level, level])

    def start(self, partition: Partition, given: Params, summary: Scales) -> dict[str, Array]:
        lines = _fit_groups(partition, given)
        shares = jnp.where(_usable(partition.data)[None], partition.shares + 0.02 * partition.weights[None], 0)
        scatters = Ellipsoids.scatter(shares, _residuals(lines, partition.data))
        spreads = ratio_or(scatters, shares.sum(1)[:, None, None], Ellipsoids.embed(summary.prior[None]))
        return {**lines, "covariances": safely_definite(spreads + Ellipsoids.embed(summary.floor[None]))}

    def summarize(self, survey: Survey, num_values: int) -> Scales:
        square, limits = survey.variances[0] + survey.means[0] ** 2, jnp.finfo(survey.total.dtype)
        floor = jnp.maximum((32 * limits.eps) ** 2 * jnp.where(square > 0, square, 1), 64 * limits.tiny)
        return Scales(floor, survey.variances[0] / num_values**2)

    def origin(self, survey: Survey, held: frozenset[str]) -> Array | None:
        # About another origin, a held intercept would have to follow the coefficients.
        level = jnp.where(survey.means[0] ** 2 > 16 * survey.variances[0], survey.means[0], 0)
        return None if "intercepts" in held else jnp.broadcast_to(level, survey.means.shape)

    def translate(self, params: Params, shift: Array) -> Params:
        return {**params, "intercepts": params["intercepts"] + (shift[:1] - _slopes(params) @ shift[1:].ravel())}

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        noise, (num_components, size, num_lags) = _noise(params), _slopes(params).shape
        zeros = jnp.zeros((num_components, num_lags + size), noise.means.dtype)
        frame, previous = Ellipsoids(zeros, Ellipsoids.embed(zeros[:1] + 1)), setting.previous
        pivot = frame.pivot(previous and Statistics(previous.values.observed, previous.values.moments))

        def block(x: Array) -> tuple[Array, Callable[[Posterior], tuple]]:
            scores, residuals = _score(params, noise, x)

            def accumulate(posterior: Posterior) -> tuple:
                shares = jnp.where(_usable(x)[None], posterior.responsibilities, 0)
                lags = jnp.broadcast_to(_lags(x)[None], (num_components, num_lags, len(x)))
                white = Whitened(jnp.concatenate([lags, residuals], axis=1), zeros[:, :1], size, lambda _: 0.0)
                return posterior.counts, frame.sums(white, shares, shares, pivot)

            return scores + setting.offsets[:, None], accumulate

        def finish(raw: tuple) -> tuple[Statistics, Array]:
            moments, accurate = frame.moments(raw[1], pivot)
            lines = {name: params[name] for name in ("coefficients", "intercepts")}
            return Statistics(raw[0], Innovations(raw[1][0], moments, lines)), accurate

        def cancellation(stats: Statistics) -> Array:
            means, spreads = stats.values.moments
            sizes = jnp.sqrt(means**2 + jnp.abs(linalg.diagonal(spreads)))[:, None, :num_lags]
            terms = jnp.abs(params["intercepts"]) + (jnp.abs(_slopes(params)) * sizes).sum(2)
            return noise.cancellation() + lax.stop_gradient((terms * jnp.sqrt(noise.precisions)).sum(1))

        return Kernel(block, finish, 3 * zeros.size, cancellation)

    def penalty(self, params: Params, summary: Scales) -> Array:
        return 0.5 * _noise(params).precisions @ summary.floor

    def log_prior(self, params: Params, summary: Scales) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        noise = _noise(params)
        errors = noise.trace_with(_prior_scatter(params, summary))
        return -prior_strength(params) * (noise.half_log_det + 0.5 * errors).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        noise = _noise(params)
        return -stats.values.observed @ (noise.half_log_det + 0.5 * noise.trace_with(_scatter(params, stats.values)))

    def maximize(self, params: Params, stats: Statistics, summary: Scales, held: frozenset[str]) -> Params:
        old, strength, slopes = stats.values, prior_strength(params), _slopes(stats.values.params)
        new, num_lags = {name: params[name] for name in ("coefficients", "intercepts")}, slopes.shape[2]
        ridge = ratio_or(jnp.ones_like(old.observed), old.observed, 1)[:, None] * strength
        ridge *= jnp.tile(summary.prior, self.order)[None]

        def change(column: Array, slopes: Array) -> Array:
            kept = jnp.append(jnp.arange(num_lags), num_lags + column)
            spreads = old.moments.spreads[:, kept][:, :, kept].at[:, :-1, :-1].add(Ellipsoids.embed(ridge))
            moments = Moments(old.moments.means[:, kept], spreads.at[:, :-1, -1].add(-ridge * slopes))
            return least_squares(moments, "intercepts" not in held)

        if "coefficients" not in held:
            slopes += jax.vmap(change, (0, 1), 1)(jnp.arange(slopes.shape[1]), slopes)
            new["coefficients"] = _as_coefficients(slopes)
        if "intercepts" not in held:
            occupied = old.observed > smallest_count(old.observed.dtype)
            new["intercepts"] += jnp.where(occupied[:, None], _mean_residuals(new, old), 0)
        scatters = old.observed[:, None, None] * _scatter(new, old) + strength * _prior_scatter(new, summary)
        scatters += Ellipsoids.embed(stats.counts[:, None] * summary.floor[None])
        covariances = ratio_or(scatters, (old.observed + strength)[:, None, None], params["covariances"])
        return {**new, "covariances": safely_definite(covariances)}

    def collapsed(self, params: Params, summary: Scales) -> Array:
        return self.penalty(params, summary) > 0.125


def _slopes(params: Params) -> Array:
    """Return the coefficients as (K, D, order D)."""
    coefficients = jnp.asarray(params["coefficients"]).swapaxes(1, 2)
    return coefficients.reshape(*coefficients.shape[:2], -1)


def _as_coefficients(slopes: Array) -> Array:
    return slopes.reshape(*slopes.shape[:2], -1, slopes.shape[1]).swapaxes(1, 2)


def _noise(params: Params) -> Ellipsoids:
    return Ellipsoids(jnp.zeros_like(params["intercepts"]), jnp.asarray(params["covariances"]))


def _usable(x: Array) -> Array:
    return ~jnp.isnan(x).any((1, 2))


def _lags(x: Array) -> Array:
    return jnp.nan_to_num(x[:, 1:].reshape(len(x), -1).T)


def _predictions(params: Params, lags: Array) -> Array:
    return _slopes(params) @ lags + params["intercepts"][:, :, None]


def _residuals(params: Params, x: Array) -> Array:
    """Return (K, D, B), with zeros for the steps that are not usable."""
    return jnp.where(_usable(x)[None, None], jnp.nan_to_num(x[:, 0].T)[None] - _predictions(params, _lags(x)), 0)


def _score(params: Params, noise: Ellipsoids, x: Array) -> tuple[Array, Array]:
    residuals = _residuals(params, x)
    constants = noise.half_log_det[:, None] + 0.5 * x.shape[2] * LOG_2PI
    return jnp.where(_usable(x)[None], -0.5 * (noise.to_white(residuals) ** 2).sum(1) - constants, 0), residuals


def _fit_groups(partition: Partition, given: Params) -> dict[str, Array]:
    windows = jnp.where(_usable(partition.data)[:, None, None], partition.data, jnp.nan)

    def one(y: Array, known: Params) -> dict[str, Array]:
        pairs = {"x": windows[:, 1:].reshape(len(y), -1), "y": y}
        return fit_groups(partition._replace(data=pairs), known, pull=1e-3)

    known = {"coefficients": _slopes(given)} if "coefficients" in given else {}
    known |= {"intercepts": given["intercepts"]} if "intercepts" in given else {}
    lines = jax.vmap(one, 1, 1)(windows[:, 0], known)
    return {**lines, "coefficients": _as_coefficients(lines["coefficients"])}


def _transfer(lines: Params, old: Innovations) -> Array:
    """Return the matrices, (K, D, ...), that take the lags and the old residuals to the new ones, intercepts aside."""
    change = _slopes(old.params) - _slopes(lines)
    return jnp.concatenate([change, Ellipsoids.embed(jnp.ones_like(change[..., 0]))], axis=2)


def _mean_residuals(lines: Params, old: Innovations) -> Array:
    return (_transfer(lines, old) * old.moments.means[:, None]).sum(2) - (
        lines["intercepts"] - old.params["intercepts"]
    )


def _scatter(lines: Params, old: Innovations) -> Array:
    """Return the mean square of other lines' residuals, (K, D, D). A long step's rounding is added, to err high."""
    transfer, spreads = _transfer(lines, old), old.moments.spreads
    terms = (transfer**2 * linalg.diagonal(spreads)[:, None])[..., : -transfer.shape[1]]
    rounding = Ellipsoids.embed(16 * jnp.finfo(transfer.dtype).eps * jnp.abs(terms).sum(2))
    return (
        linalg.symmetrize(transfer @ spreads @ transfer.mT) + rounding + Ellipsoids.square(_mean_residuals(lines, old))
    )


def _prior_scatter(lines: Params, summary: Scales) -> Array:
    slopes = _slopes(lines)
    spread = (slopes * jnp.tile(summary.prior, slopes.shape[2] // slopes.shape[1])[None, None]) @ slopes.mT
    return spread + Ellipsoids.embed((summary.prior + summary.floor)[None])
