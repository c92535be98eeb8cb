"""The matrices of a linear Gaussian chain, as three regressions."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.latents.kalman.algebra import eliminate, padded
from jaxem.linalg import LOG_2PI
from jaxem.rows import outcomes
from jaxem.trees import PyTree

# The names of each regression's slopes on the state and on the inputs, of its bias, and of its covariance.
NAMES = (
    (None, None, "initial_mean", "initial_covariance"),
    ("dynamics", "dynamics_inputs", "dynamics_bias", "dynamics_covariance"),
    ("emission", "emission_inputs", "emission_bias", "emission_covariance"),
)
NEEDED = ("initial_covariance", "dynamics", "dynamics_covariance", "emission", "emission_covariance")


class Regression(NamedTuple):
    """The law of `states @ z + inputs @ x + bias + noise`."""

    states: Array
    inputs: Array
    bias: Array
    covariance: Array

    @property
    def slopes(self) -> Array:
        """Those on z and on x, side by side."""
        return jnp.concatenate([self.states, self.inputs], axis=1)

    def resized(self, size: int) -> "Regression":
        """Keep the first outcomes, or add some that are surely zero."""
        states, inputs, bias = (padded(each[:size], size, *each.shape[1:]) for each in self[:3])
        return Regression(states, inputs, bias, padded(self.covariance[:size, :size], size, size))

    def drive(self, x: Array) -> Array:
        """Return the part of the mean, (E, N) or (E, 1), that comes from inputs (P, N) and the bias."""
        return self.bias[:, None] + self.inputs @ x if len(x) else self.bias[:, None]

    def mean(self, z: Array, x: Array) -> Array:
        """Return the mean at one step."""
        return self.states @ z + self.inputs @ x + self.bias


class System(NamedTuple):
    """The laws of the first state, of each later one, and of each outcome."""

    initial: Regression
    dynamics: Regression
    emission: Regression

    def stacked(self) -> Regression:
        """Return all three on a new axis, padded with outcomes that are surely zero, so that one program serves all."""
        size = max(len(each.bias) for each in self)
        parts = [each.resized(size) for each in self]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)

    def about(self, centre: Array) -> "System":
        """Return the system of z - centre."""
        initial, dynamics, emission = self
        drift = (dynamics.states - jnp.eye(len(centre), dtype=centre.dtype)) @ centre
        return System(
            initial._replace(bias=initial.bias - centre),
            dynamics._replace(bias=dynamics.bias + drift),
            emission._replace(bias=emission.bias + emission.states @ centre),
        )

    def resting_state(self, level: Array, counted: Array) -> Array:
        """Return the state that best stays in place while it explains the `counted` outcomes at `level`."""
        _, dynamics, emission = self
        variances = jnp.diagonal(dynamics.covariance)
        variances = jnp.where(variances > 0, variances, variances.max() + (variances.max() == 0))
        precisions = jnp.concatenate([counted / jnp.diagonal(emission.covariance), 1 / variances])
        design = jnp.concatenate([emission.states, jnp.eye(len(variances), dtype=level.dtype) - dynamics.states])
        weighed = design.T * precisions[None]
        whitener = eliminate(weighed @ design, lift=True).whitener
        return whitener.T @ (whitener @ (weighed @ jnp.concatenate([level - emission.bias, dynamics.bias])))


def split_rows(data: PyTree, dtype: Any = None) -> tuple[Any, Any]:
    """Return the outcomes, (N, D), and the inputs, (N, P), of N rows. The arrays may be NumPy's."""
    y = outcomes(data)
    if not hasattr(y, "shape") or y.ndim > 2 or (y is not data and not set(data) <= {"x", "y"}):
        raise ValueError('data must be one array of shape (T, D), or a dict {"y": (T, D), "x": (T, P)} with inputs.')
    x = data["x"] if y is not data and "x" in data else np.zeros((len(y), 0), y.dtype)
    if x.ndim > 2:
        raise ValueError(f'data["x"] must have shape (T, P), but each step has shape {x.shape[1:]}.')
    y, x = (each[:, None] if each.ndim == 1 else each for each in (y, x))
    return (y, x) if dtype is None else (jnp.asarray(y, dtype), jnp.asarray(x, dtype))


def as_system(matrices: Any, num_outcomes: int | None, num_inputs: int, dtype: Any) -> System:
    """Check a dict of matrices against the data. Means, biases and input matrices default to zero."""
    known = [name for names in NAMES for name in names if name]
    if not isinstance(matrices, Mapping):
        raise ValueError(f"system must return a dict with keys from {known}, not a {type(matrices).__name__}.")
    if lacking := [name for name in NEEDED if name not in matrices]:
        raise ValueError(f"The system lacks {lacking}.")
    if unknown := [name for name in matrices if name not in known]:
        raise ValueError(f"system returned the unknown {unknown}. Its keys must come from {known}.")
    arrays = {name: jnp.asarray(value, dtype) for name, value in matrices.items()}
    if not num_inputs and (driven := [name for name in arrays if name.endswith("inputs")]):
        raise ValueError(f'{driven} need inputs: pass data as {{"y": (T, D), "x": (T, P)}}, or given= to sample.')
    num_states = len(jnp.atleast_1d(arrays["dynamics"]))
    num_outcomes = num_outcomes or len(jnp.atleast_1d(arrays["emission_covariance"]))

    def read(name: str | None, *shape: int) -> Array:
        array = arrays[name] if name in arrays else jnp.zeros(shape, dtype)
        if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"{name} has shape {array.shape}, but {num_states} states, {num_outcomes} outcomes "
                f"and {num_inputs} inputs need shape {shape}."
            )
        return array.reshape(shape)

    return System(
        *(
            Regression(read(states, n, num_states), read(inputs, n, num_inputs), read(bias, n), read(covariance, n, n))
            for (states, inputs, bias, covariance), n in zip(NAMES, (num_states, num_states, num_outcomes), strict=True)
        )
    )


def as_dict(system: Iterable[Regression]) -> dict[str, Array]:
    """Undo `as_system`."""
    pairs = zip(chain.from_iterable(NAMES), chain.from_iterable(system), strict=True)
    return {name: matrix for name, matrix in pairs if name and matrix.size}


def emission_density(emission: Regression, y: Array, x: Array, z: Array) -> Array:
    """Return log p(y | z, x) at one step, with NaN entries marginalised."""
    seen = ~jnp.isnan(y)
    residual = jnp.where(seen, jnp.where(seen, y, 0) - emission.mean(z, x), 0)
    factors = eliminate(jnp.where(seen[:, None] & seen[None], emission.covariance, jnp.eye(len(y), dtype=y.dtype)))
    white = lax.rsqrt(factors.pivots) * (factors.inverse @ residual)
    return -0.5 * (white @ white + jnp.log(factors.pivots).sum() + seen.sum() * LOG_2PI)
