"""Whether a closed form maximizes Q. One that only raises it is right too, if it stops only at a maximum."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.analysis.checking.report import Finding
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import expect
from jaxem.engine.maximization import closed_form, plan
from jaxem.engine.problem import Problem
from jaxem.engine.surrogate import q_gain_and_gradient, squared_scores
from jaxem.form import Params
from jaxem.latents.exact import Exact

# In standard deviations of one row's estimate, as `tol` is.
_NEAR = 2e-3
_FEWEST_STEPS, _MOST_STEPS = 3, 200


class _Step(NamedTuple):
    """A step of the closed form alone.

    Attributes:
        loss: by how much it lowered Q per unit of weight, beyond rounding.
        gaps: for each leaf, the farthest that an entry ends from the maximum of Q given the others.
        length: the farthest that an entry moved.
    """

    params: Params
    loss: Array
    gaps: Array
    length: Array


def check_closed_form(problem: Problem, params: Params) -> Iterator[Finding]:
    """Follow the closed form for some steps. It may take the model's `log_prior` into account, or ignore it."""
    plain = dataclasses.replace(problem, model=dataclasses.replace(problem.model, log_prior=None))
    _, replaced, ascended = plan(plain, params)
    # Where held entries may be ignored, the engine takes the closed form only as the start of an ascent.
    if not any(replaced) or any(a and b for a, b in zip(replaced, ascended, strict=True)):
        return
    finding = _follow(plain, params)
    if finding is not None and problem.model.log_prior is not None:
        other = _follow(problem, params)
        finding = other if other is None or not other.fault else finding
    # Partial steps are by design in a form, and for an exact E-step, whose Q is the likelihood itself.
    expected = problem.model.form is not None or isinstance(problem.model.latent, Exact)
    if finding is not None and (finding.fault or not expected):
        yield finding


def _follow(problem: Problem, start: Params) -> Finding | None:
    params, first_ratio, partial = start, None, ""
    for count in range(1, _MOST_STEPS + 1):
        step = jax.device_get(compiled(_step, outermost=True)(problem, params))
        if broken := _names(params, [not np.isfinite(leaf).all() for leaf in jax.tree.leaves(step.params)]):
            # Later on, a component may have collapsed through no fault of the formulas.
            return (
                Finding("maximize", f"maximize returns values that are not finite for {broken}.")
                if count == 1
                else None
            )
        if count == 1 and (violation := _violation(problem, step.params)):
            return Finding("maximize", f"maximize leaves the constraints: {violation}.")
        gap, short = np.nan_to_num(step.gaps).max(), _names(params, step.gaps > max(_NEAR, 0.1 * step.gaps.max()))
        if step.loss > 0:
            symptom = f"maximize lowers Q by {step.loss:.3g} a row, in step {count} from params"
            return _blame(problem, params, step, symptom + f"; it is wrong for {short}" * bool(short))
        ratio = gap / max(step.length, 1e-30)
        if gap > _NEAR:
            first_ratio, partial = first_ratio or ratio, short
            # A partial step shrinks with the way that is left. A wrong one comes to rest short of the maximum.
            limit = 100 if count < _MOST_STEPS else 4 * first_ratio
            # For an exact E-step, the way that is left is that of the whole fit, which may be slow.
            if ratio > (1e4 if isinstance(problem.model.latent, Exact) else limit):
                symptom = f"maximize does not maximize Q: it comes to rest where Q still rises along {short}"
                return _blame(problem, params, step, symptom)
        elif count >= _FEWEST_STEPS:
            break
        params = step.params
    message = f"maximize raises Q, but one call does not maximize it along {partial}. The fit may take more steps."
    return Finding("maximize", message, fault=False) if partial else None


