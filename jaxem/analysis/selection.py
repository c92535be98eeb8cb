"""Choosing among models by an information criterion."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxem.analysis.criteria import check_criterion, score
from jaxem.engine.fit import fit
from jaxem.engine.result import FitWarning, Result, Status, warn_of_bad_ending
from jaxem.model import Model

_SOUND, _FLAWED, _FAILED, _REFUSED = range(4)
_RANKS = {Status.STALLED: _FLAWED, Status.DECREASED: _FAILED, Status.NOT_FINITE: _FAILED}


class Candidate(NamedTuple):
    """One model's outcome. If `fit` refused the model, `result` is None and `remark` says why."""

    model: Model
    result: Result | None
    score: float
    num_parameters: int
    rank: int
    remark: str


@dataclass(frozen=True, repr=False)
class Selection:
    """The outcome of `select`. It prints as a table.

    Attributes:
        model, result: the winner and its fit.
        best: its index, or its key.
        scores: lower is better; infinite for a fit that was out of the running. An array, or a dict like the models.
        candidates: every model's outcome, by index or key.
    """

    criterion: str
    model: Model
    result: Result
    best: Any
    scores: Any
    candidates: Mapping[Any, Candidate]

    def __repr__(self) -> str:
        table = [["model", "parameters", "log-likelihood", self.criterion.upper(), "difference"]]
        remarks = [""]
        for name, (_, result, value, count, _, remark) in self.candidates.items():
            figures = [""] * 4
            if result is not None:
                difference = value - self.candidates[self.best].score
                figures = [str(count), *(f"{float(x):.2f}" for x in (result.log_likelihood, value, difference))]
            table.append([str(name), *figures])
            remarks.append(", ".join(filter(None, ["best" if name == self.best else "", remark])))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join([*map(str.rjust, row, widths), end]) for row, end in zip(table, remarks, strict=True))
        return "\n".join(line.rstrip() for line in lines)


def select(
    models: Iterable[Model] | Mapping[Any, Model], data: Any, criterion: str = "bic", **fit_args: Any
) -> Selection:
    """Fit each model, and return the one with the lowest "aic", "bic" or "icl". A tie goes to the earlier.

    A fit that collapsed, stalled or failed wins only if none is sound, and then with a warning. `fit_args` go to
    every `fit`. For a dict of models, `init` may be a dict with the same keys; for a list, a list of starts.
    """
    if not isinstance(models, Iterable):
        raise ValueError(f"models must be a list or a dict of models, but it is a {type(models).__name__}.")
    named = dict(models) if isinstance(models, Mapping) else dict(enumerate(models))
    if not named:
        raise ValueError("models is empty: there is nothing to select from.")
    for model in named.values():
        check_criterion(criterion, model)
    starts = _starts(named, fit_args.pop("init", None))
    candidates = {name: _try(model, data, starts[name], criterion, fit_args) for name, model in named.items()}
    best = min(candidates, key=lambda name: (candidates[name].rank, candidates[name].score))
    winner = candidates[best]
    if winner.result is None:
        raise ValueError(winner.remark)
    if refused := [
        f"Model {name!r} was left out: {each.remark}" for name, each in candidates.items() if not each.result
    ]:
        warnings.warn(" ".join(refused), FitWarning, stacklevel=2)
    expected = Status.MAX_STEPS if fit_args.get("tol") == 0 else Status.CONVERGED
    warn_of_bad_ending(winner.result, expected=expected, components=winner.model.form is not None)
    values = [each.score if each.rank == winner.rank else math.inf for each in candidates.values()]
    scores = dict(zip(named, values, strict=True)) if isinstance(models, Mapping) else np.array(values)
    return Selection(criterion, winner.model, winner.result, best, scores, candidates)


def _starts(models: Mapping[Any, Model], init: Any) -> Mapping[Any, Any]:
    if isinstance(init, list) and all(isinstance(each, Mapping | Result | None) for each in init):
        if len(init) != len(models):
            raise ValueError(f"init must have one start for each of the {len(models)} models, but has {len(init)}.")
        return dict(zip(models, init, strict=True))
    return init if isinstance(init, Mapping) and init.keys() == models.keys() else dict.fromkeys(models, init)


def _try(model: Model, data: Any, init: Any, criterion: str, fit_args: dict[str, Any]) -> Candidate:
    try:
        with warnings.catch_warnings():
            # The table tells of these.
            warnings.simplefilter("ignore", FitWarning)
            result = fit(model, data, init, **fit_args)
    except ValueError as error:
        return Candidate(model, None, math.inf, 0, _REFUSED, str(error))
    annotations = {name: fit_args.get(name) for name in ("weights", "labels", "lengths", "groups")}
    value, count = score(criterion, model, result, data, fit_args.get("fixed", ()), annotations)
    status = Status(int(result.status))
    remarks = [flag for flag in ("collapsed", "emptied", "duplicated") if np.any(getattr(result, flag))]
    rank = max(_RANKS.get(status, _SOUND), _FLAWED if "collapsed" in remarks else _SOUND)
    if status != Status.CONVERGED:
        remarks.append(status.name)
    return Candidate(model, result, float(value), count, rank if np.isfinite(value) else _FAILED, ", ".join(remarks))
