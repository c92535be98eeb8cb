"""Ways to hold probabilities, so that each recursion is written once.

Axis 0 of a vector is the state, and the last is the lane. A table is (from, to, lane), with one lane if all share it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.discrete import IMPOSSIBLE, floored

# Up to this many terms, a sum that is written out fuses with its neighbours and beats a reduction or a product.
_FEW = 8


def fold(operation: Callable[[Array, Array], Array], reduction: Callable[..., Array], values: Array) -> Array:
    """Reduce axis 0, which is kept."""
    if len(values) > _FEW:
        return reduction(values, axis=0, keepdims=True)
    return functools.reduce(operation, (values[i : i + 1] for i in range(len(values))))


def largest(values: Array) -> Array:
    """Return the maximum over axis 0, which is kept, as a constant."""
    return fold(jnp.maximum, jnp.max, lax.stop_gradient(values))


class Logarithms:
    """Exact at any odds, at the price of an exponential for each pair of states."""

    one, zero = 0.0, IMPOSSIBLE

    def encode(self, logs: Array) -> Array:
        """Turn logarithms into this arithmetic's numbers."""
        return logs

    def log(self, values: Array) -> Array:
        """Undo `encode`."""
        return values

    def probabilities(self, values: Array) -> Array:
        """Return plain probabilities."""
        return jnp.exp(values)

    def times(self, left: Array, right: Array) -> Array:
        """Multiply."""
        return floored(left + right)

    def over(self, left: Array, right: Array) -> Array:
        """Divide."""
        return left - right

    def total(self, values: Array) -> Array:
        """Sum over axis 0, which is kept."""
        top = largest(values)
        return top + jnp.log(fold(jnp.add, jnp.sum, jnp.exp(values - top)))

    def normalized(self, values: Array) -> tuple[Array, Array]:
        """Return the values over their total, and that total."""
        top = largest(values)
        rest = self.total(values - top)
        return values - top - rest, top + rest

    def product(self, table: Array, vectors: Array) -> Array:
        """Take vectors (K, M, C) one step through a table."""
        return self.total(self.times(table[:, :, None], vectors[:, None]))[0]

    def upper(self, values: Array) -> Array:
        """Return a bound on what the values were before they underflowed."""
        return values

    def balanced(self, forward: Array, backward: Array) -> Array:
        """Rescale the backward message so that the product of the two sums to one."""
        return self.over(backward, self.total(self.times(forward, backward)))

    def pairs(self, before: Array, table: Array, after: Array) -> Array:
        """Return the joint probabilities, (I, J, C), of the two ends of a step."""
        joint = before[:, None] + table + after[None]
        return jax.nn.softmax(joint.reshape(-1, joint.shape[-1]), axis=0).reshape(joint.shape)

    def pair_sums(self, before: Array, table: Array, after: Array, weights: Array) -> Array:
        """Return the weighted sum of the `pairs` over the lanes."""
        return (self.pairs(before, table, after) * weights[None, None]).sum(2)

    @property
    def in_logs(self) -> "Logarithms":
        """The arithmetic with the same sums, on logarithms."""
        return self


class Maxima(Logarithms):
    """Logarithms whose sum is the largest term, for the most probable path."""

    def total(self, values: Array) -> Array:
        return largest(values)

    def normalized(self, values: Array) -> tuple[Array, Array]:
        top = largest(values)
        return values - top, top

    def product(self, table: Array, vectors: Array) -> Array:
        if len(table) > 4 * _FEW:
            return super().product(table, vectors)
        return functools.reduce(jnp.maximum, (table[i, :, None] + vectors[i, None] for i in range(len(table))))


class Scaled(Logarithms):
    """Probabilities rescaled at each step, so that a step is a matrix product. All lanes must share the table.

    A state that falls behind by more than the dtype's range is lost. `upper` keeps the backward messages from
    losing it too, so that they grow huge if it would have mattered.
    """

    one, zero = 1.0, 0.0

    def encode(self, logs: Array) -> Array:
        return jnp.exp(logs)

    def log(self, values: Array) -> Array:
        return floored(jnp.log(values))

    def probabilities(self, values: Array) -> Array:
        return values

    def times(self, left: Array, right: Array) -> Array:
        return left * right

    def over(self, left: Array, right: Array) -> Array:
        return left * (1 / right)

    def total(self, values: Array) -> Array:
        return fold(jnp.add, jnp.sum, values)

    def normalized(self, values: Array) -> tuple[Array, Array]:
        total = self.total(values)
        return self.over(values, total), total

    def product(self, table: Array, vectors: Array) -> Array:
        if len(table) <= _FEW // 2:
            return super().product(table, vectors)
        if vectors.size == len(vectors):
            # With one vector on the right, XLA would transpose the table at every step.
            return (vectors.ravel() @ table[:, :, 0]).reshape(vectors.shape)
        return (table[:, :, 0].T @ vectors.reshape(len(vectors), -1)).reshape(vectors.shape)

    def upper(self, values: Array) -> Array:
        return values + slack(values.dtype)

    def balanced(self, forward: Array, backward: Array) -> Array:
        return backward

    def pair_sums(self, before: Array, table: Array, after: Array, weights: Array) -> Array:
        return table[:, :, 0] * ((before * weights[None]) @ after.T)

    @property
    def in_logs(self) -> Logarithms:
        return LOGARITHMS


class Overstated(Scaled):
    """Scaled probabilities in which no product falls below a bound that is far above their slack."""

    def times(self, left: Array, right: Array) -> Array:
        return left * right + 1e3 * slack(left.dtype)


def slack(dtype: jnp.dtype) -> float:
    """Return a probability that is negligible, yet far above underflow: 1e-30 in float32."""
    return float(jnp.finfo(dtype).tiny) ** 0.8


LOGARITHMS, MAXIMA, SCALED, OVERSTATED = Logarithms(), Maxima(), Scaled(), Overstated()
