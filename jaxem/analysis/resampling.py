"""The bootstrap. A resample is only another set of weights, so many are fitted at once on the same data."""

import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.engine.arguments import as_key, require_count, typed_key
from jaxem.engine.fit import fit
from jaxem.engine.intake import Intake, take_in
from jaxem.engine.result import FitWarning, Result, Status
from jaxem.form import Params
from jaxem.model import Model


def bootstrap(
    model: Model,
    params: Params,
    data: Any,
    num_resamples: int = 200,
    *,
    key: Array | int | None = None,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
    **fit_args: Any,
) -> Result:
    """Refit to resamples of the rows, or of whole sequences or groups. Return the results stacked on axis 0.

    Every fit starts at `params`, so components keep their labels. Weights are counts, and a resample has their
    total. If they average one or less, they are sampling weights: each row is drawn with its weight attached.
    """
    require_count("num_resamples", num_resamples, least=1, most=10**6)
    annotations = {"labels": labels, "lengths": lengths, "groups": groups}
    taken = take_in(model, params, data, fixed=fixed, num_runs=num_resamples, weights=weights, **annotations)
    rows, seed = taken.problem.rows, typed_key(as_key(key))
    if trees.is_traced((taken.problem, seed)):
        raise ValueError("bootstrap draws its resamples on the host, so data and key cannot be traced.")
    own = _unit_weights(taken, weights, groups)
    if groups is not None and len(own) == len(groups):
        # With one row in each, `fit` would take weights for groups as those of rows within them.
        annotations["groups"] = None
    generator = np.random.default_rng(np.asarray(jax.random.key_data(seed)))

    def refit(weights: Any) -> Result:
        return fit(model, data, taken.params, key=seed, weights=weights, fixed=fixed, **annotations, **fit_args)

    size = _batch_size(taken, num_resamples)
    batches = [
        jax.device_get(jax.vmap(refit)(_resample(generator, own, size).astype(rows.dtype)))
        for _ in range(0, num_resamples, size)
    ]
    results = jax.tree.map(lambda *parts: np.concatenate(parts)[:num_resamples], *batches)
    expected = Status.MAX_STEPS if fit_args.get("tol") == 0 else Status.CONVERGED
    if unsound := np.count_nonzero((results.status != expected) | results.collapsed.any(1)):
        warnings.warn(
            f"{unsound} of {num_resamples} resamples did not converge, or collapsed. See status and collapsed.",
            FitWarning,
            stacklevel=2,
        )
    return jax.device_put(results)


def _unit_weights(taken: Intake, weights: Any, groups: Any) -> np.ndarray:
    """Return the weight of each row, sequence or group."""
    rows, kind = taken.problem.rows, "row"
    if taken.packing is not None:
        count, kind = len(taken.packing.extent.lengths), "sequence"
    elif groups is not None and rows.units is not None:
        tally = rows.layout and rows.layout.tally
        count, kind = tally.groups if tally else len(rows.units.weights), "group"
        if weights is not None and np.shape(weights) == np.shape(groups):
            raise ValueError(f"weights must have one entry for each of the {count} groups, which are resampled whole.")
    else:
        count = rows.size
    own = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if np.count_nonzero(own) < 2:
        raise ValueError(f"data has only one {kind}, so every resample would be the same. Use standard_errors.")
    return own


def _resample(generator: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Return the weights of `count` resamples."""
    present, total = weights > 0, weights.sum()
    # Rounding must not decide whether weights that average one are counts.
    copies = weights if total > 1.001 * present.sum() else present
    draws = round(copies.sum())
    worth = weights / np.where(present, copies, 1) * copies.sum() / draws
    return worth * generator.multinomial(draws, copies / copies.sum(), count)


def _batch_size(taken: Intake, num_resamples: int) -> int:
    """Return how many to fit at once: few enough for memory, and as many in every batch so that one program serves."""
    rows = taken.problem.rows
    held = rows.size * (rows.num_columns + taken.problem.model.latent.num_values)
    held += 32 * sum(leaf.size for leaf in jax.tree.leaves(taken.params))
    most = min(max((1 << 22) // held, 1), 50)
    return -(-num_resamples // -(-num_resamples // most))
