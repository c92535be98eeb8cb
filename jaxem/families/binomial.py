"""The binomial family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.constraints import Constraint, unit_interval
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.independent import Independent, is_count, off_zero
from jaxem.families.saddlepoint import deviance, log_or_zero, saturated
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, ratio_or, safe_log
from jaxem.trees import PyTree


@dataclass(frozen=True)
class Binomial(Independent):
    """Counts of successes in `num_trials`, one number or one for each column, with `probs` (K, D).

    The conjugate prior adds `prior_strength` trials, half of them successes.
    """

    num_trials: int | Sequence[int]

    def __post_init__(self) -> None:
        trials = np.asarray(self.num_trials)
        if trials.dtype.kind not in "iu" or trials.ndim > 1 or (trials < 1).any():
            raise ValueError(f"num_trials must be a positive integer, or one a column, but it is {self.num_trials!r}.")
        object.__setattr__(self, "num_trials", tuple(trials.tolist()) if trials.ndim else int(trials))

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"probs": unit_interval}

    @property
    def shapes(self) -> Shapes:
        return {"probs": ("K", len(self.num_trials) if isinstance(self.num_trials, tuple) else "D")}

    @property
    def requirement(self) -> str:
        return f"a binomial count must be a whole number from 0 to num_trials={self.num_trials}"

    def prepare(self, data: PyTree) -> PyTree:
        table = super().prepare(data)
        if isinstance(self.num_trials, tuple) and len(self.num_trials) != table.shape[1]:
            raise ValueError(f"num_trials is for {len(self.num_trials)} columns, but data has {table.shape[1]}.")
        return table

    def supports(self, x: Array) -> Array:
        return is_count(x) & (x <= self._trials(x.dtype).T)

    def constants(self, x: Array) -> Array:
        trials = self._trials(x.dtype).T
        return saturated(x) + saturated(trials - x) - saturated(trials)

    def scores(self, params: Params, x: Array) -> Array:
        trials = self._trials(x.dtype)[:, :, None]
        return -_deviance(x[None], trials - x[None], params["probs"][:, :, None])

    def expected(self, params: Params) -> Array:
        return self._trials(params["probs"].dtype) * params["probs"]

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        probs = params["probs"][z]
        return draw_binomial(key, self._trials(probs.dtype)[0], probs)

    def embed(self, data: Array, weights: Array) -> Array:
        return _angle(data / self._trials(data.dtype))

    def centres(self, given: Params) -> Array | None:
        return _angle(given["probs"]) if "probs" in given else None

    def start(self, partition: Partition, given: Params, summary: None) -> dict[str, Array]:
        successes = partition.means(partition.data)
        failures = self._trials(successes.dtype) - successes
        return {"probs": _share(successes + 0.025, failures + 0.025, 0.5)}

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self.rescored(self._two_products(params, setting), params, setting)

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        trials = self._trials(params["probs"].dtype)

        def common(x: Array) -> Array:
            return -x * log_or_zero(x / trials.T) - (trials.T - x) * log_or_zero(1 - x / trials.T)

        sizes = jnp.broadcast_to(trials, params["probs"].shape)
        return self._two_products(params, setting, common)._replace(cancellation=jnp.linalg.norm(sizes, axis=1))

    def log_prior(self, params: Params, summary: None) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        return 0.5 * prior_strength(params) * (safe_log(params["probs"]) + safe_log(1 - params["probs"])).sum()

    def q(self, params: Params, stats: Statistics) -> Array:
        sums = stats.values.sums
        trials = sums.sum(1)
        successes, failures = (ratio_or(sums[:, i], trials, 0) for i in range(2))
        return -(trials * _deviance(successes, failures, params["probs"])).sum()

    def maximize(self, params: Params, stats: Statistics, summary: None, held: frozenset[str]) -> Params:
        sums = stats.values.sums + 0.5 * prior_strength(params)
        return {"probs": _share(sums[:, 0], sums[:, 1], params["probs"])}

    def _trials(self, dtype: Any) -> Array:
        """Return the numbers of trials, (1, D) or (1, 1)."""
        return jnp.asarray(np.array(self.num_trials, dtype).reshape(1, -1))

    def _two_products(self, params: Params, setting: Setting, common: Callable[[Array], Array] | None = None) -> Kernel:
        # Failures are a feature of their own: as n - x in the product, two terms for log 0 would have to
        # cancel.
        probs = params["probs"]
        trials = self._trials(probs.dtype).T
        natural = safe_log(jnp.stack([probs, 1 - probs], axis=1))
        # A selection fuses into one loop, which a stack does not.
        first = np.array([True, False])[:, None, None]
        return self.linear_kernel(
            setting, lambda x: jnp.where(first, x[None], (trials - x)[None]), natural, common=common
        )


def draw_binomial(key: Array, trials: Array, probs: Array) -> Array:
    """Draw counts of successes, as floats."""
    return jax.random.binomial(key, jnp.broadcast_to(trials, probs.shape), probs, dtype=probs.dtype)


def _deviance(successes: Array, failures: Array, probs: Array) -> Array:
    trials, gap = successes + failures, successes * (1 - probs) - failures * probs
    return deviance(successes, trials * probs, gap) + deviance(failures, trials * (1 - probs), -gap)


def _share(successes: Array, failures: Array, fallback: Array | float) -> Array:
    """Return the share of successes. It does not round to one, which would make the failures impossible."""
    shares = off_zero(ratio_or(successes, successes + failures, fallback))
    return jnp.where((failures > 0) & (shares >= 1), 1 - jnp.finfo(shares.dtype).epsneg, shares)


def _angle(shares: Array) -> Array:
    """Return the transform under which a share's variance does not depend on its mean."""
    return jnp.arcsin(jnp.sqrt(jnp.clip(lax.stop_gradient(shares), 0, 1)))
