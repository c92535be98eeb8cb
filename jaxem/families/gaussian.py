"""The multivariate normal family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.constraints import Constraint, positive, positive_definite
from jaxem.families import deviations
from jaxem.families.ellipsoids import AlignedEllipsoids, Ellipsoids, Moments, safely_definite
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition, prior_strength
from jaxem.families.floors import variance_floor
from jaxem.families.quadratic import quadratic_kernel
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or, smallest_count
from jaxem.latents.discrete import Posterior
from jaxem.linalg import LOG_2PI
from jaxem.rows import Survey
from jaxem.tracing import shortcut


class _Structure(NamedTuple):
    """A kind of covariance: its geometry, the axis of (K, D, ...) that it shares, if any, and its own shape."""

    geometry: type[Ellipsoids]
    shared_axis: int | None
    shape: tuple[str, ...]


_STRUCTURES = {
    "full": _Structure(Ellipsoids, None, ("K", "D", "D")),
    "tied": _Structure(Ellipsoids, 0, ("D", "D")),
    "diag": _Structure(AlignedEllipsoids, None, ("K", "D")),
    "spherical": _Structure(AlignedEllipsoids, 1, ("K",)),
}


class Scales(NamedTuple):
    """Variances, (D,), from the data: the floor, and those of the prior's pseudo-rows."""

    floor: Array
    prior: Array


