"""What families with independent columns share: gaps, the support, and the kernel of two products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.family import Family, Offence, first_offence
from jaxem.form import Kernel, Params, Setting, Statistics, smallest_count
from jaxem.latents.discrete import IMPOSSIBLE, LogJoint, Posterior

COUNTS = "a count must be a whole number that is not negative"


class Tally(NamedTuple):
    """Weighted sums of T features of every column, (K, T, D), and the weight observed, (K, D)."""

    sums: Array
    observed: Array


@dataclass(frozen=True)
class Independent(Family):
    """A family whose log density is a sum over the observed columns of `constants(x) + scores(x, ...)`.

    Every parameter has a constraint and the leading axes (K, D). The hooks for single entries get x as (D,
    B), with `stand_in` for whatever is missing or outside the support.
    """

    @property
    def requirement(self) -> str:
        """What an entry must be, in words."""
        return COUNTS

    @property
    def stand_in(self) -> float:
        """A value in the support."""
        return 0.0

    def supports(self, x: Array) -> Array:
        """Mark the entries, (D, B), that are in the support. NaN is not."""
        return is_count(x)

    def constants(self, x: Array) -> Array:
        """Return the part of each entry's log density that no parameter touches."""
        return jnp.zeros_like(x)

    def scores(self, params: Params, x: Array) -> Array:
        """Return the rest, (K, D, B), with `IMPOSSIBLE` for log 0."""
        raise NotImplementedError

    def expected(self, params: Params) -> Array:
        """Return the components' means, (K, D)."""
        raise NotImplementedError

    @property
    def remainder(self) -> LogJoint | None:
        return None

    def log_density(self, params: Params, x: Array, z: Array) -> Array:
        return self.score(params, x, z) + self.base(jnp.reshape(x, (1, -1)))[0]

    def score(self, params: Params, x: Array, z: Array) -> Array:
        """Return the log density of one observation without its base."""
        own = {name: jnp.asarray(params[name])[z][None] for name in self.constraints}
        total = self.row_scores(own, jnp.reshape(x, (1, -1)))[0, 0]
        return jnp.where(total < 0.1 * IMPOSSIBLE, -jnp.inf, total)

    def row_scores(self, params: Params, x: Array) -> Array:
        """Return the scores, (K, B), of rows (B, D)."""
        entries, seen = self.entries(x)
        return jnp.where(seen[None], self.scores(params, entries), 0).sum(1)

    def entries(self, x: Array) -> tuple[Array, Array]:
        """Return rows (B, D) as (D, B), safe for arithmetic, and marks for the entries that are real."""
        seen = self.supports(x.T)
        return jnp.where(seen, x.T, self.stand_in), seen

    def base(self, x: Array) -> Array:
        entries, seen = self.entries(x)
        return jnp.where(seen, self.constants(entries), jnp.where(jnp.isnan(x.T), 0, -jnp.inf)).sum(0)

    def offence(self, data: Array) -> Offence | None:
        return first_offence(data, np.isnan(data) | np.asarray(self.supports(data.T)).T, self.requirement)

    def fill(self, params: Params, x: Array, probabilities: Array, gaps: int) -> Array:
        return probabilities.T @ self.expected(params)

    def linear_kernel(
        self,
        setting: Setting,
        features: Callable[[Array], Array],
        natural: Array,
        normalizers: Array | None = None,
        common: Callable[[Array], Array] | None = None,
    ) -> Kernel:
        """Return the kernel whose entries score `Σₜ naturalₜ featuresₜ(x) + normalizers + common(x)`.

        `natural` is (K, T, D) and `normalizers` (K, D); `features` gives (T, D, B) and `common` (D, B). The
        statistics are a `Tally`, whose weight observed leaves out missing entries only if there are
        `normalizers`.
        """
        num_components, num_features, size = natural.shape
        marked = normalizers is not None and setting.gaps > 0
        constant = setting.offsets if normalizers is None or marked else setting.offsets + normalizers.sum(1)
        marks = [normalizers] if normalizers is not None and marked else []
        matrix = jnp.concatenate([constant[:, None], natural.reshape(num_components, -1), *marks], axis=1)

        def block(x: Array) -> tuple[Array, Callable[[Posterior], Array]]:
            entries, seen = self.entries(x)
            values = jnp.where(seen[None], features(entries), 0) if setting.gaps else features(entries)
            parts = [jnp.ones_like(entries[:1]), values.reshape(-1, len(x))]
            table = jnp.concatenate([*parts, seen.astype(x.dtype)] if marked else parts)
            scores = matrix @ table
            if common is not None:
                scores += jnp.where(seen, common(entries), 0).sum(0, keepdims=True)
            return scores, lambda posterior: posterior.sum(table)

        def finish(sums: Array) -> tuple[Statistics, bool]:
            counts, parts = sums[:, 0], sums[:, 1:].reshape(num_components, -1, size)
            observed = parts[:, -1] if marked else jnp.broadcast_to(counts[:, None], (num_components, size))
            return Statistics(counts, Tally(parts[:, :num_features], observed)), True

        return Kernel(block, finish, num_components + matrix.shape[1])

    def rescored(self, kernel: Kernel, params: Params, setting: Setting) -> Kernel:
        """Return a kernel with the same statistics, whose scores go entry by entry and do not cancel."""

        def block(x: Array) -> tuple[Array, Callable[[Posterior], Array]]:
            return self.row_scores(params, x) + setting.offsets[:, None], kernel.block(x)[1]

        return Kernel(block, kernel.finish, kernel.width * (1 + len(setting.offsets)))


def is_count(x: Array) -> Array:
    """Mark the whole numbers that are not negative."""
    return (x >= 0) & (x == jnp.floor(x))


def off_zero(values: Array) -> Array:
    """Keep positive values from vanishing: they could never return, and their derivatives would overflow."""
    least = smallest_count(values.dtype)
    return jnp.where((values > 0) & (values < least), least, values)
