"""Pictures of how fits went."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxem.analysis.selection import Selection
from jaxem.engine.result import Result
from jaxem.plot.canvas import INK, axes_or_new, with_legend


def convergence(result: Result | Mapping[str, Result], *, ax: Axes | None = None) -> Axes:
    """Draw the objective after each step, for one fit or for a dict of them."""
    fits = result if isinstance(result, Mapping) else {None: result}
    if not all(isinstance(each, Result) and np.ndim(each.history) == 1 for each in fits.values()):
        raise ValueError("result must be what one call of fit returned, or a dict of such.")
    ax = axes_or_new(ax)
    for name, each in fits.items():
        history = np.asarray(each.history)[: int(each.num_steps) + 1]
        ax.plot(history, marker="." if len(history) <= 100 else "", label=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="objective")
    return with_legend(ax)


def selection(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Draw each model's criterion and ring the best. A cross marks a fit that was out of the running."""
    if not isinstance(selection, Selection):
        raise ValueError(f"selection must be what select returned, but it is a {type(selection).__name__}.")
    ax, names, best = axes_or_new(ax), list(selection.candidates), selection.candidates[selection.best]
    scores = np.array([each.score for each in selection.candidates.values()])
    sound = np.array([each.rank == best.rank for each in selection.candidates.values()])
    ax.plot(np.where(sound, scores, np.nan), "o-")
    if not sound.all():
        ax.plot(np.where(sound, np.nan, scores), "x", color="0.5", label="out of the running")
    ax.plot(names.index(selection.best), best.score, "o", color=INK, fillstyle="none", markersize=14, label="best")
    labels = list(map(str, names))
    ax.set_xticks(range(len(names)), labels, rotation=90 * (sum(map(len, labels)) > 50))
    ax.set(xlabel="model", ylabel=f"{selection.criterion.upper()} (lower is better)")
    return with_legend(ax)
