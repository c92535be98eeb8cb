"""An expansion at work on one data set: its kernel, its Q, and the tests of whether to believe them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.automatic.expansion import Expansion
from jaxem.form import Form, Kernel, Params, Setting, Statistics, cancellation_limit, ratio_or
from jaxem.latents.discrete import IMPOSSIBLE, Posterior, floored
from jaxem.tracing import differentiated_as
from jaxem.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Expanded:
    """An expansion with the centres of its features, and the weighted sum of its base.

    `sums`, (K, F), are each value's weighted sums of the features; the first is its count.
    """

    expansion: Expansion = field(metadata={"static": True})
    num_values: int = field(metadata={"static": True})
    centres: Array
    constant: Array | float = 0.0

    def features(self, x: PyTree) -> Array:
        """Return φ, (F, B)."""
        return self.expansion.features(x, self.centres)

    def natural(self, params: Params, alive: Array | None = None) -> Array:
        """Return W, (K, F). Its constant is `IMPOSSIBLE` for log 0, and NaN if any other entry is not finite.

        A value of z that is not `alive` repeats one that is: zero times an infinite derivative would be NaN.
        """
        values = jnp.arange(self.num_values)
        values = values if alive is None else jnp.where(alive, values, jnp.argmax(alive))
        natural = self.expansion.natural(params, values, self.centres)
        finite = jnp.isfinite(natural[:, 1:]).all(1, keepdims=True)
        return jnp.concatenate([jnp.where(finite, floored(natural[:, :1]), jnp.nan), natural[:, 1:]], 1)

    def q(self, params: Params, sums: Array, anchor: Array | float) -> Array:
        """Return by how much Q exceeds its value where W is `anchor`."""
        return ((self.natural(params, sums[:, 0] != 0) - anchor) * sums).sum()

    def cancelled(self, natural: Array, sums: Array) -> Array:
        """Return the total size of the terms that cancel in the evidence, which errs by epsilon times it."""
        return jnp.abs(lax.stop_gradient(natural * sums)).sum()

    def is_accurate(self, natural: Array, sums: Array) -> Array:
        """Tell whether rounding spoils neither the scores of the rows behind `sums`, nor the maximum of their Q."""
        natural, sums = lax.stop_gradient((natural, sums))
        delicate, dtype = self.expansion.delicate, sums.dtype
        typical = jnp.linalg.norm(jnp.where(delicate[None], natural * ratio_or(sums, sums[:, :1], 0), 0), axis=1)
        # Errors of order one could rob a value of its rows, and then its sums would not show them.
        levels = jnp.where(self.expansion.bounded[None] & delicate.any() & (natural > IMPOSSIBLE), natural, 0)
        small = (typical < cancellation_limit(dtype)) & (jnp.abs(levels).max(1) < 0.1 / jnp.finfo(dtype).eps)
        return small.all() & jnp.isfinite(natural).all() & jnp.isfinite(sums).all()


class Both(NamedTuple):
    """The values of an `ExpandedForm`'s statistics: those of the declared form, and the sums with their W."""

    declared: PyTree
    sums: Array
    natural: Array


@dataclass(frozen=True, eq=False)
class ExpandedForm(Form):
    """The scores of a form whose remainder has been expanded. Its other hooks stay with the `declared` form.

    With `vetted`, a score that may have cancelled is NaN. A fit can tell that from its statistics, at less cost.
    """

    declared: Form
    expanded: Expanded
    vetted: bool

    def base(self, x: PyTree) -> Array:
        own, base = self.expanded.expansion.base(x), self.declared.base(x)
        return own if base is None else own + base

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self._joined(self.declared.kernel(params, _as_declared(setting)), params)

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        kernel = self.declared.fast_kernel(params, _as_declared(setting))
        return kernel and self._joined(kernel, params)

    def _joined(self, kernel: Kernel, params: Params) -> Kernel:
        expanded, natural = self.expanded, self.expanded.natural(params)
        alive = natural[:, 0] > IMPOSSIBLE
        twin = jnp.where(alive[:, None], expanded.natural(params, alive), lax.stop_gradient(natural))
        natural = differentiated_as(natural, twin)

        def block(x: PyTree) -> tuple[Array, Callable[[Posterior], PyTree]]:
            (scores, accumulate), table = kernel.block(x), expanded.features(x)
            own = natural @ table
            own = self._vetted(own, natural, table) if self.vetted else own
            return scores + own, lambda posterior: (accumulate(posterior), posterior.sum(table))

        def finish(totals: tuple[PyTree, Array]) -> tuple[Statistics, Array | bool]:
            (stats, accurate), sums = kernel.finish(totals[0]), totals[1]
            return Statistics(sums[:, 0], Both(stats.values, sums, natural)), accurate

        def cancellation(stats: Statistics) -> Array:
            assert callable(kernel.cancellation)
            return kernel.cancellation(stats._replace(values=stats.values.declared))

        width = kernel.width + expanded.expansion.width
        return Kernel(block, finish, width, cancellation if callable(kernel.cancellation) else kernel.cancellation)

    def _vetted(self, scores: Array, natural: Array, table: Array) -> Array:
        delicate = self.expanded.expansion.delicate
        sound = jnp.isfinite(scores)
        if delicate.any():
            squares = jnp.where(delicate[None], natural, 0) ** 2 @ table**2
            # A score far from zero has that much error however it is computed.
            sound &= jnp.sqrt(lax.stop_gradient(squares)) < cancellation_limit(scores.dtype) + 8 * jnp.abs(scores)
        return jnp.where(sound, scores, jnp.nan)


def _as_declared(setting: Setting) -> Setting:
    previous = setting.previous
    return setting._replace(previous=previous and previous._replace(values=previous.values.declared))
