"""Transitions driven by covariates: data {"x": (T, P), "y": outcomes}, and a multinomial logit for each state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.family import Family, Offence, Partition, as_table, first_offence
from jaxem.families.regression import Regression
from jaxem.form import Kernel, Params, Setting, Shapes, Summary
from jaxem.latents.latent import LogJoint
from jaxem.models.components import Wrapper
from jaxem.rows import Survey
from jaxem.trees import PyTree

INTERCEPTS, COEFFICIENTS = "transition_intercepts", "transition_coefficients"


def log_transition(params: Params, x: PyTree, previous: Array, z: Array) -> Array:
    """Return log p(z | previous, x)."""
    odds = params[INTERCEPTS][previous] + params[COEFFICIENTS][previous] @ _covariates(params, x)
    return jax.nn.log_softmax(jnp.pad(odds, (1, 0)))[z]


def without_effect(transitions: Array, num_covariates: int) -> Params:
    """Return the parameters that give these transitions whatever the covariates."""
    odds = jnp.log(transitions[:, 1:] / transitions[:, :1])
    return {INTERCEPTS: odds, COEFFICIENTS: jnp.zeros((*odds.shape, num_covariates), odds.dtype)}


def transition_shapes(num_states: int) -> Shapes:
    """Return the shapes of those parameters."""
    return {INTERCEPTS: (num_states, num_states - 1), COEFFICIENTS: (num_states, num_states - 1, "P")}


def _covariates(params: Params, row: PyTree) -> Array:
    x, size = row["x"] if isinstance(row, Mapping) else row, params[COEFFICIENTS].shape[-1]
    if x is None or x.size != size:
        raise ValueError(f"These transitions need covariates: pass given=, of shape (n, {size}).")
    return x.reshape(size)


@dataclass(frozen=True)
class Driven(Wrapper, Family):
    """A family on data that has covariates too. Only a regression reads them."""

    shapes = Wrapper.shapes

    def _own(self, data: PyTree) -> PyTree:
        return data if isinstance(self.family, Regression) else data["y"]

    def _beside(self, data: PyTree, own: PyTree) -> PyTree:
        return own if isinstance(self.family, Regression) else {"x": data["x"], "y": own}

    def prepare(self, data: PyTree) -> PyTree:
        if not isinstance(data, Mapping) or set(data) != {"x", "y"}:
            raise ValueError(
                "data must be {'x': covariates (T, P), 'y': outcomes} if covariates drive the transitions."
            )
        return self._beside({"x": as_table(data["x"], "data['x']")}, self.family.prepare(self._own(data)))

    def outcomes(self, data: PyTree) -> PyTree:
        return self.family.outcomes(self._own(data))

    def offence(self, data: PyTree) -> Offence | None:
        found = self.family.offence(self._own(data))
        if found is None:
            return first_offence(data["x"], ~np.isnan(data["x"]), "a covariate cannot be missing", ("x",))
        return found if isinstance(self.family, Regression) else found._replace(path=("y", *found.path))

    def emit(self, params: Params, key: Array, z: Array, given: PyTree, past: Array | None) -> PyTree:
        """Draw one observation, with its covariates."""
        x = _covariates(params, given)
        return self._beside(
            {"x": x}, self.family.sample(params, key, z, x if isinstance(self.family, Regression) else past)
        )

    def origin(self, survey: Survey, held: frozenset[str]) -> PyTree:
        means, own = survey.means, self.family.origin(self._survey(survey), held)
        if own is None:
            own = jax.tree.map(jnp.zeros_like, self._own(means))
        origin = self._beside({"x": jnp.where(means["x"] ** 2 > survey.variances["x"], means["x"], 0)}, own)
        return {**origin, "x": jnp.zeros_like(origin["x"])} if INTERCEPTS in held else origin

    def translate(self, params: Params, shift: PyTree) -> Params:
        moved = self.family.translate(params, self._own(shift))
        return {**moved, INTERCEPTS: params[INTERCEPTS] - params[COEFFICIENTS] @ shift["x"]}

    @property
    def remainder(self) -> LogJoint | None:
        remainder = self.family.remainder
        return remainder and (lambda params, x, z: remainder(params, self._own(x), z))

    def log_density(self, params: Params, x: Any, z: Array) -> Array:
        return self.family.log_density(params, self._own(x), z)

    def base(self, x: PyTree) -> Array | None:
        return self.family.base(self._own(x))

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        return self._reading(self.family.kernel(params, setting))

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        kernel = self.family.fast_kernel(params, setting)
        return kernel and self._reading(kernel)

    def fill(self, params: Params, x: PyTree, probabilities: Array, gaps: int) -> PyTree:
        return self._beside(x, self.family.fill(params, self._own(x), probabilities, gaps))

    def summarize(self, survey: Survey, num_values: int) -> Summary:
        return self.family.summarize(self._survey(survey), num_values)

    def start(self, partition: Partition, given: Params, summary: Summary) -> dict[str, Array]:
        return self.family.start(partition._replace(data=self._own(partition.data)), given, summary)

    def embed(self, data: PyTree, weights: Array) -> Array:
        return self.family.embed(self._own(data), weights)

    def views(self, data: PyTree, weights: Array) -> Array | None:
        return self.family.views(self._own(data), weights)

    def anchored(self, data: PyTree, weights: Array, given: Params) -> tuple[Array, Array | None]:
        return self.family.anchored(self._own(data), weights, given)

    def _reading(self, kernel: Kernel) -> Kernel:
        return kernel._replace(block=lambda x: kernel.block(self._own(x)))

    def _survey(self, survey: Survey) -> Survey:
        return replace(survey, **{name: self._own(getattr(survey, name)) for name in ("means", "variances", "sample")})
