"""The form of a model that declares none: its whole log joint is the remainder."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxem import trees
from jaxem.form import Form, Kernel, Params, Setting, Statistics, Summary, smallest_count
from jaxem.latents.discrete import Enumerated, LogJoint, Posterior
from jaxem.model import Model, accepts, call_hook
from jaxem.trees import PyTree


@dataclass(frozen=True)
class GeneralForm(Form):
    """Serves a model's `log_joint`, `statistics` and `maximize` to the engine."""

    model: Model

    @property
    def remainder(self) -> LogJoint | None:
        return self.model.log_joint if isinstance(self.model.latent, Enumerated) else None

    @property
    def heeds_held(self) -> bool:
        """Whether the closed form is right when some of what it returns is held."""
        return self.model.maximize is None or accepts(self.model.maximize, "held")

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        statistics, latent = self.model.statistics, self.model.latent
        if statistics is None or not isinstance(latent, Enumerated):
            return super().kernel(params, setting)

        def expected_sums(x: PyTree, posterior: Posterior) -> Statistics:
            def weigh(table: Array) -> Array:
                possible = trees.along_rows(posterior.probabilities > 0, table)
                weights = trees.along_rows(posterior.responsibilities, table)
                return (weights * jnp.where(possible, table.astype(weights.dtype), 0)).sum(1)

            table = latent.tabulate(statistics, params, x)
            return Statistics(posterior.counts, jax.tree.map(weigh, table))

        return Kernel(
            block=lambda x: (setting.offsets[:, None], lambda posterior: expected_sums(x, posterior)),
            finish=lambda sums: (sums, True),
            width=sum(leaf.size for leaf in jax.tree.leaves(params)),
        )

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        if self.model.maximize is None:
            return {}
        previous = trees.by_path(params)
        emptied = (stats.counts <= smallest_count(stats.counts.dtype)).any()

        def keep_if_undefined(path: trees.Path, value: Array) -> Array:
            # A value of z with no data gives 0 / 0 in the user's formulas.
            if path not in previous or value is previous[path] or jnp.shape(value) != previous[path].shape:
                return value
            return jnp.where(emptied & ~jnp.isfinite(value), previous[path], value)

        updated = call_hook(self.model.maximize, params, stats.values, held=held)
        leaves = [keep_if_undefined(path, value) for path, value in trees.by_path(updated).items()]
        return jax.tree.unflatten(jax.tree.structure(updated), leaves)