@dataclass(frozen=True)
class Gaussian(Family):
    """Normal components, with `means` (K, D) and `covariances`.

    Those are (K, D, D) for "full", (D, D) for "tied", (K, D) for "diag" and (K,) for "spherical".

    A fit adds a tiny diagonal floor Ψ to every covariance. That exactly maximizes the likelihood less ½ tr(Σ⁻¹ Ψ) a
    row, so the objective still never falls. The conjugate prior gives each covariance `prior_strength` pseudo-rows
    with the columns' variances divided by K².
    """

    covariance: str = "full"

    def __post_init__(self) -> None:
        if self.covariance not in _STRUCTURES:
            raise ValueError(f"covariance must be one of {list(_STRUCTURES)}, but it is {self.covariance!r}.")

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"covariances": positive_definite if self._geometry is Ellipsoids else positive}

    @property
    def shapes(self) -> Shapes:
        return {"means": ("K", "D"), "covariances": _STRUCTURES[self.covariance].shape}

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        normal = self._component(params, z)
        x = jnp.asarray(x).reshape(1, -1)

        def density(gaps: int) -> Array:
            return normal.whiten(x, gaps).log_densities[0, 0]

        return shortcut(~jnp.isnan(x).any(), lambda: density(0), lambda: density(x.size))

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        normals = self.normals(params)
        noise = jax.random.normal(key, normals.means.shape[1:], normals.means.dtype)
        roots = normals.roots[:1] if self._shared_axis == 0 else normals.roots
        # Over many rows, one product with all the roots is faster than gathering a root for each.
        if roots.ndim == 3 and len(roots) <= min(4 * len(noise), 128):
            return normals.means[z] + (roots @ noise)[z % len(roots)]
        return normals.means[z] + ((roots[z] * noise[None]).sum(1) if roots.ndim == 3 else roots[z] * noise)

    def centres(self, given: Params) -> Array | None:
        return given.get("means")

    def start(self, partition: Partition, given: Params, summary: Scales) -> dict[str, Array]:
        means = given["means"] if "means" in given else partition.means(partition.data)
        scatters = self._geometry.scatter_of(partition.shares, jnp.nan_to_num(partition.data - means[partition.groups]))
        # A little of the pooled variance keeps a small group from starting singular.
        pseudo_rows = 0.02 * partition.weights.sum() / partition.num_groups
        pooled = self._geometry.diagonal(scatters).sum(0) / partition.weights.sum()
        scatters += pseudo_rows * self._geometry.embed(pooled[None])
        spreads = self._pooled(scatters, partition.shares.sum(1) + pseudo_rows, 0)
        return {"means": means, "covariances": self._packed(spreads + self._floor(summary))}

    def summarize(self, survey: Survey, num_values: int) -> Scales:
        floor = variance_floor(survey.sample, survey.means, survey.variances, num_values)
        return Scales(floor, survey.variances / num_values**2)

    def origin(self, survey: Survey, held: frozenset[str]) -> Array:
        return jnp.where(survey.means**2 > 256 * survey.variances, survey.means, 0) * (survey.variances > 0)

    def translate(self, params: Params, shift: Array) -> Params:
        return {**params, "means": params["means"] + shift[None]}

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        normals = self.normals(params)
        pivot = normals.pivot(setting.previous)
        if self._geometry is AlignedEllipsoids and not setting.gaps and deviations.worthwhile(normals.means):
            return _streamlined_kernel(normals, pivot, setting.offsets)

        def block(x: Array) -> tuple[Array, Callable[[Posterior], tuple[Array, Array, Array]]]:
            white = normals.whiten(x, setting.gaps)

            def accumulate(posterior: Posterior) -> tuple[Array, Array, Array]:
                return normals.sums(white, posterior.responsibilities, posterior.responsibilities, pivot)

            return white.log_densities + setting.offsets[:, None], accumulate

        def finish(sums: tuple[Array, Array, Array]) -> tuple[Statistics, Array]:
            moments, accurate = normals.moments(sums, pivot)
            return Statistics(sums[0], moments), accurate

        return Kernel(block, finish, normals.width(setting.gaps), normals.cancellation())

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        def refit(counts: Array, moments: Moments) -> Ellipsoids:
            scatters = trees.along_rows(counts, moments.spreads) * moments.spreads
            return self._geometry(moments.means, self._pooled(scatters, counts, 0))

        return quadratic_kernel(self.normals(params), setting, refit)

    def penalty(self, params: Params, summary: Scales) -> Array | None:
        return 0.5 * self.normals(params).precisions @ summary.floor

    def log_prior(self, params: Params, summary: Scales) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        normals = self.normals(params)
        spread = normals.precisions @ (summary.prior + summary.floor)
        return -prior_strength(params) * (normals.half_log_det + 0.5 * spread).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        normals = self.normals(params)
        return -stats.counts @ (normals.half_log_det + 0.5 * normals.expected_distances(stats.values))

    def maximize(self, params: Params, stats: Statistics, summary: Scales, held: frozenset[str]) -> Params:
        counts, (centres, spreads) = stats
        occupied = counts > smallest_count(counts.dtype)
        means = params["means"] if "means" in held else jnp.where(occupied[:, None], centres, params["means"])
        if "covariances" in held:
            return {"means": means}
        strength, floor = prior_strength(params), self._floor(summary)
        scatters = trees.along_rows(counts, spreads) * (spreads + self._geometry.square(centres - means))
        scatters += strength * self._geometry.embed(summary.prior[None])
        previous = self._unpacked(params["covariances"])
        pooled = self._pooled(scatters, counts + strength, jnp.nan)
        # Rounding can leave the variance of a constant a little below zero.
        pooled -= self._geometry.embed(jnp.minimum(self._geometry.diagonal(pooled), 0))
        covariances = jnp.where(jnp.isnan(pooled), previous, pooled + floor)
        if self._geometry is Ellipsoids:
            covariances = safely_definite(covariances)
        return {"means": means, "covariances": self._packed(covariances)}

    def collapsed(self, params: Params, summary: Scales) -> Array | bool:
        normals = self.normals(params)
        inflation = (normals.precisions * normals.variances).max(1)
        return (normals.precisions @ summary.floor > 0.25) | (inflation > 0.02 / jnp.finfo(inflation.dtype).eps)

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        return self.normals(params).fill(x, probabilities, gaps)

    def normals(self, params: Params) -> Ellipsoids:
        """Return the components, factorized."""
        return self._geometry(jnp.asarray(params["means"]), self._unpacked(params["covariances"]))

    @property
    def _geometry(self) -> type[Ellipsoids]:
        return _STRUCTURES[self.covariance].geometry

    @property
    def _shared_axis(self) -> int | None:
        return _STRUCTURES[self.covariance].shared_axis

    def _component(self, params: Params, z: Array) -> Ellipsoids:
        covariances = self._unpacked(params["covariances"])
        own = covariances if self._shared_axis == 0 else covariances[z][None]
        return self._geometry(jnp.asarray(params["means"])[z][None], own)

    def _unpacked(self, covariances: Array) -> Array:
        """Give the user's covariances an axis of length one for what they share."""
        covariances = jnp.asarray(covariances)
        return covariances if self._shared_axis is None else jnp.expand_dims(covariances, self._shared_axis)

    def _packed(self, covariances: Array) -> Array:
        return covariances if self._shared_axis is None else covariances.squeeze(self._shared_axis)

    def _shared(self, values: Array) -> Array:
        return values if self._shared_axis is None else values.mean(self._shared_axis, keepdims=True)

    def _pooled(self, scatters: Array, counts: Array, fallback: float) -> Array:
        """Divide scatters by their counts, after averaging both over what is shared."""
        return ratio_or(self._shared(scatters), self._shared(trees.along_rows(counts, scatters)), fallback)

    def _floor(self, summary: Scales) -> Array:
        return self._shared(self._geometry.embed(summary.floor[None]))


def _streamlined_kernel(normals: Ellipsoids, pivot: Array, offsets: Array) -> Kernel:
    """The careful kernel for many diagonal components and complete rows."""
    num_components, size = normals.means.shape
    about = AlignedEllipsoids(normals.means + normals.roots * pivot, normals.variances)
    constants = (offsets - normals.half_log_det - 0.5 * size * LOG_2PI)[:, None]

    def block(x: Array) -> tuple[Array, Callable[[Posterior], tuple[Array, Array, Array]]]:
        def accumulate(posterior: Posterior) -> tuple[Array, Array, Array]:
            return posterior.counts, *deviations.weighted_sums(x, about.means, posterior.responsibilities)

        return constants - 0.5 * deviations.squared_distances(x, normals.means, normals.inverses), accumulate

    def finish(sums: tuple[Array, Array, Array]) -> tuple[Statistics, Array]:
        counts, first, second = sums
        moments, accurate = about.moments((counts, first * about.inverses, second * about.precisions), 0 * pivot)
        return Statistics(counts, moments), accurate

    return Kernel(block, finish, 4 * (num_components + size), normals.cancellation())
