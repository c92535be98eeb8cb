"""A family made from one component's log density."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.constraints import Constraint, positive
from jaxem.engine.checks import check_value
from jaxem.engine.pieces import m_step
from jaxem.families.family import PRIOR_STRENGTH, Family, Partition, prior_strength
from jaxem.form import Params, Shapes
from jaxem.latents.discrete import IMPOSSIBLE, Discrete
from jaxem.model import Model, call_hook
from jaxem.rows import Survey
from jaxem.tracing import immaterial
from jaxem.trees import PyTree

# A missing entry is replaced by the first of these that has a finite density, so that no derivative is NaN.
_STAND_INS = (0.5, 1.0, 0.0, -1.0, 1e3, 1e9)
_FACTORS = 10.0 ** np.array(sorted(range(-9, 10), key=abs))
_START_STEPS = 3
_PRIOR_ROWS = 64


def from_log_density(
    log_density: Callable[[Params, Any], Array],
    template: Mapping[str, Any],
    *,
    constraints: Mapping[str, Constraint] | None = None,
    sample: Callable[..., PyTree] | None = None,
    mean: Callable[[Params], Array] | None = None,
) -> Family:
    """Return the family of a log density. Its M-step is gradient ascent.

    Args:
        log_density: from one component's parameters and one row x, (D,), to one term for each column. Missing
            entries are then left out for it. It may instead return a scalar; it must then marginalise the NaN
            of a partly missing row itself. A dict of arrays reaches it unchanged.
        template: any valid parameters of one component. The family's have the same names and a leading
            axis K. A start rescales them to the data, and fits them to each cluster of the rows.
        constraints: members of `jaxem.constraints`, by name.
        sample: `(params, key)` to one row, for `jaxem.sample`. If it names `given`, it gets covariates.
        mean: `(params)` to the mean of a row with independent columns, for `jaxem.impute`.
    """
    if not callable(log_density):
        raise ValueError(f"log_density must be a function of (params, x), but it is {log_density!r}.")
    if not isinstance(template, Mapping) or not template or {"weights", PRIOR_STRENGTH} & set(template):
        raise ValueError(
            "template must be a dict of one component's parameters, none of them called 'weights' or "
            f"{PRIOR_STRENGTH!r}, but it is {template!r}."
        )
    values, rules = {name: np.asarray(value, float) for name, value in template.items()}, constraints or {}
    for name, rule in rules.items():
        if name not in values or not isinstance(rule, Constraint):
            raise ValueError(
                f"constraints must map names from {list(values)} to members of jaxem.constraints, "
                f"but it maps {name!r} to {rule!r}."
            )
        check_value(values[name], rule, False, f"template[{name!r}]")
    flat = tuple((name, value.shape, tuple(value.ravel().tolist())) for name, value in values.items())
    return Custom(log_density, flat, tuple(rules.items()), sample, mean)


@dataclass(frozen=True)
class Custom(Family):
    """What `from_log_density` returns. Its prior's pseudo-rows are spread over a sample of the data."""

    density: Callable[[Params, Any], Array]
    template: tuple[tuple[str, tuple[int, ...], tuple[float, ...]], ...]
    rules: tuple[tuple[str, Constraint], ...]
    sampler: Callable[..., PyTree] | None
    mean: Callable[[Params], Array] | None

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return dict(self.rules)

    @property
    def shapes(self) -> Shapes:
        return {name: ("K", *shape) for name, shape, _ in self.template}

    def prepare(self, data: PyTree) -> PyTree:
        return data if isinstance(data, Mapping) else super().prepare(data)

    def log_density(self, params: Params, x: Any, z: Array) -> Array:
        own = self._component(params, z)
        if isinstance(x, Mapping):
            return jnp.sum(self.density(own, x))
        x = jnp.reshape(x, -1)
        options = jnp.broadcast_to(jnp.array(_STAND_INS, x.dtype)[:, None], (len(_STAND_INS), len(x)))
        over_options = jax.vmap(self.density, in_axes=(None, 0))
        trials = over_options(lax.stop_gradient(own), options)
        if trials.shape[1:] not in ((), x.shape):
            raise ValueError(
                f"log_density must return a scalar or one term for each of the {len(x)} columns, "
                f"but it returned shape {trials.shape[1:]}."
            )
        missing = jnp.isnan(x) if trials.ndim == 2 else jnp.isnan(x).all()
        # The fast path cannot have them depend on the parameters.
        template = {name: jnp.array(values, x.dtype).reshape(shape) for name, shape, values in self.template}
        usable = immaterial(
            jnp.isfinite(trials).astype(x.dtype), jnp.isfinite(over_options(template, options)).astype(x.dtype)
        )
        stand_ins = options[jnp.argmax(usable, axis=0), 0]
        return jnp.where(missing, 0, self.density(own, jnp.where(missing, stand_ins, x))).sum()

    def sample(self, params: Params, key: Array, z: Array, given: PyTree) -> PyTree:
        if self.sampler is None:
            raise ValueError("model cannot be sampled: pass sample= to from_log_density.")
        drawn = call_hook(self.sampler, self._component(params, z), key, given=given)
        return drawn if isinstance(drawn, Mapping) else jnp.reshape(drawn, -1)

    def fill(self, params: Params, x: PyTree, probabilities: Array, gaps: int) -> PyTree:
        if self.mean is None:
            raise ValueError("model cannot impute: pass mean= to from_log_density.")
        means = jax.vmap(self.mean)(self._component(params, slice(None)))
        return jnp.broadcast_to(probabilities.T @ means.reshape(len(means), -1), x.shape)

    def start(self, partition: Partition, given: Params, summary: PyTree) -> dict[str, Array]:
        size, dtype = partition.num_groups, partition.weights.dtype
        params = {
            name: given.get(name, jnp.tile(jnp.array(values, dtype), size).reshape(size, *shape))
            for name, shape, values in self.template
        }
        held = tuple(name for name in params if name in given)
        if len(held) == len(params):
            return params
        model = Model(self.log_density, Discrete(size), constraints=self.constraints, fixed=held, automatic=False)
        # A little of every row keeps a small group from collapsing.
        posterior = 0.999 * jax.nn.one_hot(partition.groups, size, dtype=dtype) + 0.001 / size

        def improve(params: Params, _: None) -> tuple[Params, None]:
            return m_step(model, params, partition.data, posterior, weights=partition.weights), None

        return lax.scan(improve, self._rescaled(params, partition, held), length=_START_STEPS)[0]

    def summarize(self, survey: Survey, num_values: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[:: len(leaf) // _PRIOR_ROWS], survey.sample)

    def log_prior(self, params: Params, summary: PyTree) -> Array | float:
        if PRIOR_STRENGTH not in params:
            return 0.0
        scores = Discrete(len(params[self.template[0][0]])).tabulate(self.log_density, params, summary)
        return prior_strength(params) * scores.mean(1).sum()

    def _rescaled(self, params: Params, partition: Partition, held: tuple[str, ...]) -> Params:
        """Bring the template to the data's units: multiply each parameter by its best power of ten."""
        data, weights = lax.stop_gradient((partition.data, partition.weights / partition.weights.sum()))
        names = [n for n in params if n not in held and self.constraints.get(n, positive) == positive]

        def scaled(factors: Array) -> Params:
            return params | {name: factors[i] * params[name] for i, name in enumerate(names)}

        def fitness(factors: Array) -> Array:
            scores = jax.vmap(self.log_density, (None, 0, 0))(scaled(factors), data, partition.groups)
            return weights @ jnp.where(scores > IMPOSSIBLE, scores, IMPOSSIBLE)

        def search(factors: Array, chosen: Array) -> tuple[Array, None]:
            options = jnp.where(chosen[None], _FACTORS.astype(weights.dtype)[:, None], factors[None])
            return options[jnp.argmax(jax.vmap(fitness)(options))], None

        # All together first, since one alone may leave the data impossible; then one at a time, twice.
        turns = np.concatenate([np.ones((1, len(names)), bool), *[np.eye(len(names), dtype=bool)] * 2])
        return scaled(lax.scan(search, jnp.ones(len(names), weights.dtype), jnp.asarray(turns))[0])

    def _component(self, params: Params, z: Array | slice) -> Params:
        return {name: jnp.asarray(params[name])[z] for name, _, _ in self.template}
