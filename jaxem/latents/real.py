"""What the latents for a real z share: a posterior held as weighted nodes, and expectations under it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.automatic.logarithms import call_differentiably
from jaxem.automatic.masks import masked_early
from jaxem.latents.integrand import Density, Integrand, harmless, scaled, size_for, unit_weights
from jaxem.latents.latent import Addends, Answer, Inferred, Latent, Normal, Subject, Term, scalar_from
from jaxem.latents.modes import rough_peaks
from jaxem.reduction import Block, map_blocks, sum_blocks
from jaxem.rows import Rows
from jaxem.tracing import differentiated_as, without_derivatives
from jaxem.trees import PyTree

T = TypeVar("T")
LogLatent = Callable[[Any, Array], Array]

_MOST_STORED = 1 << 31


class Correction(NamedTuple):
    """What the value of g at a node gets added: `shift` · ∇g + tr(`spread` ∇²g), both at `point`.

    `shift` is (U, 1, d), or else (U, P, d) to make P values out of a single node.
    """

    point: Array
    shift: Array
    spread: Array

    def of(self, function: Callable[[Array], PyTree]) -> PyTree:
        """Return the corrections for one unit."""
        slopes = jax.vmap(lambda shift: jax.jvp(function, (self.point,), (shift,))[1])(self.shift)
        return jax.tree.map(lambda slope, bent: slope + bent[None], slopes, bend(function, self.point, self.spread))


class Cloud(NamedTuple):
    """The posteriors of U units.

    Attributes:
        nodes: (U, P, d), all of them possible.
        probabilities: (U, P).
        level: the expectation of log p(x, z), if it is at hand.
    """

    nodes: Array
    probabilities: Array
    correction: Correction | None = None
    level: Array | None = None

    def values(self, function: Callable[[Array], PyTree]) -> PyTree:
        """For one unit, return a value for each node, such that their weighted sum is the expectation of `function`."""
        values = jax.vmap(function)(self.nodes)
        if self.correction is None:
            return values
        return jax.tree.map(jnp.add, values, self.correction.of(function))

    def moments(self) -> Normal:
        """Return the means and the covariances of the nodes."""
        shares = self.probabilities[..., None]
        first = lax.stop_gradient((shares * self.nodes).sum(1))
        shift = (shares * (self.nodes - first[:, None])).sum(1)
        deviations = self.nodes - first[:, None] - shift[:, None]
        return Normal(first + shift, (shares * deviations).mT @ deviations)


class Finding(NamedTuple):
    """The E-step of U units: log p(x), the size of what cancels in it, the posterior, and what else is kept."""

    log_evidence: Array
    cancelled: Array
    cloud: Cloud
    state: PyTree = None


class Belief(NamedTuple):
    """The posteriors, the parameters that gave them, what else the latent keeps, and whether the fit is `near`."""

    cloud: Cloud
    params: PyTree
    state: PyTree
    near: Array | None = None


class Real(Latent):
    """A latent whose z is a real array of the given `shape`. `log_latent(params, z)` counts once for each group.

    Attributes:
        remembers: whether each unit's E-step goes on from its last, so that even a stream must hold them all.
    """

    shape: tuple[int, ...]
    log_latent: LogLatent | None
    approximate = True
    remembers = False

    def __post_init__(self) -> None:
        shape: Any = (self.shape,) if isinstance(self.shape, Integral) else self.shape
        if not isinstance(shape, tuple | list) or not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
            raise ValueError(f"shape must be that of z, such as () or (2,), but it is {self.shape!r}.")
        if self.log_latent is not None and not callable(self.log_latent):
            raise ValueError(f"log_latent must be a function of (params, z), but it is {self.log_latent!r}.")
        object.__setattr__(self, "shape", tuple(map(int, shape)))

    @property
    def size(self) -> int:
        """The number of entries of z."""
        return math.prod(self.shape)

    def num_nodes(self, rows: Rows) -> int:
        """Return how many nodes a unit has."""
        raise NotImplementedError

    def footprint(self, rows: Rows) -> int:
        return self.num_nodes(rows) * (self.size + 1) + self.size**2

    def pooled(self, belief: Belief) -> Any:
        return Belief(*[None] * len(belief))  # type: ignore[arg-type]

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> Array | float:
        rows, z = subject.rows, jnp.zeros(self.shape, subject.rows.dtype)
        stored = self.footprint(rows) * (1 if rows.is_streamed and not self.remembers else len(unit_weights(rows)))
        if stored > _MOST_STORED:
            raise ValueError(
                f"The posteriors would take {stored * rows.dtype.itemsize / 1e9:,.0f} GB, with "
                f"{self.num_nodes(rows):,} nodes each for a z of shape {self.shape}. Use fewer nodes or a smaller z."
            )
        total = scalar_from("log_joint", subject.log_joint, params, row, z)
        if self.log_latent is not None:
            total += scalar_from("log_latent", self.log_latent, params, z)
        stats = None if subject.statistics is None else subject.statistics(params, row, z)
        return total + sum(jnp.sum(leaf) for leaf in jax.tree.leaves(stats))

    def terms(self, subject: Subject, belief: Belief) -> list[Term]:
        rows, cloud = subject.rows, belief.cloud

        def term(rows: Rows, pick: Callable[[PyTree], Cloud], score: Callable[..., Array]) -> Term:
            def read(block: Block) -> Addends:
                x, extras = harmless(block, rows, lambda x, extra: score(belief.params, x, pick(extra).nodes[0]))
                near = pick(extras)
                weights = near.probabilities * block.weights[:, None]

                def scores(params: PyTree) -> Array:
                    values = jax.vmap(lambda x, one: one.values(lambda z: score(params, x, z)))(x, near)
                    return jnp.where((weights != 0) | jnp.isfinite(values), values, 0).T

                level = None if near.level is None else jnp.where(block.weights != 0, near.level, 0)[None]
                return Addends(weights.T, scores, level)

            return Term(rows, size_for(rows, self._cost(cloud)), read)

        if rows.units is None:
            return [
                term(
                    dataclasses.replace(rows, extras=cloud),
                    lambda near: near,
                    functools.partial(self._of_both, subject),
                )
            ]
        cloud = cloud._replace(level=None)
        of_rows = term(*_with_clouds(rows, cloud), functools.partial(self._of_row, subject))
        if self.log_latent is None:
            return [of_rows]
        groups = Rows(rows.units.weights, rows.units.weights, extras=cloud, dtype=rows.dtype)
        return [of_rows, term(groups, lambda near: near, lambda params, _, z: self._of_unit(params, z))]

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        peaks = without_derivatives(
            lambda: self._over_units(subject, params, lambda integrand, _: rough_peaks(integrand, self.size), 1)
        )
        return Answer(peaks.height, peaks.mode.reshape(-1, *self.shape))

    def _over_units(
        self, subject: Subject, params: PyTree, function: Callable[[Integrand, PyTree], T], cost: int, given: Any = None
    ) -> T:
        """Return `function` of the integrand and of what is `given`, which both have units on axis 0."""
        rows = subject.rows

        def visit(rows: Rows, given: PyTree) -> T:
            return function(self._integrand(subject._replace(rows=rows), params), given)

        if rows.units is not None:
            return visit(rows, given)
        size = size_for(rows, cost + self.size**2)
        return map_blocks(
            lambda block: visit(block.rows, block.rows.extras), dataclasses.replace(rows, extras=given), size
        )

    def _integrand(self, subject: Subject, params: PyTree) -> Integrand:
        of_row, of_unit = functools.partial(self._of_row, subject, params), functools.partial(self._of_unit, params)
        return Integrand(subject.rows, of_row, of_unit)

    def _conclude(self, subject: Subject, params: PyTree, finding: Finding) -> Inferred:
        weights, cloud = unit_weights(subject.rows), finding.cloud
        evidence, cancelled = (scaled(values, weights).sum() for values in (finding.log_evidence, finding.cancelled))
        stats = None if subject.statistics is None else self._expected_sums(subject, params, cloud)
        return Inferred(evidence, Belief(cloud, params, finding.state), stats, cancelled=lax.stop_gradient(cancelled))

    def _as_answer(self, log_evidence: Array, normal: Normal) -> Answer:
        mean, covariance = normal.mean.reshape(-1, *self.shape), normal.covariance.reshape(-1, *self.shape, *self.shape)
        return Answer(log_evidence, Normal(mean, covariance))

    def _expected_sums(self, subject: Subject, params: PyTree, cloud: Cloud) -> PyTree:
        rows, pick = _with_clouds(subject.rows, cloud)

        def statistics(x: PyTree, z: Array) -> PyTree:
            assert subject.statistics is not None
            stats = subject.statistics(params, x, z.reshape(self.shape))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, rows.dtype), stats)

        def visit(block: Block) -> PyTree:
            near = pick(block.rows.extras)
            values = jax.vmap(lambda x, one: one.values(lambda z: statistics(x, z)))(block.rows.data, near)
            weights = near.probabilities * block.weights[:, None]
            return jax.tree.map(lambda leaf: scaled(leaf, weights).sum((0, 1)), values)

        shapes = jax.eval_shape(statistics, *jax.tree.map(lambda leaf: leaf[0], (rows.data, cloud.nodes[0])))
        outputs = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        return sum_blocks(visit, rows, size_for(rows, self._cost(cloud) * max(outputs // rows.num_columns, 1)))

    def _cost(self, cloud: Cloud) -> int:
        return cloud.nodes.shape[1] + (0 if cloud.correction is None else self.size**2 + 2)

    def _of_both(self, subject: Subject, params: PyTree, x: PyTree, z: Array) -> Array:
        return self._of_row(subject, params, x, z) + self._of_unit(params, z)

    def _of_row(self, subject: Subject, params: PyTree, x: PyTree, z: Array) -> Array:
        return jnp.asarray(
            call_differentiably(masked_early(subject.log_joint), params, x, z.reshape(self.shape)), z.dtype
        )

    def _of_unit(self, params: PyTree, z: Array) -> Array:
        return jnp.asarray(0 if self.log_latent is None else self.log_latent(params, z.reshape(self.shape)), z.dtype)


def bend(function: Callable[[Array], PyTree], point: Array, matrix: Array) -> PyTree:
    """Return tr(`matrix` ∇²`function`) at a point, without forming the Hessian."""

    def along(axis: Array, row: Array) -> PyTree:
        return jax.jvp(lambda z: jax.jvp(function, (z,), (axis,))[1], (point,), (row,))[1]

    return jax.tree.map(lambda leaf: leaf.sum(0), jax.vmap(along)(jnp.eye(len(point), dtype=point.dtype), matrix))


def rises(integrand: Integrand, nodes: Array, base: Array) -> tuple[Array, Array]:
    """Return log p(x, node) - log p(x, base), (U, P), and the nodes with `base` in place of the impossible ones.

    NaN counts as impossible: it is what a logarithm gives outside its support.
    """

    def differences(term: Density, nodes: Array, base: Array) -> Array:
        # Row by row, so that the sums of a large group keep the digits that tell the nodes apart.
        return jax.vmap(term)(nodes) - term(base)

    plain = integrand.sum(differences, nodes, base, cost=nodes.shape[1])
    possible = plain > -1e8
    safe = jnp.where(possible[..., None], nodes, base[:, None])
    twin = integrand.sum(differences, safe, base, cost=nodes.shape[1])
    return jnp.where(possible, differentiated_as(plain, twin), -jnp.inf), safe


def _with_clouds(rows: Rows, cloud: Cloud) -> tuple[Rows, Callable[[PyTree], Cloud]]:
    """Return the rows with extras, and the function from a block's extras to its rows' posteriors."""
    if rows.units is None:
        return dataclasses.replace(rows, extras=cloud), lambda near: near
    rows = dataclasses.replace(rows, extras=rows.units.owners)
    return rows, lambda owners: jax.tree.map(lambda leaf: leaf[owners], cloud)
