"""k-means as hard EM, and soft k-means as a Gaussian mixture with only its means free."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import positive
from jaxem.families import deviations
from jaxem.families.ellipsoids import AlignedEllipsoids, Ellipsoids
from jaxem.families.family import Family, group_means
from jaxem.families.gaussian import Gaussian
from jaxem.form import Kernel, Linear, Params, Setting, Shapes, Statistics, Summary, cancellation_limit, ratio_or
from jaxem.latents.choosing import FEW_VALUES
from jaxem.latents.discrete import Discrete, Posterior
from jaxem.linalg import with_ones
from jaxem.model import Model
from jaxem.models.points import standardize
from jaxem.models.splitting import divide
from jaxem.rows import Survey
from jaxem.tracing import shortcut

# XLA vectorizes a loop over rows only if they are at most this long.
_FEW_COLUMNS = 8
_FEW_CENTRES = 64
_Sums = tuple[Array, Array, Array]


def kmeans(num_clusters: int, *, soft: bool = False) -> Model:
    """Return k-means: `means` (K, D), with log_joint = -‖x - means[z]‖². A fit's objective is minus the inertia.

    With `soft`, p(z | x) is proportional to exp(-‖x - means[z]‖² / temperature), and the likelihood is that of the
    mixture of normals with those posteriors. `temperature` is a fixed parameter; unless `init` gives it, it is twice
    the variance within the starting clusters.
    """
    latent = Discrete(num_clusters, hard=not soft)
    form = _Soft("spherical", int(num_clusters)) if soft else _Hard(int(num_clusters))
    temperature = {"temperature": positive} if soft else {}
    return Model(
        form.log_density,
        latent,
        constraints=temperature,
        fixed=tuple(temperature),
        init=form.seed,
        form=form,
        prepare=form.prepare,
    )


def _start(
    size: int, key: Array, data: Array, weights: Array, labels: Array | None, given: Params, gaps: int | None
) -> tuple[Array, Array]:
    """Return the means of a clustering of the rows, and the variance about them."""
    points, place = standardize(data, weights, labels, complete=gaps == 0, by_column=False)
    groups = points.assign(place(given["means"])) if "means" in given else divide(key, points, size)
    means = group_means(groups, data, weights, size)
    return means, weights @ (_residuals(data, means[groups]) ** 2).sum(1) / (weights @ (~jnp.isnan(data)).sum(1))


@dataclass(frozen=True)
class _Soft(Gaussian):
    """The Gaussian kernels, with equal weights and a variance of half the temperature."""

    size: int = 1

    def seed(
        self, key: Array, data: Array, weights: Array, labels: Array | None, given: Params, gaps: int | None
    ) -> Params:
        means, variance = _start(self.size, key, data, weights, labels, given, gaps)
        return {"means": means, "temperature": jnp.where(variance > 0, 2 * variance, 1)}

    @property
    def shapes(self) -> Shapes:
        return {"means": ("K", "D"), "temperature": ()}

    def normals(self, params: Params) -> Ellipsoids:
        return AlignedEllipsoids(jnp.asarray(params["means"]), jnp.asarray(params["temperature"]) / 2)

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        own = {"means": jnp.asarray(params["means"])[z][None], "temperature": params["temperature"]}
        return self.normals(own).whiten(jnp.asarray(x).reshape(1, -1), gaps=1).log_densities[0, 0] - math.log(self.size)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return super().kernel(params, _equal_weights(setting))

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        return super().fast_kernel(params, _equal_weights(setting))

    def summarize(self, survey: Survey, num_values: int) -> Summary:
        return None

    def penalty(self, params: Params, summary: Summary) -> None:
        return None

    def collapsed(self, params: Params, summary: Summary) -> bool:
        return False

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        return super().maximize(params, stats, summary, held | {"covariances"})


def _equal_weights(setting: Setting) -> Setting:
    return setting._replace(offsets=setting.offsets - math.log(len(setting.offsets)))


class _Centroids(NamedTuple):
    """The weight observed in each cluster and column, and the mean there, both (K, D)."""

    observed: Array
    means: Array


@dataclass(frozen=True)
class _Hard(Family):
    """Distances over the observed entries. Once a row's cluster is chosen, all arithmetic is about its centre."""

    size: int

    def seed(
        self, key: Array, data: Array, weights: Array, labels: Array | None, given: Params, gaps: int | None
    ) -> Params:
        return {"means": _start(self.size, key, data, weights, labels, given, gaps)[0]}

    @property
    def shapes(self) -> Shapes:
        return {"means": ("K", "D")}

    @property
    def remainder(self) -> None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        return -(_residuals(x, jnp.asarray(params["means"])[z]) ** 2).sum()

    def summarize(self, survey: Survey, num_values: int) -> Array:
        """Return the rows that an empty cluster may move to."""
        return jnp.where(jnp.isnan(survey.sample), survey.means[None], survey.sample)

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        means = params["means"]
        if setting.gaps or not deviations.worthwhile(means):
            return _kernel(means, setting, functools.partial(_exact_scores, means), means.size)
        ones = jnp.ones_like(means)
        return _kernel(means, setting, lambda x: -deviations.squared_distances(x, means, ones), 4 * sum(means.shape))

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel:
        size, num_columns = params["means"].shape
        on_cpu = jax.default_backend() == "cpu"
        if on_cpu and not setting.gaps and size <= FEW_VALUES and num_columns <= _FEW_COLUMNS:
            return _unrolled_kernel(params["means"])
        centre = lax.stop_gradient(params["means"].mean(0, keepdims=True))
        means = params["means"] - centre
        norms, few = (means**2).sum(1), on_cpu and size <= _FEW_CENTRES and not setting.gaps
        natural = jnp.concatenate([-norms[:, None], 2 * means], 1)

        def scores(x: Array) -> Array:
            if few:
                # Centring the rows would take longer than the product.
                return jnp.inner(2 * means, x) - (norms + 2 * means @ centre[0])[:, None]
            if setting.gaps:
                return _scores_with_gaps(x, params["means"], centre)
            x = (x - centre).T
            # With many columns, the product's own transposition is faster than a copy with rows last.
            return natural @ (with_ones(x) if len(x) < 32 else jnp.concatenate([jnp.ones_like(x.T[:, :1]), x.T], 1).T)

        # Only the choice rests on the expanded distances, so their error must be small beside the centres' gaps.
        gaps = norms[:, None] + norms[None] - 2 * means @ means.T + jnp.diag(jnp.full_like(norms, jnp.inf))
        terms = norms + jnp.abs(means) @ jnp.abs(centre[0]) if few else norms
        cancellation, width = lax.stop_gradient(terms / jnp.maximum(gaps.min(1), 0)), size + 2 * num_columns
        # So few operations run best on blocks that are long enough to be shared between cores.
        kernel = _kernel(params["means"], setting, scores, 0 if few and width <= _FEW_CENTRES else max(width, 256))
        block = kernel.block if setting.gaps else Linear(kernel.block, natural, centre, with_ones, unit=gaps.min())
        return kernel._replace(block=block, cancellation=cancellation)

    def q(self, params: Params, stats: Statistics) -> Array:
        return -(stats.values.observed * (stats.values.means - params["means"]) ** 2).sum()

    def maximize(self, params: Params, stats: Statistics, summary: Array, held: frozenset[str]) -> Params:
        means = jnp.where(stats.values.observed > 0, stats.values.means, params["means"])
        empty = stats.counts == 0
        return {"means": shortcut(~empty.any(), lambda: means, lambda: _relocated(means, empty, summary))}

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        return probabilities.T @ params["means"]


