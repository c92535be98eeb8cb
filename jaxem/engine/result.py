"""What a fit returns."""

import enum
import html
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.form import Params


class Status(enum.IntEnum):
    """How a fit ended."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    DECREASED = 3
    NOT_FINITE = 4
    STOPPED = 5


_ADVICE = {
    Status.MAX_STEPS: "it reached max_steps before converging. Raise max_steps, or pass the result as init to go on.",
    Status.STALLED: "no step makes progress, yet this is not a maximum. Check the optimizer and its learning rate, "
    "and that log_joint is smooth and bounded, or try another start.",
    Status.DECREASED: "a step lowered the objective by more than rounding. Check that maximize raises Q.",
    Status.NOT_FINITE: "a step gave parameters, an objective or a gradient that is not finite. Look for a missing "
    "constraint, a component that collapsed onto a few rows, or NaN that log_joint does not mask. Inside a scan or a "
    "cond of your own, mask it before the arithmetic.",
}

_FLAGS = {
    "emptied": "got no data and kept their last parameters. Use fewer components or another start.",
    "collapsed": "collapsed and rest on a floor: their rows are too few, repeated, collinear or separable. "
    "Use fewer components, a prior, or for a Gaussian covariance='diag'.",
    "duplicated": "are identical to another. The data support fewer components.",
}


class FitWarning(UserWarning):
    """An eager fit ended badly."""


class Progress(NamedTuple):
    """What a callback is told after each step."""

    step: int
    objective: float
    params: Params


Callback = Callable[[Progress], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Result:
    """The outcome of `fit`, a pytree.

    Attributes:
        params: the fitted parameters; after a failure, the last good ones.
        log_likelihood: the weighted total at `params`, all constants included.
        objective: what was maximized: that total with the log prior and the variance floor's penalty.
        history: (max_steps + 1,) the objective after each step; entry 0 is the start's, and NaN follows the end.
        num_steps: the steps taken, those spent on extrapolation included.
        status: a `Status`, as an integer array.
        emptied: (K,) the components that got no data.
        collapsed: (K,) the components that rest on a floor.
        duplicated: (K,) the components that the data cannot tell from another.
        fast_path: whether the steps ran on sufficient statistics, and not on the general path.
        approximate: whether the E-step has an error of its own, so that the log-likelihood is approximate too.
        optimizer_state: that of the user's optimizer, for continuing the fit.
        monte_carlo_error: after a random E-step, the standard error that the draws leave in `params`; else None.
    """

    params: Params
    log_likelihood: Array
    objective: Array
    history: Array
    num_steps: Array
    status: Array
    emptied: Array
    collapsed: Array
    duplicated: Array
    fast_path: Array
    approximate: Array
    optimizer_state: Any = None
    monte_carlo_error: Params = None

    @property
    def converged(self) -> Array:
        """Whether the fit ended near a local maximum."""
        return self.status == np.int32(Status.CONVERGED)

    @property
    def _is_one_fit(self) -> bool:
        known = isinstance(self.status, Array | np.ndarray | np.generic) and not trees.is_traced(self)
        return known and not self.status.ndim

    def __repr__(self) -> str:
        if not self._is_one_fit:
            return f"Result(status={self.status!r}, log_likelihood={self.log_likelihood!r}, params={self.params!r})"
        lines = [
            f"{Status(int(self.status)).name} after {int(self.num_steps)} steps",
            f"log-likelihood  {float(self.log_likelihood):.7g}" + " (approximate)" * bool(self.approximate),
            f"objective       {float(self.objective):.7g}",
        ]
        lines += [f"{flag:<15} components {which}" for flag, which in _flagged(self).items()]
        for path, leaf in trees.by_path(self.params).items():
            label = f"{'/'.join(path) or 'params':<15} "
            if np.size(leaf) > 24:
                lines.append(f"{label}{leaf.dtype}{list(leaf.shape)}")
            else:
                text = np.array2string(np.asarray(leaf), precision=4, prefix=label)
                lines.append(label + text.replace("\n\n", "\n"))
        return "\n".join(lines)

    def _repr_html_(self) -> str | None:
        """Return the table that a notebook shows, with advice on a bad ending."""
        if not self._is_one_fit:
            return None
        status = Status(int(self.status))
        texts = {
            "status": f"{status.name} after {int(self.num_steps)} steps"
            + f": {_ADVICE.get(status)}" * (status in _ADVICE),
            "log-likelihood": f"{float(self.log_likelihood):.7g}" + " (approximate)" * bool(self.approximate),
            "objective": f"{float(self.objective):.7g}",
            **{flag: f"components {which}" for flag, which in _flagged(self).items()},
        }
        rows = [(name, html.escape(text)) for name, text in texts.items()]
        for path, leaf in trees.by_path(self.params).items():
            values = np.array2string(np.asarray(leaf), precision=4, threshold=400).replace("\n\n", "\n")
            cell = f'<pre style="margin: 0; background: none">{values}</pre>'
            if np.size(leaf) > 24:
                cell = f"<details><summary>{leaf.dtype}{list(leaf.shape)}</summary>{cell}</details>"
            rows.append((html.escape("/".join(path) or "params"), cell))
        style = 'style="text-align: left; vertical-align: top"'
        body = "".join(f"<tr><th {style}>{name}</th><td {style}>{cell}</td></tr>" for name, cell in rows)
        return f"<table>{body}</table>"


def _flagged(result: Result) -> dict[str, list[int]]:
    found = {flag: np.flatnonzero(np.asarray(getattr(result, flag))).tolist() for flag in _FLAGS}
    return {flag: which for flag, which in found.items() if which}


def warn_of_bad_ending(result: Result, *, expected: Status, components: bool) -> None:
    """Warn unless the fit ended as `expected`. Flags count only if the values of z are `components` of a mixture."""
    status = Status(int(result.status))
    causes = []
    if status != expected and status in _ADVICE:
        causes.append(f"The fit ended with {status.name} after {int(result.num_steps)} steps: {_ADVICE[status]}")
    if components or causes:
        causes += [f"Components {which} {_FLAGS[flag]}" for flag, which in _flagged(result).items()]
    if causes:
        warnings.warn(" ".join(causes), FitWarning, stacklevel=4)
