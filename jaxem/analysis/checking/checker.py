"""`check_model`: the checks in an order in which each can rely on those before it."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxem import trees
from jaxem.analysis.checking.closed_forms import check_closed_form
from jaxem.analysis.checking.forms import check_form, check_system
from jaxem.analysis.checking.ranges import check_ranges
from jaxem.analysis.checking.report import Finding, Report
from jaxem.analysis.curvature import Landscape
from jaxem.engine import checks, inference
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import expect
from jaxem.engine.intake import Intake, take_in
from jaxem.engine.maximization import plan
from jaxem.engine.problem import Problem
from jaxem.engine.surrogate import q_gradient
from jaxem.form import Params
from jaxem.model import Model


def check_model(
    model: Model,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
) -> Report:
    """Test a model at `params`, a start or a fit, and explain what is wrong with it.

    The report is true if the model is sound. Arguments that `fit` would refuse raise `ValueError` here too.
    """
    annotations = {"weights": weights, "labels": labels, "lengths": lengths, "groups": groups}
    taken = take_in(model, params, data, fixed=fixed, num_runs=1, **annotations)
    if trees.is_traced((taken.problem, taken.params)):
        raise ValueError("check_model needs the values of params and data, so it cannot run under a transformation.")
    found = list(_check(taken))
    if all(each.kind != "definition" for each in found) and (
        why := inference.obstacle(model, params, data, **annotations)
    ):
        found.append(Finding("speed", f"steps take the general path. {why}", fault=False))
    return Report(tuple(each for each in found if each.fault), tuple(each for each in found if not each.fault))


def _check(taken: Intake) -> Iterator[Finding]:
    try:
        landscape = Landscape(taken.problem, taken.params)
        problem, params = landscape.problem, landscape.params
        closed = plan(problem, params).replaced
        objective, gradient = compiled(_slope, outermost=True)(problem, params)
        if not np.isfinite(objective):
            checks.refuse_start(problem, taken.params, inference.row_evidence(problem, taken.params))
    except ValueError as error:
        yield Finding("definition", str(error))
        return
    yield from check_ranges(taken.problem, taken.params, closed)
    yield from check_form(problem, params)
    yield from check_system(problem, params)
    if names := [
        trees.name("params", path) for path, leaf in trees.by_path(gradient).items() if not np.isfinite(leaf).all()
    ]:
        yield Finding(
            "gradient",
            f"the gradient of log_joint is NaN or infinite for {', '.join(names)}, though its value is finite. "
            "jnp.where does not hide a NaN in the branch that it drops, and sqrt, norm and log have no derivative "
            "at 0. Make their inputs safe before the arithmetic.",
        )
    yield from check_closed_form(problem, params)


def _slope(problem: Problem, params: Params) -> tuple[jax.Array, Params]:
    expectation, chart = expect(problem, params), Chart(problem.space, params, problem.rows.dtype)
    gradient = chart.pull_back(chart.origin, q_gradient(problem, params, expectation))
    return expectation.objective, chart.as_tree(gradient)
