"""Finite mixtures of any family."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import positive, simplex
from jaxem.engine.problem import weighted
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition, prior_strength
from jaxem.families.gaussian import Gaussian
from jaxem.form import Form, Kernel, Params, Setting, Statistics, Summary, safe_log
from jaxem.latents.discrete import Discrete, LogJoint
from jaxem.model import Model
from jaxem.models.seeding import cluster
from jaxem.rows import Rows, Survey
from jaxem.trees import PyTree


def mixture(
    family: Family,
    num_components: int,
    *,
    prior: bool = False,
    log_prior: Callable[[Params], Array] | None = None,
) -> Model:
    """Return a mixture: its parameters are `weights` (K,) and the family's.

    Args:
        prior: whether to use the conjugate prior, which keeps components from emptying and collapsing. It is
            worth `params["prior_strength"]` rows to each: a fixed parameter, 1 unless `init` says otherwise.
        log_prior: any other log prior density of the parameters.
    """
    if not isinstance(family, Family):
        raise ValueError(f"family must be a family such as jaxem.families.Gaussian(), but it is {family!r}.")
    if not isinstance(prior, bool):
        raise ValueError(f"prior must be True or False. Give its strength as init={{'prior_strength': {prior!r}}}.")
    latent = Discrete(num_components)
    form = Mixture(family, int(num_components), prior)
    strength = {PRIOR_STRENGTH: positive} if prior else {}
    return Model(
        form.log_joint,
        latent,
        constraints={"weights": simplex, **family.constraints, **strength},
        fixed=tuple(strength),
        log_prior=log_prior,
        init=form.start,
        sample=form.sample,
        form=form,
        prepare=form.family.prepare,
        explain=form.family.explain,
    )


def gaussian_mixture(
    num_components: int,
    covariance: str = "full",
    *,
    prior: bool = False,
    log_prior: Callable[[Params], Array] | None = None,
) -> Model:
    """Return `mixture(Gaussian(covariance), num_components, ...)`."""
    return mixture(Gaussian(covariance), num_components, prior=prior, log_prior=log_prior)


@dataclass(frozen=True)
class Mixture(Form):
    """A family's form with the log weights added to its scores."""

    family: Family
    num_components: int
    prior: bool

    def log_joint(self, params: Params, x: PyTree, z: Array) -> Array:
        """Return log p(x, z) for one observation."""
        params = jax.tree.map(jnp.asarray, params)
        return jnp.log(params["weights"][z]) + self.family.log_density(params, x, z)

    def start(
        self,
        key: Array,
        data: PyTree,
        weights: Array,
        labels: Array | None,
        given: Params,
        summary: Summary,
        gaps: int | None,
    ) -> Params:
        """Start from a k-means clustering of the rows, or from the nearest of the given components."""
        size, strength = self.num_components, {PRIOR_STRENGTH: 1.0} if self.prior else {}

        def from_points(points: Array, centres: Array | None = None) -> Params:
            groups = cluster(key, points, weights, size, labels=labels, centres=centres, complete=gaps == 0)
            partition = Partition(data, weights, groups, size)
            # No component starts with a weight of zero, which it could never leave.
            counts = partition.shares.sum(1) + 0.01 * weights.sum() / size
            return {"weights": counts / counts.sum(), **self.family.start(partition, given, summary)}

        def with_likelihood(points: Array) -> tuple[Params, Array]:
            params = from_points(points)
            scores = Discrete(size).tabulate(self.log_joint, lax.stop_gradient(params | given), data)
            evidence = Discrete(size).infer(scores, Rows(data, weights, labels), weights).log_evidence
            return params, weighted(evidence, weights).sum()

        views = self.family.views(data, weights)
        if views is None:
            return from_points(*self.family.anchored(data, weights, given)) | strength
        starts, likelihoods = lax.map(with_likelihood, views)
        return jax.tree.map(lambda leaf: leaf[jnp.argmax(likelihoods)], starts) | strength

    def sample(self, params: Params, key: Array, given: PyTree) -> tuple[PyTree, Array]:
        """Draw one (x, z)."""
        z_key, x_key = jax.random.split(key)
        z = jax.random.choice(z_key, self.num_components, p=params["weights"])
        return self.family.sample(params, x_key, z, given), z

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self.family.kernel(params, self._weighted(params, setting))

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        return self.family.fast_kernel(params, self._weighted(params, setting))

    def log_prior(self, params: Params, summary: Summary) -> Array | float:
        if not self.prior:
            return 0.0
        return prior_strength(params) * safe_log(params["weights"]).sum() + self.family.log_prior(params, summary)

    def q(self, params: Params, stats: Statistics) -> Array:
        return stats.counts @ safe_log(params["weights"]) + self.family.q(params, stats)

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        counts = stats.counts + prior_strength(params)
        return {"weights": counts / counts.sum(), **self.family.maximize(params, stats, summary, held)}

    @property
    def remainder(self) -> LogJoint | None:
        return self.family.remainder

    def base(self, x: PyTree) -> Array | None:
        return self.family.base(x)

    def summarize(self, survey: Survey, num_values: int) -> Summary:
        return self.family.summarize(survey, num_values)

    def origin(self, survey: Survey, held: frozenset[str]) -> PyTree:
        return self.family.origin(survey, held)

    def translate(self, params: Params, shift: PyTree) -> Params:
        return self.family.translate(params, shift)

    def penalty(self, params: Params, summary: Summary) -> Array | None:
        return self.family.penalty(params, summary)

    def collapsed(self, params: Params, summary: Summary) -> Array | bool:
        return self.family.collapsed(params, summary)

    def fill(self, params: Params, x: PyTree, probabilities: Array, gaps: int) -> PyTree:
        return self.family.fill(params, x, probabilities, gaps)

    def _weighted(self, params: Params, setting: Setting) -> Setting:
        return setting._replace(offsets=setting.offsets + safe_log(params["weights"]))
