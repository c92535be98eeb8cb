"""Errors that name the cause, for data, parameters and functions that cannot be fitted."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxem import trees
from jaxem.constraints import Constraint
from jaxem.engine.problem import Problem
from jaxem.form import Params
from jaxem.latents.latent import scalar_from
from jaxem.model import Model, call_hook
from jaxem.parts import gather, leading, on_host, take
from jaxem.reduction import Block, block_size, sum_blocks
from jaxem.rows import Rows, Survey, as_matrix, outcomes
from jaxem.scale.sharded import everywhere

Probe = tuple[Array, dict[str, Array]]

# A fit holds about this many arrays of the parameters' size: iterates, statistics and quasi-Newton pairs.
_COPIES_OF_PARAMS = 24


def check_data(model: Model, rows: Rows, survey: Survey) -> None:
    """Refuse the weight or the entry that made the survey not finite."""
    total, moments = jax.device_get((survey.total, (survey.means, survey.variances)))
    if 0 < total < np.inf and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(moments)):
        return
    for words, lot in on_host(rows):
        with leading(words):
            _check_values(_in_order(lot))
    if total == 0:
        raise ValueError("weights are all zero, which leaves no rows to fit.")
    if model.form is not None:
        raise ValueError(f"data or weights are so large that squares overflow {rows.dtype}. Rescale them.")


def _check_values(rows: Rows) -> None:
    weights = np.asarray(rows.row_weights)
    for wrong, rule in ((~np.isfinite(weights), "be finite"), (weights < 0, "not be negative")):
        if wrong.any():
            raise ValueError(f"weights must {rule}, but {_place(rows, wrong.argmax())} has {weights[wrong.argmax()]}.")
    for path, leaf in trees.by_path(rows.data).items():
        infinite = np.isinf(np.asarray(leaf).reshape(rows.size, -1)) & (weights > 0)[:, None]
        if infinite.any():
            row, column = np.argwhere(infinite)[0]
            raise ValueError(
                f"{trees.name('data', path)} has an infinite value, or one too large for {rows.dtype}, "
                f"in {_place(rows, row)}, column {column}. Remove the row, or mark the entry as missing with NaN."
            )


def check_columns(rows: Rows, survey: Survey, *, need_start: bool) -> None:
    """Refuse a column whose variance a form could not hold, or from which no start can be made."""
    samples, variances = jax.device_get((survey.sample, survey.variances))
    parts = jax.tree.leaves(samples), jax.tree.leaves(variances)
    for path, sample, variance in zip(trees.by_path(rows.data), *parts, strict=True):
        name, sample = trees.name("data", path), sample.reshape(len(sample), -1)
        for column in np.flatnonzero(variance.ravel() < 1e8 * np.finfo(rows.dtype).tiny):
            values = sample[~np.isnan(sample[:, column]), column]
            if len(values) and values.max() > values.min():
                raise ValueError(
                    f"{name} column {column} is so small that its squares underflow {rows.dtype}. Rescale it."
                )
            if need_start and not len(values) and _is_never_seen(rows, path, int(column)):
                raise ValueError(f"{name} column {column} is missing in every row. Leave it out.")


def _is_never_seen(rows: Rows, path: trees.Path, column: int) -> bool:
    leaves = (np.asarray(trees.by_path(lot.data)[path]) for _, lot in on_host(rows))
    return all(np.isnan(leaf.reshape(len(leaf), -1)[:, column]).all() for leaf in leaves)


def check_windows(rows: Rows, survey: Survey, lags: int) -> None:
    """Refuse sequences in which no step is whole together with its lags, since a form learns from no other."""
    windows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(outcomes(survey.sample))]
    if np.isnan(np.hstack(windows)).any(1).all() and not _whole_windows(rows) > 0:
        raise ValueError(
            f"data has no sequence with {lags + 1} consecutive steps that lack no entry, which an autoregression of "
            f"order {lags} needs. Lower the order, use longer sequences, or drop the columns that are mostly missing."
        )


@jax.jit
def _whole_windows(rows: Rows) -> Array:
    def weight(block: Block) -> Array:
        return block.weights @ ~jnp.isnan(as_matrix(outcomes(block.rows.data), rows.dtype)).any(1)

    return sum_blocks(weight, rows, block_size(rows.size, rows.num_columns))


def check_size(shapes: Params, dtype: np.dtype, num_runs: int) -> None:
    """Refuse parameters too many for the device's memory."""
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
    needed = count * dtype.itemsize * (_COPIES_OF_PARAMS + num_runs)
    if needed > 1 << 30 and needed > (available := _memory()):
        raise ValueError(
            f"model has {count:,} parameters on this data, and a fit with restarts={num_runs} would need about "
            f"{needed / 1e9:,.0f} GB of the {available / 1e9:,.0f} GB there are. Use fewer components or "
            "columns, or a diagonal covariance."
        )


