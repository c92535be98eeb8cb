"""Pictures of a mixture over its data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from jaxem.engine import inference
from jaxem.engine.arguments import require_model
from jaxem.engine.shapes import take_params
from jaxem.families.gaussian import Gaussian
from jaxem.form import Params
from jaxem.latents.discrete import Discrete
from jaxem.model import Model
from jaxem.plot.canvas import INK, Column, as_columns, axes_or_new, colours, positions, with_legend

_MOST_POINTS, _MOST_BINS, _GRID = 5000, 60, 256


class _View(NamedTuple):
    """A mixture with its rows (N, D) that have weight, and each row's weight in each component, (N, K)."""

    model: Model
    params: Params
    values: np.ndarray
    names: list[str]
    masses: np.ndarray
    row_shape: tuple[int, ...]

    @property
    def family(self) -> Any:
        return getattr(self.model.form, "family", self.model.form)


def mixture(
    model: Model,
    params: Params,
    data: Any,
    *,
    columns: Sequence[Column] | None = None,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a mixture over its data, in one or two `columns`: by default the first two.

    One column gives a histogram with the densities. Two give the rows, coloured by their posterior, and an ellipse two
    standard deviations about each component: a Gaussian's own, and otherwise that of the rows that it takes.
    """
    view = _view(model, params, data, weights)
    chosen = positions(view.names, range(min(2, len(view.names))) if columns is None else columns)
    if len(chosen) not in (1, 2):
        raise ValueError(f"columns must name one or two columns, but it is {columns!r}. For more, use pairs.")
    ax = axes_or_new(ax)
    if len(chosen) == 2:
        _scatter(ax, view, chosen)
        ax.set(xlabel=view.names[chosen[0]], ylabel=view.names[chosen[1]])
    else:
        _histogram(ax, view, chosen[0])
        ax.set(xlabel=view.names[chosen[0]], ylabel="density")
    return with_legend(ax)


def pairs(
    model: Model,
    params: Params,
    data: Any,
    *,
    columns: Sequence[Column] | None = None,
    weights: Any = None,
    axes: np.ndarray | None = None,
) -> np.ndarray:
    """Draw `mixture` for each of C `columns` and each pair of them, on (C, C) axes. The default is the first five."""
    view = _view(model, params, data, weights)
    chosen = positions(view.names, range(min(5, len(view.names))) if columns is None else columns)
    count = len(chosen)
    if axes is None:
        size = (1 + 2 * count,) * 2
        axes = plt.subplots(count, count, figsize=size, sharex="col", squeeze=False, layout="constrained")[1]
    if np.shape(axes) != (count, count):
        raise ValueError(f"axes must have shape {(count, count)}, but has {np.shape(axes)}.")
    for (i, row), (j, column) in itertools.product(enumerate(chosen), repeat=2):
        if i == j:
            _histogram(axes[i][j], view, column)
            axes[i][j].set_yticks([])
        else:
            _scatter(axes[i][j], view, [column, row])
        axes[i][j].set(xlabel=view.names[column] * (i == count - 1), ylabel=view.names[row] * (j == 0))
    return axes


def _view(model: Model, params: Params, data: Any, weights: Any) -> _View:
    require_model(model)
    if not isinstance(model.latent, Discrete):
        raise ValueError("model must be a mixture: its latent must be Discrete.")
    values, names = as_columns(data)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    if weights.shape != (len(values),) or not (weights >= 0).all() or not weights.any():
        raise ValueError(f"weights must be {len(values)} numbers that are not negative, and not all zero.")
    masses = np.nan_to_num(np.asarray(inference.posterior(model, params, data), float)) * weights[:, None]
    return _View(model, take_params(model, params), values[weights > 0], names, masses[weights > 0], np.shape(data)[1:])


def _histogram(ax: Axes, view: _View, column: int) -> None:
    """Draw the densities where the model has them for one column, and otherwise split the bars by component."""
    seen = ~np.isnan(view.values[:, column])
    values, masses = view.values[seen, column], view.masses[seen]
    if not len(values):
        return
    grid, edges = np.linspace(values.min(), values.max(), _GRID), _bin_edges(values)
    if (values % 1 == 0).all() and not isinstance(view.family, Gaussian):
        # A family of counts has no density between whole numbers.
        grid = np.unique(grid.round().astype(int))
    palette = colours(masses.shape[1])
    if view.model.latent.hard or not (len(view.names) == 1 or isinstance(view.family, Gaussian)):
        ax.hist([values] * len(palette), edges, weights=masses, density=True, stacked=True, color=list(palette))
        return
    ax.hist(values, edges, weights=masses.sum(1), density=True, color="0.85")
    # The other columns are missing, and so integrated out.
    rows = np.where(np.arange(len(view.names)) == column, grid[:, None], np.nan) if len(view.names) > 1 else grid
    arguments = view.model, view.params, rows.reshape(-1, *view.row_shape)
    density, marker = np.exp(np.asarray(inference.log_likelihood(*arguments))), "." * (len(grid) <= _MOST_BINS)
    for z, shares in enumerate(np.nan_to_num(np.asarray(inference.posterior(*arguments))).T):
        ax.plot(grid, density * shares, color=palette[z], marker=marker, label=f"component {z}")
    ax.plot(grid, density, "--", color=INK, linewidth=1, marker=marker, label="mixture")


def _bin_edges(values: np.ndarray) -> list[float]:
    """Return bins that each span equally many of the values that rounded data can take, or bars would alternate."""
    distinct, count = np.unique(values), min(int(1.5 * len(values) ** 0.5) + 10, _MOST_BINS)
    unit = 1 if (distinct % 1 == 0).all() or len(distinct) == 1 else np.diff(distinct).min()
    span = distinct[-1] - distinct[0] + unit
    width = unit * np.ceil(span / unit / count)
    return (distinct[0] - unit / 2 + width * np.arange(np.ceil(span / width - 1e-3 * unit / width) + 1)).tolist()


def _scatter(ax: Axes, view: _View, columns: list[int]) -> None:
    seen = ~np.isnan(view.values[:, columns]).any(1) & view.masses.any(1)
    points, masses = view.values[:, columns][seen], view.masses[seen]
    shown = np.random.default_rng(0).permutation(len(points))[:_MOST_POINTS]
    palette = colours(masses.shape[1])
    mixed = masses[shown] @ palette / masses[shown].sum(1, keepdims=True)
    size = np.clip(4000 / (1 + len(shown)), 3, 12)
    ax.scatter(points[shown, 0], points[shown, 1], size, mixed.clip(0, 1), alpha=0.7, linewidths=0)
    for z, mean, covariance in _moments(view, columns, points, masses):
        variances, directions = np.linalg.eigh(covariance)
        height, width = 4 * np.sqrt(variances.clip(0))
        angle = np.degrees(np.arctan2(directions[1, 1], directions[0, 1]))
        ax.add_patch(Ellipse(tuple(mean), width, height, angle=angle, fill=False, color=palette[z], linewidth=1.5))
        ax.plot(*mean, "X", color=palette[z], markeredgecolor="white", markersize=8, label=f"component {z}")


def _moments(
    view: _View, columns: list[int], points: np.ndarray, masses: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the components that can be drawn, with their means and covariances in two columns."""
    if isinstance(view.family, Gaussian):
        normals = view.family.normals(view.params)
        for z, (mean, root) in enumerate(zip(np.asarray(normals.means), np.asarray(normals.roots, float), strict=True)):
            rows = (root if root.ndim == 2 else np.diag(root))[columns]
            yield z, mean[columns], rows @ rows.T
        return
    for z, weights in enumerate(masses.T):
        if weights.any():
            yield z, np.average(points, 0, weights), np.cov(points.T, aweights=weights, ddof=0)