def _residuals(x: Array, centres: Array) -> Array:
    missing = jnp.isnan(x)
    return jnp.where(missing, 0, jnp.where(missing, 0, x) - centres)


def _exact_scores(means: Array, x: Array) -> Array:
    return -(_residuals(x.T[None], means[:, :, None]) ** 2).sum(1)


def _scores_with_gaps(x: Array, means: Array, centre: Array) -> Array:
    """Centres that lie far apart may be close in the columns that a row has, so each block judges its own error."""
    seen, centred, shifted = ~jnp.isnan(x.T), jnp.nan_to_num(x - centre).T, means - centre
    scores = 2 * shifted @ centred - shifted**2 @ seen.astype(x.dtype)
    squares = (centred**2).sum(0)
    accurate = squares.sum() <= 16 * cancellation_limit(x.dtype) * (squares - scores.max(0)).sum()
    # The block is sized for the product, so the exact scores take one centre at a time.
    return shortcut(accurate, lambda: scores, lambda: lax.map(lambda mean: _exact_scores(mean[None], x)[0], means))


def _kernel(means: Array, setting: Setting, scores: Callable[[Array], Array], width: int) -> Kernel:
    def residuals(x: Array, choices: Array) -> Array:
        return _residuals(x, means[choices]) if setting.gaps else x - means[choices]

    def block(x: Array) -> tuple[Array, Callable[[Posterior], _Sums]]:
        def accumulate(posterior: Posterior) -> _Sums:
            counts = posterior.sum(jnp.ones_like(x.T[:1]))
            observed = posterior.sum((~jnp.isnan(x.T)).astype(x.dtype)) if setting.gaps else counts
            if posterior.choices is not None:
                return counts, observed, posterior.sum(residuals(x, posterior.choices).T)
            offsets = _residuals(x.T[None], means[:, :, None])
            return counts, observed, (posterior.responsibilities[:, None] * offsets).sum(2)

        return scores(x), accumulate

    finish = functools.partial(_finish, means)
    return Kernel(block, finish, width, rescore=lambda x, choices: -(residuals(x, choices) ** 2).sum(1))


