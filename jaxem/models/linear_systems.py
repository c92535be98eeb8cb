"""Linear Gaussian state space models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem import linalg
from jaxem.engine.arguments import require_count
from jaxem.families.family import first_offence
from jaxem.form import Form, Params, Shapes, Statistics
from jaxem.latents.kalman import LinearGaussian
from jaxem.latents.kalman.algebra import eliminate, padded
from jaxem.latents.kalman.moments import Moments
from jaxem.latents.kalman.orthogonal import orthogonalize
from jaxem.latents.kalman.system import NAMES, NEEDED, Regression, System, as_dict, as_system, split_rows
from jaxem.model import Model
from jaxem.models.noises import LEAST_RESOLVED, Resolvable, Semidefinite
from jaxem.models.subspace import Windows, start_from
from jaxem.rows import Rows, Survey, outcomes, with_outcomes
from jaxem.trees import PyTree

# The least initial variance, as a share of a step's noise. A certain start would let one outcome be fitted exactly.
_LEAST_INITIAL = 1e-4


def linear_gaussian_ssm(num_states: int, *, log_prior: Callable[[Params], Array] | None = None) -> Model:
    """Return the model of `LinearGaussian` in which every matrix is a parameter, with a closed form.

    They are `initial_mean`, `initial_covariance`, `dynamics`, `dynamics_bias`, `dynamics_covariance`, `emission`,
    `emission_bias` and `emission_covariance`; and if the data has inputs, `dynamics_inputs` and `emission_inputs`.
    """
    require_count("num_states", num_states, least=1, most=10**4)
    form = StateSpace(int(num_states))
    return Model(
        form.log_joint,
        _WithWindows(dict, form.num_states),
        constraints={
            "initial_covariance": Semidefinite(),
            "dynamics_covariance": Semidefinite(),
            "emission_covariance": Resolvable(),
        },
        log_prior=log_prior,
        init=form.start,
        form=form,
        prepare=_prepare,
        explain=_explain,
    )


def state_space(system: Callable[[Params], Mapping[str, Any]], **hooks: Any) -> Model:
    """Return the model whose matrices are `system(params)`, with a gradient M-step. `hooks` are those of `Model`."""
    latent = LinearGaussian(system)
    return Model(_Emission(latent), latent, **{"form": _NoClosedForm(), "explain": _explain, **hooks})


@dataclass(frozen=True)
class _WithWindows(LinearGaussian):
    num_states: int

    def lane_costs(self, data: PyTree) -> tuple[int, float]:
        state_size, flops = super().lane_costs(data)
        # Products of larger matrices are fast in a single lane.
        return state_size, flops if self.num_states <= 12 else 100 * self.num_states**3

    def digest(self, rows: Rows, survey: Survey) -> Windows:
        return Windows.of(rows, survey, self.num_states)


@dataclass(frozen=True)
class _Emission:
    """A latent's `log_joint`, which unlike a method compares by value."""

    latent: LinearGaussian

    def __call__(self, params: Params, x: PyTree, z: Array) -> Array:
        return self.latent.log_joint(params, x, z)


@dataclass(frozen=True)
class _NoClosedForm(Form):
    pass


