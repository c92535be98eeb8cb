"""Missing constraints: values that the model allows, but at which `log_joint` is undefined or no density."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxem import trees
from jaxem.analysis.checking.report import Finding
from jaxem.constraints import Constraint, ordered, positive, positive_definite, simplex
from jaxem.engine.inference import total_evidence
from jaxem.engine.problem import Problem
from jaxem.form import Params

# Steps of a free coordinate. Along so many orders of magnitude, a true likelihood levels off or falls.
_STRIDES = np.array([0.0, 4.0, 8.0, 12.0])


def check_ranges(problem: Problem, params: Params, closed: tuple[bool, ...]) -> Iterator[Finding]:
    """Move one leaf at a time. For a leaf with a `closed` form, the fit does not need the constraint."""
    space, (leaves, structure) = problem.space, jax.tree.flatten(params)
    for i, (path, leaf) in enumerate(trees.by_path(params).items()):
        if space.held[i] or space.constraints[i] not in (Constraint(), positive) or not leaf.size:
            continue

        def likelihood(value: np.ndarray, i: int = i) -> float:
            mask = space.masks[i]
            value = value if mask is None else np.where(mask, leaves[i], value)
            moved = [*leaves[:i], value.astype(leaves[i].dtype), *leaves[i + 1 :]]
            return float(total_evidence(problem, jax.tree.unflatten(structure, moved)) / problem.survey.total)

        value, declared = np.asarray(leaf), space.constraints[i] == positive
        symptom = _symptom(likelihood, value, declared)
        if symptom is not None:
            message = (
                f"{trees.name('params', path)} needs a constraint, probably {_guess(likelihood, value)}: {symptom}."
            )
            excuse = " Its closed form keeps it in range, but standard errors and parameter counts need to know."
            yield Finding("constraint", message + excuse * closed[i], fault=not closed[i])


def _symptom(likelihood: Callable[[np.ndarray], float], value: np.ndarray, is_positive: bool) -> str | None:
    if not is_positive and np.isnan(likelihood(-value)):
        return "the log-likelihood is NaN when its sign is flipped"
    if _undefined_above_one(likelihood, value):
        return "the log-likelihood is NaN when it exceeds 1"
    paths = {"scaled up": [value * np.exp(stride) for stride in _STRIDES]}
    if not is_positive:
        paths["raised"] = [value + stride for stride in _STRIDES]
    for verb, path in paths.items():
        with np.errstate(invalid="ignore"):
            gains = np.diff([likelihood(each) for each in path])
        if np.isfinite(gains).all() and gains.min() > 1e-2 and _stays_steady(gains):
            return f"the log-likelihood grows without bound as it is {verb}, so probabilities do not sum to 1"
    return None


def _stays_steady(gains: np.ndarray) -> bool:
    return bool(np.ptp(gains) < 0.01 * gains.max())


def _undefined_above_one(likelihood: Callable[[np.ndarray], float], value: np.ndarray) -> bool:
    return bool(((value >= 0) & (value <= 1)).all() and np.isnan(likelihood(value + 1)))


def _guess(likelihood: Callable[[np.ndarray], float], value: np.ndarray) -> str:
    """Name the narrowest constraint that the value meets and the likelihood bears out."""
    if _undefined_above_one(likelihood, value):
        return "unit_interval"
    if value.ndim and value.shape[-1] > 1 and simplex.violation(value) is None:
        # A scale that happens to sum to one does not raise the likelihood as weights do.
        gains = np.diff([likelihood(value * np.exp(stride)) for stride in _STRIDES[:3]])
        if gains.min() > 0 and _stays_steady(gains):
            return "simplex"
    if value.ndim > 1 and value.shape[-1] > 1 and positive_definite.violation(value) is None:
        return "positive_definite"
    if value.ndim and ordered.violation(value) is None and np.isnan(likelihood(value[..., ::-1])):
        return "ordered"
    return "positive" if (value > 0).all() else "an interval, or a softmax inside log_joint"