def _memory() -> float:
    statistics = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in statistics or not hasattr(os, "sysconf"):
        return statistics.get("bytes_limit", math.inf)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_value(leaf: Array | np.ndarray, constraint: Constraint, held: bool, name: str) -> None:
    """Refuse a parameter outside its constraint."""
    if leaf.ndim < constraint.event_ndim:
        raise ValueError(f"{name} has shape {leaf.shape}; its constraint needs {constraint.event_ndim} axes.")
    leaf = trees.values(leaf)
    if trees.is_traced(leaf):
        return
    value = np.asarray(leaf)
    invalid = np.isnan(value).any() or (not held and np.isinf(value).any())
    violation = "must be finite" if invalid else constraint.violation(value)
    if violation is not None:
        shown = np.array2string(value, precision=6, threshold=12, max_line_width=200).replace("\n", "")
        raise ValueError(f"{name} {violation}, but it is {shown}.")


def probe_hooks(problem: Problem, params: Params) -> Probe:
    """Call the user's functions on one row, while tracing, to see that they return scalars.

    The first result depends on whatever they close over, so it is a tracer if any of that is. The second is for
    `check_probe`.
    """
    remainder, log_prior = problem.form.remainder, problem.model.log_prior
    row, overrun, others = jax.tree.map(lambda leaf: leaf[0], problem.survey.sample), {}, []
    total = jnp.zeros(()) + problem.model.latent.probe(problem.subject, params, row)
    if remainder is not None:
        total += scalar_from("log_joint", remainder, params, row, jnp.zeros((), jnp.int32))
        if problem.model.init is None:
            overrun = overruns(lambda params, z: remainder(params, row, z), params, problem.model.latent.num_values)
    if log_prior is not None:
        total += scalar_from("log_prior", log_prior, params)
    if problem.is_enumerated and problem.model.statistics is not None and problem.model.maximize is not None:
        values = jnp.arange(problem.model.latent.num_values)
        stats = jax.vmap(problem.model.statistics, (None, None, 0))(params, row, values)
        stats = jax.tree.map(lambda leaf: leaf.astype(problem.rows.dtype), stats)
        others.append(call_hook(problem.model.maximize, params, stats, held=problem.space.touched_names))
    if problem.optimizer is not None:
        floats = jax.tree.map(lambda leaf: leaf.astype(problem.rows.dtype), params)
        update = optax.with_extra_args_support(problem.optimizer).update
        extras = {"value": jnp.zeros((), problem.rows.dtype), "grad": floats, "value_fn": optax.tree.sum}
        others.append(update(floats, problem.optimizer.init(floats), floats, **extras)[0])
    return total + optax.tree.sum(others), overrun


def check_probe(model: Model, probe: Probe) -> None:
    """Refuse what `probe_hooks` found."""
    check_overruns(model, probe[1])


def check_overruns(model: Model, found: dict[str, Array]) -> None:
    """Refuse a parameter that z indexes past its end, which JAX would silently clamp."""
    for name, overrun in trees.values(found).items():
        if not trees.is_traced(overrun) and overrun:
            raise ValueError(
                f"The latent has {model.latent.num_values} values, but the parameter {name!r} has the wrong "
                "shape: log_joint indexes it past the end of its first axis."
            )


