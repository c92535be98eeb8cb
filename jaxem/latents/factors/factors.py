"""The E-step for normal factors. It leaves a regression of each column on z, which is all that Q needs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import linalg
from jaxem.latents.factors.condensing import condensed
from jaxem.latents.factors.conditioning import Conditioned, Whitening
from jaxem.latents.latent import Addends, Answer, Inferred, Latent, Normal, Subject, Term
from jaxem.linalg import LOG_2PI
from jaxem.reduction import Block, block_size, map_blocks, sum_blocks, weighted
from jaxem.rows import Rows, Survey
from jaxem.trees import PyTree

# The three-point Gauss-Hermite rule. It has a normal's fourth moment, and so its Fisher information.
_NODES, _SHARES = np.sqrt(3) * np.array([-1, 0, 1]), np.array([1, 4, 1]) / 6


class Cloud(NamedTuple):
    """The factors over some rows: their weight, their mean, and a Cholesky factor of their covariance with its inverse.

    Axis 0 runs over sets of rows, such as those in which each column is observed.
    """

    counts: Array
    centres: Array
    roots: Array
    inverses: Array


class Regressions(NamedTuple):
    """Each column's least-squares fit on z: `levels` (D,) at its cloud's centre, `slopes` (D, K), `variances` (D,).

    What is fitted is the residual of the `anchor`, the E-step's parameters, so that a small step keeps its digits.
    `overall` is the cloud of all rows.
    """

    anchor: PyTree
    columns: Cloud
    overall: Cloud
    levels: Array
    slopes: Array
    variances: Array

    def misfit(self, mean: Array, loadings: Array) -> tuple[Array, Array]:
        """Return the mean residual, (D,), of other parameters, and its deviations along the cloud's axes, (D, K)."""
        change = loadings - self.anchor["loadings"]
        bias = self.levels - (mean - self.anchor["mean"]) - (change * self.columns.centres).sum(1)
        return bias, times(self.slopes - change, self.columns.roots)


def times(vectors: Array, matrices: Array) -> Array:
    """Multiply each of the vectors (D, K) by its matrix in (D, K, K), or by the one in (1, K, K)."""
    return (vectors[:, :, None] * matrices).sum(1)


class _Digest(NamedTuple):
    centre: Array
    rows: Rows | None


