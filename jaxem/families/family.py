"""The protocol of a family: the distribution of x given z, for every z at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.constraints import Constraint
from jaxem.form import Form, Params, Summary
from jaxem.latents.discrete import LogJoint
from jaxem.latents.grouping import group_sums
from jaxem.rows import as_matrix
from jaxem.trees import PyTree

PRIOR_STRENGTH = "prior_strength"


def group_means(groups: Array, values: Array, weights: Array, num_groups: int, pull: float = 0.0) -> Array:
    """Return each group's weighted mean, (K, D), of values (M, D), ignoring NaN. Group -1 is none.

    `pull` adds the overall mean with that share of an average group's weight, which keeps a start off a boundary.
    A group with no observation gets the overall mean.
    """
    seen = ~jnp.isnan(values) & (weights > 0)[:, None]
    # About one of its own values, the mean of a tight group keeps its digits and that of a constant is exact.
    lows = jax.ops.segment_min(jnp.where(seen, jax.lax.stop_gradient(values), jnp.inf), groups, num_groups)
    lowest = lows.min(0, keepdims=True)
    lowest = jnp.where(jnp.isfinite(lowest), lowest, 0)
    lows = jnp.where(jnp.isfinite(lows), lows, lowest)
    table = jnp.concatenate([seen.astype(values.dtype), jnp.where(seen, values - lows[groups], 0)], 1)
    counts, sums = jnp.split(group_sums(groups, table * weights[:, None], num_groups), 2, axis=1)
    total = counts.sum(0, keepdims=True)
    overall = (sums + counts * (lows - lowest)).sum(0, keepdims=True) / jnp.where(total > 0, total, 1)
    extra = pull * total / num_groups + (counts == 0)
    return lows + (sums + extra * (overall - (lows - lowest))) / (counts + extra)


class Partition(NamedTuple):
    """A sample of rows, cut into groups to start the components from: `groups` and `weights` are (M,)."""

    data: PyTree
    weights: Array
    groups: Array
    num_groups: int

    @classmethod
    def whole(cls, data: PyTree, weights: Array) -> "Partition":
        """Return all rows as one group."""
        return cls(data, weights, jnp.zeros(len(weights), jnp.int32), 1)

    @property
    def shares(self) -> Array:
        """The weight of each row in each group, (K, M)."""
        return jnp.where(self.groups[None] == jnp.arange(self.num_groups)[:, None], self.weights[None], 0)

    def means(self, values: Array, pull: float = 0.0) -> Array:
        """Return the `group_means`, (K, D), of values (M, D)."""
        return group_means(self.groups, values, self.weights, self.num_groups, pull)

    def mean_squares(self, values: Array, pull: float = 0.0) -> Array:
        """Return the `means` of the squares, with derivatives that NaN does not spoil."""
        missing = jnp.isnan(values)
        return self.means(jnp.where(missing, jnp.nan, jnp.where(missing, 0, values) ** 2), pull)


class Offence(NamedTuple):
    """An entry outside a family's support: the array that it is in, where, and what it should have been."""

    path: trees.Path
    row: int
    column: int
    value: float
    requirement: str


@dataclass(frozen=True)
class Family(Form):
    """The base of all families. Subclass it as a frozen dataclass, so that models compare by value.

    `log_density` and `start` are enough: such a family takes the general path and a gradient M-step. For
    speed, implement the hooks of `Form` as well, and let `remainder` return None.

    Parameters are a flat dict, with components on axis 0 of each array that they do not share. A family is
    passed the whole model's dict, and returns only its own entries.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass may have other parameters than its parent, so it does not inherit their shapes.
        if "shapes" not in vars(cls):
            cls.shapes = Form.shapes  # type: ignore[method-assign]

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraints of the parameters that have one."""
        return {}

    @property
    def lags(self) -> int:
        """How many earlier steps of a sequence each row must hold behind its own."""
        return 0

    @property
    def remainder(self) -> LogJoint | None:
        return self.log_density

    def log_density(self, params: Params, x: Any, z: Array) -> Array:
        """Return log p(x | z) for one observation, with NaN entries marginalised."""
        raise NotImplementedError(f"{type(self).__name__} must define log_density.")

    def start(self, partition: Partition, given: Params, summary: Summary) -> dict[str, Array]:
        """Return parameters that roughly fit each group. Those in `given` will replace their namesakes."""
        raise NotImplementedError(f"{type(self).__name__} must define start.")

    def sample(self, params: Params, key: Array, z: Array, given: PyTree) -> PyTree:
        """Draw one observation from component z. `given` is one row of covariates, or None."""
        raise ValueError(f"model cannot be sampled: {type(self).__name__} does not define sample.")

    def prepare(self, data: PyTree) -> PyTree:
        """Return the data as (N, D), reading (N,) as one column. Its arrays may be NumPy's or JAX's."""
        return as_table(data, "data")

    def offence(self, data: PyTree) -> Offence | None:
        """Find an entry outside the support, if there is one. The arrays are NumPy's."""
        return None

    def explain(self, data: PyTree) -> str | None:
        """Put the `offence` into words."""
        found = self.offence(data)
        if found is None:
            return None
        place = f"in row {found.row}, column {found.column}"
        return f"{trees.name('data', found.path)} has {found.value:.7g} {place}, but {found.requirement}."

    def embed(self, data: PyTree, weights: Array) -> Array:
        """Return points (M, E) whose clusters suggest components. Only missing data may give NaN."""
        return as_matrix(data, jax.tree.leaves(data)[0].dtype)

    def centres(self, given: Params) -> Array | None:
        """Return where a partial start puts the components among those points, (K, E), if it does."""
        return None

    def views(self, data: PyTree, weights: Array) -> Array | None:
        """Return V sets of points, (V, M, E), if no one `embed` suits all data. The likeliest start wins."""
        return None

    def anchored(self, data: PyTree, weights: Array, given: Params) -> tuple[Array, Array | None]:
        """Return the points to cluster and their `centres`. A product keeps the columns that have some."""
        return self.embed(data, weights), self.centres(given)


def as_table(data: PyTree, argument: str) -> Any:
    """Return one array of shape (N, D) from an array, a vector, or a list of rows."""
    if isinstance(data, list | tuple) and len({row.shape for row in jax.tree.leaves(data)}) == 1:
        data = (
            jax.tree.leaves(data)[0]
            .__array_namespace__()
            .stack(jax.tree.leaves(data))
            .reshape(len(data), *([-1] if isinstance(data[0], list | tuple) else data[0].shape))
        )
    if not hasattr(data, "shape"):
        shapes = {trees.name(argument, path): leaf.shape for path, leaf in list(trees.by_path(data).items())[:4]}
        raise ValueError(f"{argument} must be one array of shape (N, D), but it holds {shapes}.")
    if data.ndim not in (1, 2):
        raise ValueError(f"{argument} must have shape (N, D) or (N,), but it has shape {data.shape}.")
    return data[:, None] if data.ndim == 1 else data


def first_offence(values: Any, allowed: Any, requirement: str, path: trees.Path = ()) -> Offence | None:
    """Return the first of the values, (N, D), that is not `allowed`."""
    wrong = np.argwhere(~np.asarray(allowed))
    if not len(wrong):
        return None
    row, column = map(int, wrong[0])
    return Offence(path, row, column, float(values[row, column]), requirement)


def prior_strength(params: Params) -> Array | float:
    """Return how many rows the conjugate prior is worth to each component; zero if the model has none."""
    return params.get(PRIOR_STRENGTH, 0.0)