def _unrolled_kernel(means: Array) -> Kernel:
    """Return an exact kernel for few and short centres, with every term written out.

    XLA fuses the distances and the choice into one loop over the rows, with no transposition, table or gather.
    """

    def squares(terms: Iterable[Array]) -> Array:
        return functools.reduce(lax.add, map(lax.square, terms))

    def block(x: Array) -> tuple[Array, Callable[[Posterior], _Sums]]:
        def accumulate(posterior: Posterior) -> _Sums:
            assert posterior.choices is not None
            counts = posterior.sum(jnp.ones_like(x.T[:1]))
            return counts, counts, posterior.sum(residuals(x, posterior.choices).T)

        columns = jnp.unstack(x, axis=1)
        return jnp.stack([-squares(map(lax.sub, columns, jnp.unstack(mean))) for mean in means]), accumulate

    def residuals(x: Array, choices: Array) -> Array:
        centres = means[:1]
        for k in range(1, len(means)):
            centres = jnp.where(choices[:, None] == k, means[k : k + 1], centres)
        return x - centres

    def rescore(x: Array, choices: Array) -> Array:
        return -squares(jnp.unstack(residuals(x, choices), axis=1))

    return Kernel(block, functools.partial(_finish, means), width=0, rescore=rescore)


def _finish(means: Array, sums: _Sums) -> tuple[Statistics, bool]:
    counts, observed, offsets = sums
    centroids = _Centroids(jnp.broadcast_to(observed, means.shape), means + ratio_or(offsets, observed, 0))
    return Statistics(counts[:, 0], centroids), True


def _relocated(means: Array, empty: Array, rows: Array) -> Array:
    """Move each empty cluster in turn to the row that is farthest from every centre, which lowers the inertia."""

    def distances(centre: Array) -> Array:
        return lax.stop_gradient(((rows - centre[None]) ** 2).sum(1))

    def visit(nearest: Array, k: Array) -> tuple[Array, Array]:
        farthest = jnp.argmax(nearest)
        centre = jnp.where(empty[k] & (nearest[farthest] > 0), rows[farthest], means[k])
        return jnp.minimum(nearest, distances(centre)), centre

    # The occupied clusters come first, so that the empty ones see them all.
    order = jnp.argsort(empty)
    centres = lax.scan(visit, jnp.full_like(rows[:, 0], jnp.inf), order)[1]
    return centres[jnp.argsort(order)]
