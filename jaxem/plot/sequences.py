"""Pictures of one sequence with its hidden states."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxem.engine import inference
from jaxem.engine.arguments import require_model
from jaxem.form import Form, Params
from jaxem.latents.discrete import Enumerated
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.plot.canvas import INK, Column, as_columns, axes_or_new, colours, positions, with_legend


def states(model: Model, params: Params, data: Any, *, ax: Axes | None = None) -> Axes:
    """Draw one sequence over its smoothed states. A state's share of the height is its probability."""
    values, names, posterior = _one_sequence(model, params, data, discrete=True)
    ax, edges, shares = axes_or_new(ax, wide=True), np.arange(len(values) + 1) - 0.5, np.asarray(posterior)
    levels = np.pad(shares.cumsum(1), ((0, 1), (1, 0)))
    for z, colour in enumerate(colours(shares.shape[1])):
        style = {"color": colour, "alpha": 0.35, "linewidth": 0, "label": f"state {z}"}
        ax.fill_between(edges, levels[:, z], levels[:, z + 1], step="post", transform=ax.get_xaxis_transform(), **style)
    # Drawing in the axes' own coordinates has stretched the limits of the data.
    ax.ignore_existing_data_limits = True
    ax.plot(values, color=INK, linewidth=0.8)
    ax.set(xlabel="step", ylabel=names[0] * (len(names) == 1), xlim=edges[[0, -1]])
    return with_legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=shares.shape[1], frameon=False)


def path(
    model: Model, params: Params, data: Any, *, state: int = 0, column: Column | None = None, ax: Axes | None = None
) -> Axes:
    """Draw one entry of a sequence's smoothed real state, with a band of two standard deviations.

    A `column` of the data is drawn behind it, which helps where the state is in that column's units.
    """
    values, names, posterior = _one_sequence(model, params, data, discrete=False)
    means, covariances = map(np.asarray, posterior)
    if not isinstance(state, int | np.integer) or not 0 <= state < means.shape[1]:
        raise ValueError(f"state must be an integer from 0 to {means.shape[1] - 1}, but it is {state!r}.")
    shown = positions(names, [] if column is None else [column])
    ax, mean, reach = axes_or_new(ax, wide=True), means[:, state], 2 * np.sqrt(covariances[:, state, state].clip(0))
    for j in shown:
        ax.plot(values[:, j], ".", color=INK, markersize=3, label=names[j])
    colour = ax.plot(mean, label="smoothed")[0].get_color()
    ax.fill_between(np.arange(len(mean)), mean - reach, mean + reach, color=colour, alpha=0.25, linewidth=0)
    ax.set(xlabel="step", ylabel=f"state {state}")
    return with_legend(ax)


def _one_sequence(model: Model, params: Params, data: Any, *, discrete: bool) -> tuple[np.ndarray, list[str], Any]:
    require_model(model)
    if not isinstance(model.latent, Sequential) or isinstance(model.latent, Enumerated) != discrete:
        raise ValueError("model must be a " + ("hidden Markov model." if discrete else "state space model."))
    posterior = inference.posterior(model, params, data)
    if isinstance(posterior, list) or np.ndim(posterior if discrete else posterior.mean) != 2:
        raise ValueError("data must be one sequence, not a list or a batch. Draw them one at a time.")
    return *_side_by_side((model.form or Form()).outcomes(data)), posterior


def _side_by_side(outcomes: Any) -> tuple[np.ndarray, list[str]]:
    """Return `as_columns`, also of a dict, whose keys lead the names."""
    if not isinstance(outcomes, Mapping):
        return as_columns(outcomes)
    tables = {key: _side_by_side(part) for key, part in outcomes.items()}
    names = [f"{key} {name}" if len(own) > 1 else str(key) for key, (_, own) in tables.items() for name in own]
    return np.hstack([values for values, _ in tables.values()]), names
