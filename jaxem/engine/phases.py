"""Which steps of a fit by a rule climb the likelihood in place of Q.

All do once EM has slowed down. Before that, only a step that places the parameters which z can make up for, such as
the mean of a mixed model. EM would leave them far off and widen the prior of z to match, until its covariance is
singular to rounding and no step can leave.
"""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from jaxem.engine.acceleration import SLOW_GAIN
from jaxem.engine.coordinates import Leash
from jaxem.engine.expectation import Expectation
from jaxem.engine.problem import Problem
from jaxem.form import Params
from jaxem.latents.drift import Drift, drift_of, shifts
from jaxem.latents.marginal import Marginal, once_near
from jaxem.latents.quadrature import Quadrature
from jaxem.latents.real import Real

# A placing that gains less for each unit has shown that z belongs where it is.
_LEAST_GAIN = 1e-2
# Unlike Q, the likelihood lets a variance fall until its slope is rounding, before the others have found their place.
_LONGEST_FALL = 2.0
# A slope of less than so many times its rounding, for each unit, leads no nearer to a boundary.
_GRAIN = 2.0


class Phase(NamedTuple):
    """Whether EM has slowed down, whether this step is a placing, and whether one has been in vain."""

    near: Array
    placing: Array
    in_vain: Array


def start() -> Phase:
    """Return the phase before the first step."""
    return Phase(*[jnp.array(False)] * 3)


def on_the_likelihood(problem: Problem, params: Params) -> Problem:
    """Let the M-step of a rule climb the likelihood, unless Q is far cheaper or the user says how to raise it."""
    model, latent = problem.model, problem.model.latent
    if not isinstance(latent, Quadrature) or model.maximize or model.form or problem.optimizer:
        return problem
    if latent.grid_for(problem.subject, params) is not None:
        return problem
    marginal = Marginal(latent.num_points, latent.shape, latent.log_latent)
    return dataclasses.replace(problem, model=dataclasses.replace(model, latent=marginal))


def enter(
    problem: Problem, phase: Phase, params: Params, expectation: Expectation, gain: Array, leaping: Array
) -> tuple[Problem, Expectation, Phase]:
    """Set up the M-step that follows an E-step with this gain."""
    if not isinstance(problem.model.latent, Marginal):
        return problem, expectation, phase
    drift, total = expectation.stats.values, problem.survey.total
    movers = _movers(problem, params, drift)
    adrift = drift.is_far & jnp.stack(movers).any() & ~leaping
    in_vain = phase.in_vain | (phase.placing & adrift & (gain < _LEAST_GAIN * drift.weight))
    placing, near = adrift & ~in_vain, phase.near | (~phase.placing & (gain < SLOW_GAIN * total))
    leash = Leash(
        resting=tuple(placing & ~mover for mover in movers),
        fall=jnp.where(near, _LONGEST_FALL, jnp.inf),
        grain=jnp.where(near, _GRAIN * drift.weight / total, 0),
    )
    return (
        dataclasses.replace(problem, space=dataclasses.replace(problem.space, leash=leash)),
        expectation._replace(belief=once_near(expectation.belief, near | placing)),
        Phase(near, placing, in_vain),
    )


def is_frozen(problem: Problem, params: Params, expectation: Expectation) -> Array | bool:
    """Tell whether a fit that keeps to EM stands still only because its steps are lost in rounding."""
    latent = problem.model.latent
    if not isinstance(latent, Quadrature) or isinstance(latent, Marginal) or expectation.belief.cloud is None:
        return False
    drift = drift_of(problem.rows, expectation.belief.cloud)
    return drift.is_frozen & jnp.stack(_movers(problem, params, drift)).any()


def _movers(problem: Problem, params: Params, drift: Drift) -> list[Array]:
    marks = shifts(
        cast(Real, problem.model.latent), problem.model.log_joint, params, problem.sample(8).rows.data, drift
    )
    return [mark & (not held) for mark, held in zip(marks, problem.space.held, strict=True)]
