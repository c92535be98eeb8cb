"""What regressions share: data {"x": (N, P), "y": (N,)}, a linear predictor, and weighted least squares."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import linalg
from jaxem.families.ellipsoids import Ellipsoids, Moments, safely_definite
from jaxem.families.family import Family, Offence, Partition, as_table, first_offence
from jaxem.form import Params, Shapes, ratio_or
from jaxem.rows import Survey
from jaxem.trees import PyTree

Pairs = dict[str, Array]


@dataclass(frozen=True)
class Regression(Family):
    """A family for y given x, through `intercepts` (K,) + `coefficients` (K, P) · x. Only y may be NaN."""

    @property
    def shapes(self) -> Shapes:
        return {"coefficients": ("K", "P"), "intercepts": ("K",)}

    def draw(self, params: Params, key: Array, z: Array, predictor: Array) -> Array:
        """Draw one outcome from component z."""
        raise NotImplementedError

    def prepare(self, data: PyTree) -> PyTree:
        if not isinstance(data, Mapping) or set(data) != {"x", "y"}:
            found = f"has the keys {list(data)}" if isinstance(data, Mapping) else "is not a dict"
            raise ValueError(f"data for a regression must be {{'x': (N, P), 'y': (N,)}}, but it {found}.")
        y = as_table(data["y"], "data['y']")
        if y.shape[1] != 1:
            raise ValueError(f"data['y'] must have shape (N,), but it has shape {y.shape}.")
        return {"x": as_table(data["x"], "data['x']"), "y": y[:, 0]}

    def base(self, x: Pairs) -> Array:
        return jnp.where(jnp.isnan(x["x"]).any(1), -jnp.inf, jnp.zeros_like(x["y"]))

    def offence(self, data: Pairs) -> Offence | None:
        advice = "a covariate cannot be missing: a regression has no model of it. Drop the row or fill it in"
        return first_offence(data["x"], ~np.isnan(data["x"]), advice, ("x",))

    def sample(self, params: Params, key: Array, z: Array, given: PyTree) -> Pairs:
        x = given.get("x") if isinstance(given, Mapping) else given
        size = params["coefficients"].shape[1]
        if not isinstance(x, Array) or x.size != size:
            raise ValueError(f"A regression needs covariates to sample: pass given=, of shape (n, {size}).")
        x = x.reshape(size).astype(params["coefficients"].dtype)
        return {"x": x, "y": self.draw(params, key, z, predictors(params, x[None])[z, 0])}

    def embed(self, data: Pairs, weights: Array) -> Array:
        """Return the direction in which each row pulls one regression of all: its residual times 1 and x."""
        data, weights = lax.stop_gradient((data, weights))
        whole = Partition.whole(data, weights)
        residuals = squashed((data["y"][None] - predictors(fit_groups(whole, {}), data["x"])).T, weights)
        return jnp.concatenate([residuals, residuals * squashed(data["x"], weights)], axis=1)

    def origin(self, survey: Survey, held: frozenset[str]) -> Pairs:
        origin = jax.tree.map(
            lambda means, variances: jnp.where(means**2 > 16 * variances, means, 0),
            survey.means,
            survey.variances,
        )
        # About another origin, a held intercept would have to follow the coefficients.
        return {**origin, "x": jnp.zeros_like(origin["x"])} if "intercepts" in held else origin

    def translate(self, params: Params, shift: Pairs) -> Params:
        return {
            **params,
            "intercepts": params["intercepts"] + (shift["y"] - params["coefficients"] @ shift["x"]),
        }


def predictors(params: Params, x: Array) -> Array:
    """Return the linear predictors, (K, B), of covariates (B, P)."""
    covariates = jnp.where(jnp.isnan(x), 0, x)
    return jnp.asarray(params["coefficients"]) @ covariates.T + jnp.asarray(params["intercepts"])[:, None]


def squashed(values: Array, weights: Array) -> Array:
    """Standardize columns, (M, E), and bound them, so that no outlier leads a clustering."""
    whole = Partition.whole(values, weights)
    centred = values - whole.means(values)
    variances = whole.mean_squares(centred)
    return jnp.tanh(centred * lax.rsqrt(jnp.where(variances > 0, variances, 1)))


def as_block(x: Pairs) -> Pairs:
    """Return one observation as a block of one."""
    return {"x": jnp.reshape(x["x"], (1, -1)), "y": jnp.reshape(x["y"], 1)}


def least_squares(moments: Moments, intercept: bool = True) -> Array:
    """Return the coefficients, (K, P), of the last of P + 1 variables on the others. Its row of spreads is not read.

    A slight damping leaves alone the directions that collinear covariates do not determine. It does not bias
    a fit, whose last variable is the residual of the step before.
    """
    size = moments.means.shape[1] - 1
    means, spreads, crossed = moments.means[:, :-1], moments.spreads[:, :size, :size], moments.spreads[:, :size, -1]
    limits = jnp.finfo(means.dtype)
    # The variance of a constant covariate is rounding.
    variances = lax.stop_gradient(jnp.abs(linalg.diagonal(spreads)) + (limits.eps * means) ** 2)
    usable = variances > 1e3 * limits.tiny
    scales = jnp.where(usable, lax.rsqrt(variances), 0)
    correlations = spreads * scales[:, :, None] * scales[:, None]
    damping = float(limits.eps) ** 0.75 + lax.stop_gradient(1 - linalg.diagonal(correlations))
    inverses = linalg.factor(safely_definite(correlations + Ellipsoids.embed(damping)))[1] * scales[:, None]

    white = jnp.einsum("kij,kj->ki", inverses, crossed)
    if not intercept:
        # Sherman and Morrison's update, since moments about zero would be ill conditioned.
        lever = jnp.einsum("kij,kj->ki", inverses, means)
        missed = moments.means[:, -1] - (lever * white).sum(1)
        white += lever * (missed / (1 + (lever**2).sum(1)))[:, None]
    return jnp.einsum("kij,ki->kj", inverses, white)


def fit_groups(partition: Partition, given: Params, pull: float = 0.0) -> dict[str, Array]:
    """Fit a line to each group, in which all other rows take part with `pull` times the weight."""
    pairs = jnp.concatenate([partition.data["x"], partition.data["y"][:, None]], axis=1)
    complete = ~jnp.isnan(pairs).any(1)
    pairs = jnp.where(complete[:, None], pairs, 0)
    shares = jnp.where(complete[None], partition.shares + pull * partition.weights[None], 0)

    def moments_of(shares: Array) -> Moments:
        # Measured from one of its values, a constant column is exactly zero.
        pivot = lax.stop_gradient(pairs[jnp.argmax(shares)])[None]
        shift = shares[None] @ (pairs - pivot)
        return Moments((pivot + shift)[0], Ellipsoids.scatter(shares[None], (pairs - pivot - shift).T[None])[0])

    moments = lax.map(moments_of, ratio_or(shares, shares.sum(1, keepdims=True), 0))
    if "intercepts" in given:
        moments = moments._replace(means=moments.means.at[:, -1].add(-given["intercepts"]))
    coefficients = (
        given["coefficients"] if "coefficients" in given else least_squares(moments, "intercepts" not in given)
    )
    intercepts = moments.means[:, -1] - (coefficients * moments.means[:, :-1]).sum(1)
    return {"coefficients": coefficients, "intercepts": given.get("intercepts", intercepts)}