@dataclass(frozen=True)
class Factors(Latent):
    """A standard normal z of `num_factors` entries, with x given z normal about `mean + loadings @ z`.

    The entries of x are independent given z, with `noise_variances` of shape (D,) or ().
    """

    num_factors: int

    def __post_init__(self) -> None:
        if not isinstance(self.num_factors, Integral) or self.num_factors < 1:
            raise ValueError(f"num_factors must be a positive integer, but it is {self.num_factors!r}.")

    def digest(self, rows: Rows, survey: Survey) -> _Digest:
        worthwhile = not rows.gaps and rows.size > 2 * rows.num_columns
        return _Digest(lax.stop_gradient(survey.means), condensed(rows, survey) if worthwhile else None)

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> float:
        if subject.rows.units is not None:
            raise ValueError("groups has no meaning for a factor model: each row has factors of its own.")
        return 0.0

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        rows, digest, gaps = subject.rows, subject.digest, bool(subject.rows.gaps)
        if digest is not None and digest.rows is not None and not gaps:
            rows = digest.rows
        whitening = Whitening(params, gaps)
        # Sums about a typical row do not cancel, even if the mean is far from the data.
        typical = Whitening(params, False).condition((params["mean"] if digest is None else digest.centre)[None])
        pivot, level = lax.stop_gradient((typical.means, typical.residuals))

        def sums(block: Block) -> tuple[Array, ...]:
            found = whitening.condition(block.rows.data)
            z, residuals = found.means - pivot, found.residuals - found.seen * level
            spreads = jnp.broadcast_to(found.covariances, (len(z), *z.shape))
            # The last cloud is that of all rows.
            shares = block.weights[None] * jnp.concatenate([found.seen, jnp.ones_like(found.seen[:1])][not gaps :])
            clouds = (jnp.tensordot(shares, each, (1, -1)) for each in (z, z[:, None] * z[None], spreads))
            return (
                weighted(found.log_evidence, block.weights).sum(),
                shares.sum(1),
                *clouds,
                residuals @ block.weights,
                residuals @ (z * block.weights[None]).T,
                (residuals**2 + found.leverages) @ block.weights,
            )

        evidence, *totals = sum_blocks(sums, rows, block_size(rows.size, whitening.width + self.num_factors**2))
        regressions = _regress(params, pivot[:, 0], level[:, 0], *totals)
        cancelled = lax.stop_gradient(regressions.overall.counts[0] * whitening.cancellation)
        return Inferred(evidence, regressions, regressions, cancelled=cancelled)

    def terms(self, subject: Subject, belief: Regressions) -> list[Term]:
        """Return Q as a sum over 6 K points, for each column, that have the moments of its z and its residuals."""
        count, dtype, overall = self.num_factors, subject.rows.dtype, belief.overall
        axes = np.repeat(np.concatenate([np.eye(count), -np.eye(count)]) * count**0.5, 3, axis=0)
        points, shares = (axes, np.tile(_NODES, 2 * count)), np.tile(_SHARES, 2 * count) / (2 * count)
        events = Rows(tuple(jnp.asarray(each, dtype) for each in points), dtype=dtype)
        events = dataclasses.replace(events, extras=jnp.asarray(shares, dtype))

        def read(block: Block) -> Addends:
            axes, nodes = block.rows.data

            def scores(params: PyTree) -> Array:
                bias, deviations = belief.misfit(params["mean"], params["loadings"])
                residuals = bias[:, None] + deviations @ axes.T + jnp.sqrt(belief.variances)[:, None] * nodes[None]
                noise = jnp.sqrt(params["noise_variances"]).reshape(-1, 1)
                return -0.5 * (residuals / noise) ** 2 - jnp.log(noise) - 0.5 * LOG_2PI

            return Addends(belief.columns.counts[:, None] * (block.weights * block.rows.extras)[None], scores)

        prior = -0.5 * ((overall.centres**2).sum() + (overall.roots**2).sum() + count * LOG_2PI)
        return [Term(events, events.size, read), Term.of_table(overall.counts, lambda _: prior[None])]

    def log_evidence(self, subject: Subject, params: PyTree) -> Answer:
        return _answer(subject, params, lambda x, found: None)

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        def normal(x: Array, found: Conditioned) -> Normal:
            shape = (len(x), self.num_factors, self.num_factors)
            return Normal(found.means.T, jnp.broadcast_to(jnp.moveaxis(found.covariances, -1, 0), shape))

        return _answer(subject, params, normal)

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        return _answer(subject, params, lambda x, found: found.means.T)

    def impute(self, subject: Subject, params: PyTree) -> Answer:
        def fill(x: Array, found: Conditioned) -> Array:
            return jnp.where(jnp.isnan(x), params["mean"][None] + (params["loadings"] @ found.means).T, x)

        return _answer(subject, params, fill)


def _answer(subject: Subject, params: PyTree, values: Callable[[Array, Conditioned], PyTree]) -> Answer:
    rows, whitening = subject.rows, Whitening(params, bool(subject.rows.gaps))

    def visit(block: Block) -> Answer:
        found = whitening.condition(block.rows.data)
        return Answer(found.log_evidence, values(block.rows.data, found))

    return map_blocks(visit, rows, block_size(rows.size, whitening.width))


def _regress(params: PyTree, pivot: Array, level: Array, counts: Array, *sums: Array) -> Regressions:
    """Turn sums about the `pivot` of z and the `level` of the residuals into regressions."""
    size, limits, empty = len(level), jnp.finfo(level.dtype), counts == 0
    shares = 1 / jnp.where(empty, 1, counts)
    shifts, seconds, spreads = shares[:, None] * sums[0], *(shares[:, None, None] * each for each in sums[1:3])
    biases, products, squares = shares[:size] * sums[3], shares[:size, None] * sums[4], shares[:size] * sums[5]
    covariances = seconds - linalg.outer(shifts, shifts) + spreads
    # Rounding must not make a covariance singular, nor must a column that is never observed.
    ridge = limits.eps**1.5 * linalg.diagonal(seconds) + empty[:, None]
    clouds = Cloud(
        counts, pivot[None] + shifts, *linalg.factor(covariances + linalg.identity_like(spreads) * ridge[:, None])
    )
    columns = Cloud(*(jnp.broadcast_to(each[:size], (size, *each.shape[1:])) for each in clouds))
    overall = Cloud(*(each[-1:] for each in clouds))

    products -= biases[:, None] * shifts[:size] + times(params["loadings"], spreads[:size])
    explained = times(products, columns.inverses.mT)
    variances = jnp.maximum(squares - biases**2 - (explained**2).sum(1), 4 * limits.eps * squares + limits.tiny)
    return Regressions(params, columns, overall, level + biases, times(explained, columns.inverses), variances)
