"""K components of a family: what mixtures and hidden Markov models share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import Constraint, positive
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition
from jaxem.form import Form, Kernel, Params, Setting, Shapes, Statistics, Summary
from jaxem.latents.discrete import Discrete, LogJoint
from jaxem.latents.latent import Latent
from jaxem.model import Model
from jaxem.models.seeding import cluster
from jaxem.reduction import weighted
from jaxem.rows import Rows, Survey
from jaxem.trees import PyTree


@dataclass(frozen=True)
class Wrapper(Form):
    """A form around a family, to which it leaves the hooks that read no data."""

    family: Family

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraints of the parameters that have one."""
        return self.family.constraints

    @property
    def shapes(self) -> Shapes | None:
        return self.family.shapes

    def penalty(self, params: Params, summary: Summary) -> Array | None:
        return self.family.penalty(params, summary)

    def log_prior(self, params: Params, summary: Summary) -> Array | float:
        return self.family.log_prior(params, summary)

    def q(self, params: Params, stats: Statistics) -> Array | float:
        return self.family.q(params, stats)

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        return self.family.maximize(params, stats, summary, held)

    def collapsed(self, params: Params, summary: Summary) -> Array | bool:
        return self.family.collapsed(params, summary)


@dataclass(frozen=True)
class Components(Wrapper):
    """A family's form, with a start. A subclass says how likely each component is."""

    num_components: int
    prior: bool

    def __post_init__(self) -> None:
        if not isinstance(self.family, Family):
            raise ValueError(f"family must be a family such as jaxem.families.Gaussian(), but it is {self.family!r}.")
        if not isinstance(self.prior, bool):
            raise ValueError(
                f"prior must be True or False. Give its strength as init={{'prior_strength': {self.prior!r}}}."
            )

    @property
    def shapes(self) -> Shapes | None:
        own = super().shapes
        return own and {**own, **({PRIOR_STRENGTH: ()} if self.prior else {})}

    def mixing(self, shares: Array, data: PyTree) -> Params:
        """Return the start of the parameters that choose a component, given the share of the rows, (K,), of each."""
        raise NotImplementedError

    def groups(self, key: Array, points: Array, weights: Array, labels: Array | None, **options: Any) -> Array:
        """Return the component, (M,), that each of the points starts in. The `options` are those of `cluster`."""
        return cluster(key, points, weights, self.num_components, labels=labels, **options)

    def log_joint(self, params: Params, x: PyTree, z: Array) -> Array:
        """Return one observation's term."""
        return self.family.log_density(jax.tree.map(jnp.asarray, params), x, z)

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
        size = self.num_components

        def from_points(points: Array, centres: Array | None = None) -> tuple[Array, Params]:
            groups = self.groups(key, points, weights, labels, centres=centres, complete=gaps == 0)
            return self.from_groups(Partition(data, weights, groups, size), given, summary)

        def with_likelihood(points: Array) -> tuple[tuple[Array, Params], Array]:
            shares, params = from_points(points)
            scores = Discrete(size).tabulate(self.family.log_density, lax.stop_gradient(params | given), data)
            scores += jnp.log(lax.stop_gradient(shares))[:, None]
            evidence = Discrete(size).infer(scores, Rows(data, weights, labels), weights).log_evidence
            return (shares, params), weighted(evidence, weights).sum()

        views = self.family.views(data, weights)
        if views is None:
            shares, params = from_points(*self.family.anchored(data, weights, given))
        else:
            starts, likelihoods = lax.map(with_likelihood, views)
            shares, params = jax.tree.map(lambda leaf: leaf[jnp.argmax(likelihoods)], starts)
        return self.completed(shares, params, data)

    def from_groups(self, partition: Partition, given: Params, summary: Summary) -> tuple[Array, Params]:
        """Return the groups' shares of the rows, and the family's start."""
        # No component starts with a weight of zero, which it could never leave.
        counts = partition.shares.sum(1) + 0.01 * partition.weights.sum() / self.num_components
        return counts / counts.sum(), self.family.start(partition, given, summary)

    def completed(self, shares: Array, params: Params, data: PyTree) -> Params:
        """Add the model's other parameters to the family's."""
        return self.mixing(shares, data) | params | ({PRIOR_STRENGTH: 1.0} if self.prior else {})

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self.family.kernel(params, setting)

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        return self.family.fast_kernel(params, setting)

    def log_prior(self, params: Params, summary: Summary) -> Array | float:
        return self.family.log_prior(params, summary) if self.prior else 0.0

    @property
    def remainder(self) -> LogJoint | None:
        return self.family.remainder

    def outcomes(self, data: PyTree) -> PyTree:
        return self.family.outcomes(data)

    def base(self, x: PyTree) -> Array | None:
        return self.family.base(x)

    def summarize(self, survey: Survey, num_values: int) -> Summary:
        return self.family.summarize(survey, num_values)

    def origin(self, survey: Survey, held: frozenset[str]) -> PyTree:
        return self.family.origin(survey, held)

    def translate(self, params: Params, shift: PyTree) -> Params:
        return self.family.translate(params, shift)

    def fill(self, params: Params, x: PyTree, probabilities: Array, gaps: int) -> PyTree:
        return self.family.fill(params, x, probabilities, gaps)


def model_of(form: Components, latent: Latent, log_prior: Callable[[Params], Array] | None, **hooks: Any) -> Model:
    """Return the model that takes its hooks from a form."""
    strength = {PRIOR_STRENGTH: positive} if form.prior else {}
    return Model(
        form.log_joint,
        latent,
        constraints={**form.constraints, **strength},
        fixed=tuple(strength),
        log_prior=log_prior,
        init=form.start,
        form=form,
        prepare=form.family.prepare,
        explain=form.family.explain,
        **hooks,
    )
