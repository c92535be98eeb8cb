"""The fast form of a model: its scores a block at a time, and an M-step that never rereads the data.

A form splits the log joint of a model with a discrete latent into three parts,

    log_joint(params, x, z) = base(x) + kernel scores(params, x)[z] + remainder(params, x, z).

The base is summed once. The kernel's part has sufficient statistics, so `q` and `maximize` need no data. The
remainder is any function, and takes the general path. The defaults here put nothing in the first two parts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.latents.discrete import IMPOSSIBLE, LogJoint, Posterior
from jaxem.rows import Survey, outcomes
from jaxem.trees import PyTree

Params = Any
Summary = Any
Shapes = Mapping[str, tuple[int | str, ...]]


class Statistics(NamedTuple):
    """The outcome of an E-step: the weight that each value of z took, (K,), and the form's own sums."""

    counts: Array
    values: PyTree


class Setting(NamedTuple):
    """What a kernel is built for.

    Attributes:
        offsets: (K,), finite, to be added to the scores. A product can absorb them at no cost.
        gaps: the most NaN entries in one row. Zero promises that there are none.
        previous: the statistics of an attempt at this same pass that was not accurate, or zeros.
    """

    offsets: Array
    gaps: int
    previous: Statistics | None = None


@dataclass(frozen=True, eq=False)
class Linear:
    """A kernel's `block` that declares its scores to be one product, so that an accelerator can fuse the pass.

    Unless the kernel has a `rescore`, its sums are those of the features.

    Attributes:
        natural: (K, F), the coefficients of the features.
        features: maps the rows less the `centre`, (D, B), to (F, B). The first is 1, and the others grow in size
            with the sizes of the entries.
        unit: the scores must be right to a small part of it.
    """

    block: Callable[[PyTree], tuple[Array, Callable[[Posterior], PyTree]]]
    natural: Array
    centre: Array
    features: Callable[[Array], Array]
    unit: Array | float = 1.0

    def __call__(self, x: PyTree) -> tuple[Array, Callable[[Posterior], PyTree]]:
        return self.block(x)


class Kernel(NamedTuple):
    """The arithmetic of one pass over the data, at fixed parameters.

    Attributes:
        block: maps B observations to their scores, (K, B), and a function from their posterior to sums.
        finish: maps the sums of all blocks to statistics, and says whether they came out accurate. A kernel that
            can say no is built again with them as `Setting.previous`. One that cannot returns a literal True.
        width: about how many numbers `block` holds per row; it sets the size of a block. Zero says that the
            scores are never stored, because they fuse into the choice of a hard latent.
        cancellation: the size of the terms that cancel in a score, (K,) or a scalar. Scores err by epsilon times it.
            The exact kernel may give a function of its statistics.
        rescore: for a hard latent, maps B observations and their chosen z to those scores without that error.
            With it, a fast kernel may leave out of its scores a term that is the same for every z.
    """

    block: Callable[[PyTree], tuple[Array, Callable[[Posterior], PyTree]]]
    finish: Callable[[PyTree], tuple[Statistics, Array | bool]]
    width: int
    cancellation: Array | float | Callable[[Statistics], Array] = 0.0
    rescore: Callable[[PyTree, Array], Array] | None = None


class Form:
    """The hooks of the fast form. A form must be hashable, as a frozen dataclass is."""

    @property
    def remainder(self) -> LogJoint | None:
        """The part of the log joint that is in neither the base nor the kernel."""
        return None

    @property
    def shapes(self) -> Shapes | None:
        """The shapes of all the parameters, if they are known, for the functions that have no data to go by.

        A name stands for a size that is the same wherever it appears: "K" for the number of values of z, and "D" for
        that of the outcomes' columns. A parameter whose key ends in "?" may be absent.
        """
        return None

    def outcomes(self, data: PyTree) -> PyTree:
        """Return the arrays of the data that the model explains. The others are covariates."""
        return outcomes(data)

    def base(self, x: PyTree) -> Array | None:
        """Return the part of B observations' scores that no parameter touches, (B,); -inf outside the support."""
        return None

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        """Return a kernel that is accurate at any parameters."""
        return Kernel(
            block=lambda x: (setting.offsets[:, None], lambda posterior: posterior.counts),
            finish=lambda counts: (Statistics(counts, None), True),
            width=len(setting.offsets),
        )

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        """Return a faster kernel with the same statistics, to be used while its cancellation is small."""
        return None

    def summarize(self, survey: Survey, num_values: int) -> Summary:
        """Return what the other hooks need to know about the data, such as a variance floor."""
        return None

    def origin(self, survey: Survey, held: frozenset[str]) -> PyTree:
        """Return an observation to subtract from the data throughout a fit, if `translate` can follow it.

        `held` names the parameters that have a held entry.
        """
        return None

    def translate(self, params: Params, shift: PyTree) -> Params:
        """Return the parameters that fit x + shift as these fit x."""
        return params

    def penalty(self, params: Params, summary: Summary) -> Array | None:
        """Return what a fit subtracts from every score, (K,), to keep the objective bounded."""
        return None

    def log_prior(self, params: Params, summary: Summary) -> Array | float:
        """Return the log density of a prior that `maximize` takes into account."""
        return 0.0

    def q(self, params: Params, stats: Statistics) -> Array | float:
        """Return the expected sum of the kernel's scores, offsets aside, up to a constant."""
        return 0.0

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        """Return the parameters that have a closed form, maximizing Q given those named in `held`."""
        return {}

    def hasten(self, params: Params, stats: Statistics, held: frozenset[str]) -> Params:
        """Improve on the outcome of a closed form that had no help from an ascent. Only an accelerated fit asks."""
        return params

    def redundant_dimensions(self, params: Params, held: Mapping[str, np.ndarray]) -> int:
        """Count the directions that change no likelihood and no entry marked in `held`, such as rotations."""
        return 0

    def collapsed(self, params: Params, summary: Summary) -> Array | bool:
        """Mark the values of z, (K,), whose parameters rest on a floor."""
        return False

    def fill(self, params: Params, x: PyTree, probabilities: Array, gaps: int) -> PyTree:
        """Return the expectation of B observations given their observed entries and their posterior, (K, B)."""
        raise ValueError("model cannot impute: it does not say what its missing entries are expected to be.")


def cancellation_limit(dtype: jnp.dtype) -> float:
    """Return the most cancellation that a fast kernel may have: 1e3 in float32, for errors of about 1e-4."""
    return float(jnp.finfo(dtype).eps) ** -0.4333


def safe_log(value: Array) -> Array:
    """Return log(value), with `IMPOSSIBLE` and a zero derivative at 0, so that it can enter a product."""
    zero = value == 0
    return jnp.where(zero, IMPOSSIBLE, jnp.log(jnp.where(zero, 1, value)))


def ratio_or(numerator: Array, denominator: Array, fallback: Array | float) -> Array:
    """Divide where the denominator is a usable count, and keep `fallback` elsewhere, with finite derivatives."""
    usable = denominator > smallest_count(denominator.dtype)
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), fallback)


def smallest_count(dtype: jnp.dtype) -> float:
    """Return the weight below which a component has no data: its sums and their derivatives would underflow."""
    return float(jnp.finfo(dtype).tiny) ** 0.4
