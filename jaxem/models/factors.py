"""Factor analysis and probabilistic PCA."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import norm

from jaxem import linalg
from jaxem.constraints import positive
from jaxem.families.family import Partition, as_table
from jaxem.families.gaussian import Gaussian
from jaxem.form import Form, Params, Shapes, Statistics
from jaxem.latents.factors.factors import Factors, Regressions, times
from jaxem.model import Model
from jaxem.rows import Survey
from jaxem.trees import PyTree

_POWER_ITERATIONS = 12


def factor_analysis(num_factors: int) -> Model:
    """Return x = mean + loadings @ z + noise, with z standard normal and independent noise in each column.

    The parameters are `mean` (D,), `loadings` (D, num_factors) and `noise_variances` (D,).
    """
    return _model(num_factors, shared=False)


def probabilistic_pca(num_factors: int) -> Model:
    """Return `factor_analysis` with one noise variance for all columns: `noise_variances` has shape ()."""
    return _model(num_factors, shared=True)


def _model(num_factors: int, shared: bool) -> Model:
    latent = Factors(num_factors)
    form = _FactorForm(int(num_factors), shared)
    return Model(
        form.log_joint,
        latent,
        constraints={"noise_variances": positive},
        init=form.start,
        sample=form.sample,
        form=form,
        prepare=form.prepare,
    )


@dataclass(frozen=True)
class _FactorForm(Form):
    """The M-step of a factor model. Its summary is a floor that, as for a Gaussian, each step adds to the noise."""

    num_factors: int
    shared: bool

    @property
    def shapes(self) -> Shapes:
        return {"mean": ("D",), "loadings": ("D", self.num_factors), "noise_variances": () if self.shared else ("D",)}

    def log_joint(self, params: Params, x: Array, z: Array) -> Array:
        """Return log p(x, z), with NaN entries of x left out."""
        centres = params["mean"] + jnp.asarray(params["loadings"]) @ z
        scores = norm.logpdf(jnp.nan_to_num(x), centres, jnp.sqrt(params["noise_variances"]))
        return jnp.where(jnp.isnan(x), 0, scores).sum() + norm.logpdf(z).sum()

    def sample(self, params: Params, key: Array) -> tuple[Array, Array]:
        """Draw one (x, z)."""
        loadings = params["loadings"]
        draws = jax.random.normal(key, (sum(loadings.shape),), jnp.result_type(loadings, float))
        z, noise = draws[: self.num_factors], draws[self.num_factors :]
        return params["mean"] + loadings @ z + jnp.sqrt(params["noise_variances"]) * noise, z

    def prepare(self, data: PyTree) -> Any:
        """Return the data as (N, D)."""
        table = as_table(data, "data")
        if 0 < table.shape[1] < self.num_factors:
            raise ValueError(f"num_factors is {self.num_factors:,}, more than the {table.shape[1]} columns of data.")
        return table

    def start(self, key: Array, data: Array, weights: Array, summary: Array) -> Params:
        """Start from the principal components: of the correlations, unless the columns share their noise."""
        everything = Partition.whole(data, weights)
        mean = everything.means(data)[0]
        variances = everything.mean_squares(data - mean[None])[0] + summary
        units = jnp.sqrt(jnp.broadcast_to(self._pooled(variances), mean.shape))
        x = jnp.nan_to_num(data - mean[None]).T / units[:, None]
        shares = weights / weights.sum()

        def iterate(loadings: Array, _: None) -> tuple[Array, None]:
            scores = loadings.T @ x
            gram = (scores * shares[None]) @ scores.T
            # The ridge serves data with fewer dimensions than factors.
            inverse = linalg.factor(gram + jnp.diag(1e-5 * jnp.diagonal(gram) + 1e-20))[1]
            return x @ (inverse @ scores * shares[None]).T, None

        guess = jax.random.normal(key, (len(mean), self.num_factors), jnp.float32).astype(data.dtype)
        loadings = units[:, None] * lax.scan(iterate, guess, length=_POWER_ITERATIONS)[0]
        loadings *= jnp.where(loadings.T @ (1 / units) < 0, -0.95, 0.95)[None]
        noise = jnp.maximum(variances - (loadings**2).sum(1), 0.05 * variances)
        return {"mean": mean, "loadings": loadings, "noise_variances": self._pooled(noise)}

    def summarize(self, survey: Survey, num_values: int) -> Array:
        limits, variances = jnp.finfo(survey.variances.dtype), survey.variances
        sizes = jnp.where(variances > 0, variances, jnp.where(survey.means != 0, survey.means**2, 1))
        if self.shared:
            smallest = jnp.where(variances > 0, variances, sizes.max()).min()
            sizes = jnp.maximum(smallest, 1e-3 * variances.max())
        return jnp.maximum(float(limits.eps) ** 1.3 * sizes, 64 * limits.tiny)

    def origin(self, survey: Survey, held: frozenset[str]) -> Array:
        return Gaussian().origin(survey, held)

    def translate(self, params: Params, shift: Array) -> Params:
        return {**params, "mean": params["mean"] + shift}

    def penalty(self, params: Params, summary: Array) -> Array:
        return 0.5 * jnp.broadcast_to(summary / params["noise_variances"], params["mean"].shape).sum(keepdims=True)

    def collapsed(self, params: Params, summary: Array) -> Array:
        return (params["noise_variances"] < 16 * summary).any()

    def maximize(self, params: Params, stats: Statistics, summary: Array, held: frozenset[str]) -> Params:
        fits: Regressions = stats.values
        mean, loadings, columns = params["mean"], params["loadings"], fits.columns
        if "loadings" not in held:
            loadings = fits.anchor["loadings"] + fits.slopes
        bias, _ = fits.misfit(mean, loadings)
        if "mean" not in held:
            mean += bias
        elif "loadings" not in held:
            # The loadings take up what they can of the bias, through the mean of z.
            white = times(columns.centres, columns.inverses.mT)
            loadings += (bias / (1 + (white**2).sum(1)))[:, None] * times(white, columns.inverses)
        bias, deviations = fits.misfit(mean, loadings)
        counts = columns.counts / stats.counts
        squares = self._pooled(counts * (fits.variances + bias**2 + (deviations**2).sum(1))) + summary
        counts = self._pooled(counts)
        noise = jnp.where(counts > 0, squares / jnp.where(counts > 0, counts, 1), params["noise_variances"])
        return {"mean": mean, "loadings": loadings, "noise_variances": noise}

    def hasten(self, params: Params, stats: Statistics, held: frozenset[str]) -> Params:
        """Fit the mean and the covariance of z too, and fold them into the parameters (parameter expansion).

        Where the noise is small, z is all but fixed by x, and plain steps barely change its scale.
        """
        if "loadings" in held:
            return params
        loadings, (_, (centre,), (root,), _) = params["loadings"], stats.values.overall
        if "mean" in held:
            return {**params, "loadings": loadings @ linalg.factor(root @ root.T + linalg.outer(centre, centre))[0]}
        return {**params, "mean": params["mean"] + loadings @ centre, "loadings": loadings @ root}

    def redundant_dimensions(self, params: Params, held: Mapping[str, np.ndarray]) -> int:
        """Count the rotations that keep the held loadings, at generic values of the others."""
        mask, (first, second) = held["loadings"], np.triu_indices(self.num_factors, 1)
        if not mask.any() or not len(first):
            return len(first)
        loadings = np.where(mask, params["loadings"], np.random.default_rng(0).normal(size=mask.shape))
        rows, columns = np.nonzero(mask)
        # How each held entry moves as each pair of factors turns.
        moves = (columns[:, None] == first) * loadings[rows][:, second]
        moves -= (columns[:, None] == second) * loadings[rows][:, first]
        return len(first) - int(np.linalg.matrix_rank(moves))

    def _pooled(self, values: Array) -> Array:
        return values.mean() if self.shared else values
