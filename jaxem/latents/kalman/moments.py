"""What the posterior says about a regression: its part of Q, and that part's maximum."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.latents.kalman.algebra import Factors, eliminate
from jaxem.latents.kalman.system import Regression
from jaxem.linalg import LOG_2PI


class Moments(NamedTuple):
    """The weight, the mean and the covariance of the state, the inputs and the residual from `anchor`.

    Those of the outcome in place of the residual would lose a small noise to cancellation.

    Attributes:
        pivots: those of the anchor's covariance. An entry of the residual has a density only if its own is positive.
    """

    weight: Array
    mean: Array
    covariance: Array
    anchor: Regression
    pivots: Array

    def scores(self, trial: Regression) -> Array:
        """Return the log densities of a few pseudo-rows that have these moments. Their mean is Q per unit of weight."""
        anchor, regressors, random = self.anchor, self.anchor.slopes.shape[1], self.pivots > 0
        offsets = eliminate(self.covariance, lift=True).root @ design(len(self.mean)).astype(self.mean.dtype)
        change, factors = trial.slopes - anchor.slopes, eliminate(trial.covariance)
        level = self.mean[regressors:] - (change @ self.mean[:regressors] + (trial.bias - anchor.bias))
        residuals = offsets[regressors:] - change @ offsets[:regressors] + level[:, None]
        white = jnp.where(random[:, None], factors.whitener @ residuals, 0)
        log_scale = jnp.log(jnp.where(random, jnp.where(factors.pivots > 0, factors.pivots, jnp.nan), 1)).sum()
        return -0.5 * ((white**2).sum(0) + log_scale + random.sum() * LOG_2PI)

    def regress(self, current: Regression, free: Array) -> tuple[Regression, Factors]:
        """Return the best slopes and bias, and the factors of the best covariance.

        `free` marks the columns of the slopes, and then the bias, that may leave `current`. Slopes that the data
        cannot tell apart stay near it.
        """
        states, n = current.states.shape[1], current.slopes.shape[1]
        rebase = jnp.eye(len(self.mean), dtype=self.mean.dtype).at[n:, :n].set(self.anchor.slopes - current.slopes)
        rebase *= jnp.pad(free[:n], (0, len(current.bias)), constant_values=True)[:, None]
        mean = rebase @ self.mean + jnp.pad(self.anchor.bias - current.bias, (n, 0))
        second = rebase @ self.covariance @ rebase.T + jnp.where(free[n], 0, mean[:, None] * mean[None])
        joint = eliminate(second, lift=True)
        change = joint.unit[n:, :n] @ joint.inverse[:n, :n]
        slopes, bias = current.slopes + change, current.bias + jnp.where(free[n], mean[n:] - change @ mean[:n], 0)
        noise = Factors(joint.unit[n:, n:], joint.inverse[n:, n:], joint.pivots[n:], joint.sizes[n:])
        return Regression(slopes[:, :states], slopes[:, states:], bias, current.covariance), noise


def sum_rows(parts: Sequence[Array], weights: Array) -> tuple[Array, Array, Array]:
    """Return the weight and the mean of rows that come in parts (n, N), and the sum of their products about it."""
    weight = weights.sum()
    means = [part @ weights / jnp.where(weight > 0, weight, 1) for part in parts]
    centred = [part - mean[:, None] for part, mean in zip(parts, means, strict=True)]
    # Joining the parts would copy them, and compute the products above the diagonal twice.
    lower = [[(left * weights[None]) @ right.T for right in centred[: i + 1]] for i, left in enumerate(centred)]
    products = jnp.block([row + [later[i].T for later in lower[i + 1 :]] for i, row in enumerate(lower)])
    return weight, jnp.concatenate(means), products


@functools.cache
def design(size: int) -> np.ndarray:
    """Return points, (size, B), that look normal, and have exactly zero mean and unit covariance.

    A sparser design would give the same Q, but not the squared scores that precondition its ascent.
    """
    count = max(64, 2 * size)
    draws = np.random.default_rng(0).normal(size=(count, size))
    return np.linalg.qr(draws - draws.mean(0))[0].T * count**0.5
