"""The latent whose z is a linear Gaussian chain."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxem import linalg
from jaxem.latents.kalman import smoother
from jaxem.latents.kalman.algebra import eliminate
from jaxem.latents.kalman.moments import Moments, design
from jaxem.latents.kalman.observations import Series
from jaxem.latents.kalman.system import Regression, System, as_system, emission_density, split_rows
from jaxem.latents.latent import Answer, Forecast, Inferred, Normal, Sequential, Subject, Term, scalar_from
from jaxem.rows import Rows, outcomes, with_outcomes
from jaxem.trees import PyTree

T = TypeVar("T")


@dataclass(frozen=True)
class LinearGaussian(Sequential):
    """A chain of real states, seen through linear Gaussian outcomes y, and driven by any inputs x:

        z₁ ~ N(initial_mean, initial_covariance)
        zₜ ~ N(dynamics zₜ₋₁ + dynamics_inputs xₜ + dynamics_bias, dynamics_covariance)
        yₜ ~ N(emission zₜ + emission_inputs xₜ + emission_bias, emission_covariance)

    The matrices define the whole model. A model's `log_joint` must be the last line, as this latent's own is.

    Attributes:
        system: `(params)` to a dict of the matrices. Means, biases and input matrices may be left out.
    """

    system: Callable[[Any], Mapping[str, Any]]
    marginalizes = spreads = True

    def __post_init__(self) -> None:
        if not callable(self.system):
            raise ValueError(f"system must be a function from params to a dict of matrices, but it is {self.system!r}.")

    def log_joint(self, params: PyTree, x: PyTree, z: Array) -> Array:
        """Return one step's term, log p(y | z, x), with NaN entries of y marginalised."""
        z = jnp.asarray(z, jnp.result_type(float, z))
        rows = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], x)
        y, inputs = split_rows(rows, z.dtype)
        return emission_density(self._system(params, rows, z.dtype).emission, y[0], inputs[0], z)

    def lane_costs(self, data: PyTree) -> tuple[int, float]:
        # The number of states is not known before the parameters are.
        return 64, 2500

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> Array:
        system = self._system(params, subject.rows.data, subject.rows.dtype)
        jax.eval_shape(lambda: scalar_from("log_joint", subject.log_joint, params, row, system.initial.bias))
        return optax.tree.sum(system)

    def expect(self, subject: Subject, params: PyTree, previous: PyTree) -> Inferred:
        return self._ask(smoother.expected, subject, params)

    def footprint(self, rows: Rows) -> int:
        return self.lane_costs(rows.data)[0]

    def increment(self, total: Inferred, more: Inferred) -> Inferred:
        # The update of Chan, Golub and LeVeque. Raw second moments would cancel if the states lie far from zero.
        old, new = total.belief, more.belief
        weight, change = old.weight + new.weight, jax.tree.map(jnp.subtract, new, old)
        share = (new.weight / jnp.where(weight > 0, weight, 1))[:, None]
        spread = change.covariance + linalg.outer((1 - share) * change.mean, change.mean)
        moments = change._replace(weight=new.weight, mean=share * change.mean, covariance=share[..., None] * spread)
        return more._replace(belief=moments, stats=moments)

    def terms(self, subject: Subject, belief: PyTree) -> list[Term]:
        def scores(params: PyTree) -> Array:
            system = self._system(params, subject.rows.data, subject.rows.dtype)
            return jax.vmap(Moments.scores)(belief, system.stacked())

        count = design(belief.mean.shape[1]).shape[1]
        return [Term.of_table(belief.weight[:, None].repeat(count, 1) / count, scores)]

    def log_evidence(self, subject: Subject, params: PyTree) -> Answer:
        return self._ask(smoother.evidence, subject, params)

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        return self._ask(smoother.posterior, subject, params)

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        return self._ask(smoother.mode, subject, params)

    def filtered(self, subject: Subject, params: PyTree) -> Answer:
        return self._ask(smoother.filtered, subject, params)

    def pairs(self, subject: Subject, params: PyTree) -> Answer:
        return self._ask(smoother.pairs, subject, params)

    def draw(self, subject: Subject, params: PyTree, keys: Array) -> Answer:
        return self._ask(smoother.draw, subject, params, keys)

    def impute(self, subject: Subject, params: PyTree) -> Answer:
        evidence, expected = self._ask(smoother.imputed, subject, params)
        y = outcomes(subject.rows.data)
        return Answer(evidence, with_outcomes(subject.rows.data, jnp.where(jnp.isnan(y), expected.reshape(y.shape), y)))

    def forecast(self, params: PyTree, state: Normal, row: PyTree, future: PyTree, fill: Any) -> Forecast:
        _, dynamics, emission = self._system(params, future, state.mean.dtype)

        def through(regression: Regression, state: Normal, x: Array) -> Normal:
            spread = regression.states @ state.covariance @ regression.states.T
            return Normal(regression.mean(state.mean, x), linalg.symmetrize(spread + regression.covariance))

        def step(state: Normal, x: Array) -> tuple[Normal, Forecast]:
            state = through(dynamics, state, x)
            return state, Forecast(state, through(emission, state, x))

        return lax.scan(step, state, split_rows(future, state.mean.dtype)[1])[1]

    def simulate(self, params: PyTree, keys: Array, given: PyTree, emit: Any) -> tuple[PyTree, Array]:
        dtype = jnp.result_type(float, *jax.tree.leaves(params))
        inputs = {} if given is None else dict(given) if isinstance(given, Mapping) else {"x": given}
        x = split_rows({"y": jnp.zeros(len(keys)), **inputs}, dtype)[1]
        system = as_system(self.system(params), None, x.shape[1], dtype)
        (initial, dynamics, emission), roots = system, [eliminate(each.covariance).root for each in system]
        size = len(initial.bias)
        noises = jax.vmap(lambda key: jax.random.normal(key, (size + len(emission.bias),), dtype))(keys)

        def step(z: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            first, x, noise = row
            z = jnp.where(first, initial.bias + roots[0] @ noise, dynamics.mean(z, x) + roots[1] @ noise)
            return z, z

        states = lax.scan(step, initial.bias, (jnp.arange(len(keys)) == 0, x, noises[:, :size]))[1]
        y = jax.vmap(emission.mean)(states, x) + noises[:, size:] @ roots[2].T
        return {"x": x, "y": y} if inputs else y, states

    def _system(self, params: PyTree, data: PyTree, dtype: Any) -> System:
        y, x = jax.eval_shape(functools.partial(split_rows, dtype=dtype), data)
        try:
            matrices = self.system(params)
        except KeyError as error:
            raise ValueError(f"init lacks {error}, which system looks up.") from error
        return as_system(matrices, y.shape[1], x.shape[1], dtype)

    def _ask(self, question: Callable[..., T], subject: Subject, params: PyTree, *arguments: Array) -> T:
        system, series = self._system(params, subject.rows.data, subject.rows.dtype), Series.of(subject.rows)
        return smoother.ask(question, system, series, *arguments)
