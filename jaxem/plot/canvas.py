"""What the pictures share: axes, colours, and the columns of the data."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from jaxem.arrays import as_array

INK = "0.15"
_MOST_IN_LEGEND = 10

Column = int | str


def axes_or_new(ax: Axes | None, *, wide: bool = False) -> Axes:
    """Return the axes, or those of a new figure."""
    if ax is not None and not isinstance(ax, Axes):
        raise ValueError(f"ax must be matplotlib axes, but it is a {type(ax).__name__}.")
    return ax or plt.subplots(figsize=(9, 3) if wide else (6, 4), layout="constrained")[1]


def with_legend(ax: Axes, **placement: Any) -> Axes:
    """Add a legend, if it has a few entries."""
    if 0 < len(ax.get_legend_handles_labels()[0]) <= _MOST_IN_LEGEND:
        ax.legend(fontsize="small", **placement)
    return ax


def colours(count: int) -> np.ndarray:
    """Return a colour for each value of z, (K, 3), from the style's cycle."""
    return to_rgba_array([f"C{z}" for z in range(count)])[:, :3]


def as_columns(data: Any) -> tuple[np.ndarray, list[str]]:
    """Return the data as a matrix, and the names of its columns."""
    if isinstance(data, dict):
        raise ValueError("data must be one array or DataFrame to be drawn, but it is a dict.")
    values = np.asarray(as_array(data, "data"), float)
    values = values.reshape(len(values), -1)
    unnamed = [f"column {j}" for j in range(values.shape[1])]
    names = unnamed if len(unnamed) > 1 else [getattr(data, "name", None) or "x"]
    return values, list(map(str, getattr(data, "columns", names)))


def positions(names: list[str], columns: Iterable[Column] | Column) -> list[int]:
    """Find columns by name or by number."""
    found = []
    for column in [columns] if isinstance(columns, int | np.integer | str) else columns:
        if column not in names and not (isinstance(column, int | np.integer) and -len(names) <= column < len(names)):
            raise ValueError(f"data has no column {column!r}: its columns are {names}.")
        found.append(names.index(column) if isinstance(column, str) else int(column) % len(names))
    return found
