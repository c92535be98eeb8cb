"""The categorical family."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint, simplex
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.independent import Independent, is_count, off_zero
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or, safe_log


@dataclass(frozen=True)
class Categorical(Independent):
    """Independent symbols from 0 to `num_categories` - 1, with `probs` (K, D, C).

    The conjugate prior adds `prior_strength` rows, spread evenly over the symbols. A mean of symbols is none,
    so `impute` gives the most probable one.
    """

    num_categories: int

    def __post_init__(self) -> None:
        if not isinstance(self.num_categories, Integral) or self.num_categories < 1:
            raise ValueError(f"num_categories must be a positive integer, but it is {self.num_categories!r}.")

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"probs": simplex}

    @property
    def shapes(self) -> Shapes:
        return {"probs": ("K", "D", self.num_categories)}

    @property
    def requirement(self) -> str:
        return f"a symbol must be a whole number from 0 to {self.num_categories - 1}"

    def supports(self, x: Array) -> Array:
        return is_count(x) & (x < self.num_categories)

    def scores(self, params: Params, x: Array) -> Array:
        return jnp.take_along_axis(safe_log(params["probs"]), x.astype(jnp.int32)[None], axis=2)

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        return jax.random.categorical(key, jnp.log(params["probs"][z])).astype(params["probs"].dtype)

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        return jnp.einsum("kb,kdc->bdc", probabilities, params["probs"]).argmax(2).astype(x.dtype)

    def embed(self, data: Array, weights: Array) -> Array:
        marks = jax.nn.one_hot(jnp.nan_to_num(data).astype(jnp.int32), self.num_categories, dtype=data.dtype)
        return jnp.where(jnp.isnan(data)[:, :, None], jnp.nan, marks).reshape(len(data), -1)

    def centres(self, given: Params) -> Array | None:
        return given["probs"].reshape(len(given["probs"]), -1) if "probs" in given else None

    def start(self, partition: Partition, given: Params, summary: None) -> dict[str, Array]:
        shares = partition.means(self.embed(partition.data, partition.weights))
        shares = shares.reshape(partition.num_groups, -1, self.num_categories)
        return {"probs": proportions(shares, 0.05, 0.0)}

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        natural = safe_log(params["probs"]).mT
        symbols = jnp.arange(self.num_categories, dtype=natural.dtype)[:, None, None]
        return self.linear_kernel(setting, lambda x: (x[None] == symbols).astype(x.dtype), natural)

    def log_prior(self, params: Params, summary: None) -> Array | float:
        return dirichlet_log_prior(params)

    def q(self, params: Params, stats: Statistics) -> Array:
        return (stats.values.sums.mT * safe_log(params["probs"])).sum()

    def maximize(self, params: Params, stats: Statistics, summary: None, held: frozenset[str]) -> Params:
        return {"probs": proportions(stats.values.sums.mT, prior_strength(params), params["probs"])}


def proportions(counts: Array, extra: Array | float, fallback: Array | float) -> Array:
    """Normalize counts along the last axis, after spreading `extra` evenly over it."""
    counts += extra / counts.shape[-1]
    return off_zero(ratio_or(counts, counts.sum(-1, keepdims=True), fallback))


def dirichlet_log_prior(params: Params) -> Array | float:
    """Return the log prior of `probs` that makes `proportions` the maximum."""
    if PRIOR_STRENGTH not in params:
        return 0.0
    return prior_strength(params) * safe_log(params["probs"]).mean(-1).sum()