def _step(problem: Problem, params: Params) -> _Step:
    expectation = expect(problem, params)
    updated, replaced, _ = closed_form(problem, params, expectation)
    gain, gradient = q_gain_and_gradient(problem, params, expectation, updated)
    chart = Chart(problem.space, updated, problem.rows.dtype, replaced)
    uphill = chart.pull_back(chart.origin, gradient)
    gradient = jnp.abs(uphill)
    information = squared_scores(problem, params, updated, lambda g: chart.pull_back(chart.origin, g), expectation)
    # Near a boundary the squared scores vanish faster than the curvature does.
    units = jnp.sqrt(jnp.maximum(information, jnp.where(chart.inward != 0, gradient, gradient**2)))
    if isinstance(problem.model.latent, Exact):
        # With no z to vary them, the scores of a lone row of counts vanish at the maximum. The curvature does not.
        def slope(position: Array) -> Array:
            return chart.pull_back(
                position, q_gain_and_gradient(problem, params, expectation, chart.params(position))[1]
            )

        direction = jnp.where(units > 0, uphill / units / units, 0)
        curvature = -direction @ jax.jvp(slope, (chart.origin,), (direction,))[1]
        units *= jnp.sqrt(jnp.fmax(curvature / (direction @ uphill), 1))
    gaps = jnp.where(units > 0, gradient / units, 0)
    # Rounding one entry tilts Q along the others as well.
    rounding = 8 * jnp.nanmax(chart.resolution * units)
    noise = 8 * expectation.noise / problem.survey.total + 10 * problem.eps + rounding**2
    return _Step(
        params=updated,
        loss=-gain - noise,
        gaps=jnp.stack([leaf.max(initial=0) for leaf in jax.tree.leaves(chart.as_tree(gaps))]) - rounding,
        length=jnp.nanmax(jnp.abs(chart.locate(params) - chart.origin) * units),
    )


def _names(params: Params, marks: list[bool] | Array) -> str:
    return ", ".join(
        trees.name("params", path) for path, mark in zip(trees.by_path(params), marks, strict=True) if mark
    )


def _violation(problem: Problem, params: Params) -> str | None:
    for (path, leaf), constraint in zip(trees.by_path(params).items(), problem.space.constraints, strict=True):
        if violation := constraint.violation(leaf):
            return f"{trees.name('params', path)} {violation}"
    return None


def _blame(problem: Problem, params: Params, step: _Step, symptom: str) -> Finding:
    if problem.is_enumerated and problem.model.statistics is not None and not _sufficient(problem, params, step):
        cause = "statistics disagree with log_joint, which depends on the data in a way that they do not capture."
        return Finding("statistics", f"{cause} As a result, {symptom}.")
    return Finding("maximize", f"{symptom}. Check its formulas, and that statistics are what they take them to be.")


def _sufficient(problem: Problem, params: Params, step: _Step) -> bool:
    """Tell whether the change in `log_joint` is linear in the statistics, for each z, over a sample of rows.

    The leaves in doubt are changed, since a wrong closed form may leave them in place.
    """
    model, x = problem.model, problem.survey.sample
    chart = Chart(problem.space, params, problem.rows.dtype, list(step.gaps > _NEAR))
    sizes = jnp.where(chart.inward != 0, 1, jnp.abs(chart.origin) + jnp.abs(chart.locate(step.params) - chart.origin))
    moved = chart.params(chart.origin + 0.2 * sizes * jnp.cos(jnp.arange(sizes.size, dtype=sizes.dtype)))
    assert model.statistics is not None
    params = jax.tree.map(jnp.asarray, params)
    before, after = (np.asarray(problem.enumerated.tabulate_all(model.log_joint, at, x)) for at in (params, moved))
    leaves = jax.tree.leaves(problem.enumerated.tabulate_all(model.statistics, params, x))
    table = np.concatenate([np.reshape(leaf, (*before.shape, -1)) for leaf in leaves], axis=2, dtype=np.float64)
    for old, new, features in zip(before, after, table, strict=True):
        usable = np.isfinite(old) & np.isfinite(new) & np.isfinite(features).all(1)
        if usable.any():
            change, features = (each - each.mean(0) for each in ((new[usable] - old[usable]), features[usable]))
            features /= np.maximum(features.std(0), np.finfo(float).tiny)
            residuals = change - features @ np.linalg.lstsq(features, change)[0]
            if residuals.std() > 1e-3 * change.std() + 100 * problem.eps * np.abs(old[usable]).max():
                return False
    return True
