"""Observations on the device, with what the user says about each."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A data set, or one block of it. Every array but `origin` has observations on axis 0.

    Attributes:
        data: the user's pytree.
        weights: (N,), or None for all ones.
        labels: (N,) known values of z, -1 where unknown.
        posterior: (N, K) probabilities that stand in for the E-step's.
        origin: one observation, subtracted from each as it is read.
        gaps: a bound on the missing entries of one row; None if only the running program can know.
        dtype: that of the arithmetic.
    """

    data: PyTree
    weights: Array | None = None
    labels: Array | None = None
    posterior: Array | None = None
    origin: PyTree = None
    gaps: int | None = field(default=None, metadata={"static": True})
    dtype: jnp.dtype = field(default=jnp.dtype("float32"), metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of observations."""
        return jax.tree.leaves(self.data)[0].shape[0]

    @property
    def num_columns(self) -> int:
        """The number of entries in one observation."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.data)) // self.size

    @property
    def row_weights(self) -> Array:
        """The weights, (N,), whether or not the user gave any."""
        return jnp.ones(self.size, self.dtype) if self.weights is None else self.weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Survey:
    """What one pass tells about the data. Trees have the shape of one observation.

    Attributes:
        total: the sum of the weights; NaN if one is negative.
        means, variances: of the observed entries, weighted.
        incomplete: whether any entry is NaN.
        sample: a few hundred observations drawn in proportion to their weights.
    """

    total: Array
    means: PyTree
    variances: PyTree
    incomplete: Array
    sample: PyTree


def as_matrix(data: PyTree, dtype: jnp.dtype) -> Array:
    """Lay all entries of each observation side by side, (N, C)."""
    leaves = jax.tree.leaves(data)
    return jnp.concatenate([leaf.reshape(leaf.shape[0], -1).astype(dtype) for leaf in leaves], axis=1)