def overruns(score: Callable[[Params, Array], Array], params: Params, num_values: int) -> dict[str, Array]:
    """Find the short leaves that the last z reads past the end of.

    The score then changes if such a leaf is lengthened with NaN, and not if with copies of its last entry.
    """
    leaves, structure = jax.tree.flatten(params)

    def scores(i: int, leaf: Array) -> Array:
        changed = jax.tree.unflatten(structure, [*leaves[:i], leaf, *leaves[i + 1 :]])
        return jax.vmap(score, (None, 0))(changed, jnp.array([0, num_values - 1])).reshape(2)

    found = {}
    for i, (path, leaf) in enumerate(trees.by_path(params).items()):
        if leaf.ndim and 0 < len(leaf) < num_values and jnp.issubdtype(leaf.dtype, jnp.floating):
            # Round starting values invite coincidences.
            leaf, widths = 0.83 * leaf + 0.01, [(0, num_values - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
            longer = jnp.pad(leaf, widths, mode="edge"), jnp.pad(leaf, widths, constant_values=jnp.nan)
            try:
                plain, copied, poisoned = (scores(i, each) for each in (leaf, *longer))
            except Exception:
                continue  # Its length matters to the function, or a drawn row is not what the function reads.
            found["/".join(path)] = jnp.isclose(plain, copied).all() & jnp.isnan(poisoned[1])
    return found


def explain(problem: Problem) -> None:
    """Let the model refuse observations outside its support."""
    if problem.model.explain is None:
        return
    for words, lot in on_host(problem.rows):
        rows = _in_order(lot)
        weights = np.asarray(rows.row_weights)
        if not weights.any():
            continue
        # Padding is left out. Other rows of no weight take another's place, so that the rest keep their numbers.
        weights = np.trim_zeros(weights, "b")
        source = np.where(weights > 0, np.arange(len(weights)), weights.argmax())
        message = problem.model.explain(jax.tree.map(lambda leaf: np.asarray(leaf)[source], rows.data))  # noqa: B023
        if message is not None:
            raise ValueError(words + message)


def refuse_start(problem: Problem, params: Params, evidence: Array) -> None:
    """Say why the objective is not finite at the start, given each row's or group's weighted log-likelihood there."""
    explain(problem)
    rows, values = problem.rows, np.asarray(everywhere(evidence))
    if not rows.is_streamed:
        _, rows = next(on_host(rows))
    grouped = rows.units is not None and rows.lanes is None
    if not grouped:
        rows = _in_order(dataclasses.replace(rows, extras=values))
        values = rows.extras
    bad = ~np.isfinite(values)
    if not bad.any():
        cause = "log_prior" if problem.model.log_prior is not None else "The sum of the log-likelihood"
        raise ValueError(f"{cause} is not finite at init. Start elsewhere, or rescale the data and weights.")
    row = int(np.argmax(bad))
    where = f"group {row}" if grouped else _place(rows, row)
    where += f" and {bad.sum() - 1} more" if bad.sum() > 1 and rows.lanes is None else ""
    hint = "".join(
        f" {trees.name('init', path)} has an entry on the boundary of its constraint."
        for (path, leaf), constraint in zip(trees.by_path(params).items(), problem.space.constraints, strict=True)
        if constraint.on_boundary(leaf).any()
    )
    if values[row] == -np.inf:
        raise ValueError(f"data is impossible under the start: init gives {where} probability zero.{hint}")
    if not grouped and trees.has_nan(gather(rows, np.array([row])).data):
        hint += " That row of data holds NaN, so log_joint must mask missing entries."
    if problem.model.latent.approximate:
        hint += (
            " It is also NaN where the posterior of z has no curved peak: check that z has a prior. For a peak at a "
            "kink or on the edge of the support, transform z or use MonteCarlo."
        )
    raise ValueError(f"log_joint is {values[row]} at init for data {where}: it must be finite or -inf.{hint}")


def _in_order(rows: Rows) -> Rows:
    """Take sequences out of their lanes and lay them end to end, on the host."""
    if rows.lanes is None or rows.units is None:
        return rows
    units, steps = jax.device_get((rows.units, rows.lanes.steps))
    real = np.flatnonzero(units.owners < len(units.weights) - 1)
    order = real[np.argsort(units.ranks[real])]
    lanes = dataclasses.replace(rows.lanes, steps=steps.reshape(-1, 1)[order])
    units = dataclasses.replace(units, owners=units.owners[order])
    return dataclasses.replace(take(rows, lambda leaf: np.asarray(leaf)[order]), lanes=lanes, units=units)  # type: ignore


def _place(rows: Rows, row: Any) -> str:
    if rows.lanes is None or rows.units is None:
        return f"row {row}" if rows.layout is None else rows.layout.place(row)
    return f"step {rows.lanes.steps[row, 0]} of sequence {rows.units.owners[row]}"