@dataclass(frozen=True)
class StateSpace(Form):
    """The closed form and the floors of a system whose matrices are the parameters.

    The noise of the outcomes is all that can make the likelihood unbounded. Its floor is a barrier that falls off as
    a square: the data say so little of a small noise beside the states' that any longer reach would bias it.
    """

    num_states: int

    @property
    def shapes(self) -> Shapes:
        def of_regression(names: tuple[str | None, ...], rows: Any) -> Shapes:
            shapes = (rows, self.num_states), (rows, "P"), (rows,), (rows, rows)
            return {name + "?" * (name not in NEEDED): shapes[i] for i, name in enumerate(names) if name}

        initial, dynamics, emission = map(of_regression, NAMES, (self.num_states, self.num_states, "D"))
        return {**initial, **dynamics, **emission}

    def log_joint(self, params: Params, x: PyTree, z: Array) -> Array:
        """Return one step's emission term."""
        return LinearGaussian(dict).log_joint(params, x, z)

    def start(self, key: Array, data: PyTree, weights: Array, given: Params, summary: Array, digest: Any) -> Params:
        """Start from a regression on states that windows of the outcomes suggest."""
        windows = Windows.unconnected(data, weights) if digest is None else digest
        return as_dict(start_from(key, windows, self.num_states, given, summary))

    def summarize(self, survey: Survey, num_values: int) -> Array:
        """Return a floor, (D,), for each outcome's noise given that of the outcomes before it."""
        variances, limits = outcomes(survey.variances), jnp.finfo(survey.total.dtype)
        rounding = (32 * limits.eps) ** 2
        # A column that repeats others needs a floor that the entries of a covariance can hold.
        shares = jnp.where(_unexplained_shares(outcomes(survey.sample)) < rounding, 1024 * limits.eps, rounding)
        floors = jnp.where(variances > 0, shares * variances, rounding)
        return jnp.maximum(floors, float(limits.tiny) ** 0.75)

    def origin(self, survey: Survey, held: frozenset[str]) -> PyTree:
        if "emission_bias" in held:
            return None
        # A fit that has not moved needs no second pass for its log-likelihood.
        levels = jax.tree.map(lambda m, v: jnp.where(m**2 > 64 * v, m, 0), survey.means, survey.variances)
        if "dynamics_bias" in held and outcomes(levels) is not levels:
            return {name: level * (name == "y") for name, level in levels.items()}
        return levels

    def translate(self, params: Params, shift: PyTree) -> Params:
        moved = {**params, "emission_bias": params["emission_bias"] + outcomes(shift)}
        for _, inputs, bias, _ in NAMES:
            if inputs in params:
                moved[bias] = moved[bias] - params[inputs] @ shift["x"]
        return moved

    def penalty(self, params: Params, summary: Array) -> Array:
        return 0.25 * ((summary / eliminate(params["emission_covariance"]).pivots) ** 2).sum(keepdims=True)

    def maximize(self, params: Params, stats: Statistics, summary: Array, held: frozenset[str]) -> Params:
        moments, num_outcomes = stats.values, len(summary)
        num_inputs = moments.anchor.inputs.shape[2]
        system = as_system(params, num_outcomes, num_inputs, moments.mean.dtype)
        free = np.array([[name is not None and name not in held for name in names[:-1]] for names in NAMES])
        free = free.repeat([self.num_states, num_inputs, 1], axis=1)
        # No other noise may be regressed on one that is mere rounding, and then be raised along with it.
        ridge = (
            jnp.zeros_like(moments.mean).at[2, -moments.pivots.shape[1] :].set(padded(summary, moments.pivots.shape[1]))
        )
        moments = moments._replace(covariance=moments.covariance + 1e-3 * jax.vmap(jnp.diag)(ridge))
        new, noise = jax.vmap(Moments.regress)(moments, system.stacked(), jnp.asarray(free))

        seen = moments.weight > 0
        floors = summary * jnp.sqrt(stats.counts[0] / jnp.where(seen[2], moments.weight[2], 1))
        halves = 0.5 * noise.pivots[2, :num_outcomes]
        pivots = noise.pivots.at[2, :num_outcomes].set(halves + jnp.hypot(halves, floors))
        # A step takes no pivot below these. It need not lift one either, so it cannot lower Q.
        least = (LEAST_RESOLVED * jnp.finfo(pivots.dtype).eps * noise.sizes).at[0].max(_LEAST_INITIAL * pivots[1])
        best, pivots = pivots, jnp.maximum(pivots, jnp.minimum(least, moments.pivots))
        pivots = pivots.at[2].multiply(_shrinkage(system, best[2, :num_outcomes] / pivots[2, :num_outcomes]))
        covariances = linalg.symmetrize((noise.unit * pivots[:, None]) @ noise.unit.mT)
        new = new._replace(covariance=jnp.where(seen[:, None, None], covariances, new.covariance))
        return as_dict(Regression(*(each[i] for each in new)).resized(len(old.bias)) for i, old in enumerate(system))

    def redundant_dimensions(self, params: Params, held: Mapping[str, np.ndarray]) -> int:
        """Count the affine maps of the state that keep the held entries, at generic values of the others."""
        if lacking := [bias for _, _, bias, _ in NAMES if bias not in params]:
            raise ValueError(f"params lacks {', '.join(map(repr, lacking))}.")
        rng, size = np.random.default_rng(0), self.num_states
        at = {name: np.where(mask, params[name], rng.normal(size=mask.shape)) for name, mask in held.items()}
        at |= {names[-1]: 0.5 * (at[names[-1]] + at[names[-1]].T) for names in NAMES}

        def moves(turn: np.ndarray, shift: np.ndarray) -> np.ndarray:
            """Return how the held entries change as z becomes z + turn @ z + shift."""
            found = {name: turn @ value for name, value in at.items() if not name.startswith("emission")}
            found |= {name: found[name] + found[name].T for name in ("initial_covariance", "dynamics_covariance")}
            found |= {"emission": -at["emission"] @ turn, "emission_bias": -at["emission"] @ shift}
            found["dynamics"] -= at["dynamics"] @ turn
            found["dynamics_bias"] += shift - at["dynamics"] @ shift
            found["initial_mean"] += shift
            return np.concatenate([move[held[name]] for name, move in found.items()])

        count = size * (size + 1)
        if not moves(np.eye(size), np.ones(size)).size:
            return count
        maps = np.eye(count).reshape(count, size + 1, size)
        return count - int(np.linalg.matrix_rank(np.stack([moves(each[:-1], each[-1]) for each in maps])))

    def collapsed(self, params: Params, summary: Array) -> Array:
        return (eliminate(params["emission_covariance"]).pivots < 2 * summary).any()


def _shrinkage(system: System, shortfalls: Array) -> Array:
    """Return a factor for the outcomes' noise, whose best pivots are these shares of those that can be resolved.

    A noise that is slight beside the states' has large directions that the data hardly see, and EM hardly moves. They
    would hold the small ones up. A factor keeps all resolved, and this one goes half the way to the best.
    """
    _, dynamics, emission = system
    from_states = ((emission.states @ dynamics.covariance) * emission.states).sum(1)
    slight = (jnp.diagonal(emission.covariance) < 0.01 * from_states).all()
    return jnp.where(slight, jnp.mean(shortfalls**2) ** 0.25, 1)


def _unexplained_shares(sample: Array) -> Array:
    """Return the share of each column's variance that the columns before it leave; one where rows are too few."""
    sample, complete = lax.stop_gradient(sample), ~jnp.isnan(sample).any(1)
    columns = jnp.where(complete[:, None], sample - sample[complete.argmax()][None], 0).T
    left, whole = jnp.diagonal(orthogonalize(columns)[0].coefficients) ** 2, (columns**2).sum(1)
    return jnp.where((whole > 0) & (complete.sum() > 128 + 2 * jnp.arange(len(columns))), left / whole, 1)


def _prepare(data: PyTree) -> PyTree:
    y, x = split_rows(data)
    return {"x": x, "y": y} if x.size else with_outcomes(data, y)


def _explain(data: PyTree) -> str | None:
    x = split_rows(data)[1]
    found = first_offence(x, ~np.isnan(x), "")
    return found and f"data['x'] has NaN in row {found.row}, column {found.column}, but only outcomes may be missing."
