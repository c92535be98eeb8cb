"""`fit`: check the arguments, choose the starts, and hand over to the eager or the traced loop."""

import dataclasses
import itertools
from collections.abc import Hashable
from numbers import Real
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from jaxem import trees
from jaxem.archive import FilePath
from jaxem.engine import derivatives, eager, paths, search
from jaxem.engine.arguments import as_key, require_count, typed_key
from jaxem.engine.ascent import OptimizerState
from jaxem.engine.checks import Probe, check_probe, probe_hooks
from jaxem.engine.compiling import compiled, in_background, is_new, is_transformed
from jaxem.engine.intake import resumed, take_in, with_optimizer
from jaxem.engine.maximization import adapted
from jaxem.engine.problem import Problem, summarized
from jaxem.engine.result import Callback, Result, Status, warn_of_bad_ending
from jaxem.engine.search import Search
from jaxem.engine.starts import first_starts, nth, with_later_starts
from jaxem.engine.steering import Settings
from jaxem.form import Params
from jaxem.model import Model
from jaxem.scale.entry import takes_any_data

# Two compilations at once take 170 MB more. Beyond so many entries, memory is dearer than a second.
_MUCH_DATA = 1 << 20
# The default history fills one page exactly, and need not be cut.
_PAGE = 1001


@takes_any_data
def fit(
    model: Model,
    data: Any,
    init: Params | Result | None = None,
    *,
    key: Array | int | None = None,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    groups: Any = None,
    fixed: Any = (),
    optimizer: optax.GradientTransformation | None = None,
    optimizer_steps: int = 10,
    max_steps: int = 1000,
    tol: float | Array | None = None,
    accelerate: bool = True,
    restarts: int = 1,
    devices: Any = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
) -> Result:
    """Maximize the likelihood, or the posterior density, by expectation-maximization.

    Args:
        model: what to fit; static under `jit`.
        data: an array or a pytree of arrays, with observations on axis 0; or a `Stream`.
        init: the start, used exactly as given. A model with a start of its own fills in what is left out. A
            `Result` continues that fit, with its optimizer state.
        key: the source of all randomness, or a seed. None is a fixed key.
        weights: one per row or sequence, or one per group. A weight of 2 equals a repeated row, and 0 a removed one.
        labels: the known values of z, one per row; -1 where unknown.
        lengths: those of sequences that are laid end to end, or padded into a batch.
        groups: a name for each row. Rows of one name share their z.
        fixed: names of parameters to hold, or a boolean pytree that marks single entries.
        optimizer: any optax optimizer, for the parameters with no closed form. The default needs no rate.
        optimizer_steps: how many updates `optimizer` makes in one M-step.
        max_steps: the most steps of a run, those spent on extrapolation included.
        tol: how near the maximum to stop, in standard deviations of one row's estimate. The default is 5e-5 in
            float32 and 1e-8 in float64. A literal 0 takes exactly `max_steps` textbook steps.
        accelerate: whether to extrapolate. False gives the textbook iterates.
        restarts: the number of runs. The first begins at `init`; the best sound one is returned.
        devices: how many devices to spread the rows over, or which. By default sharded data stays where it lies.
        callback: called with a `Progress` after every step. In an eager fit, returning True stops it.
        progress: whether to show a bar. By default an eager fit shows one after two seconds.
        checkpoint: a file in which an eager fit keeps its state. The same call, made again, goes on from there.

    Raises:
        ValueError: for bad input. Under a transformation, what only the values show becomes `Status.NOT_FINITE`.
    """
    require_count("max_steps", max_steps, least=0, most=10**9)
    require_count("restarts", restarts, least=1, most=10**6)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of one argument, but it is {callback!r}.")
    annotations = {"weights": weights, "labels": labels, "lengths": lengths, "groups": groups, "devices": devices}
    problem, given, complete, *_ = take_in(
        model, init, data, fixed=fixed, argument="init", num_runs=restarts, pad=True, **annotations
    )
    problem = with_optimizer(problem, optimizer, optimizer_steps)
    settings = _settings(problem, max_steps, tol, accelerate)
    seed = as_key(key)
    optimizer_state = init.optimizer_state if isinstance(init, Result) and optimizer is not None else None

    # History comes in whole pages, so that another max_steps does not compile an eager fit anew.
    capacity = (max_steps // _PAGE + 1) * _PAGE
    # Under an outer jit, even the survey of constant data is traced.
    traced = trees.is_traced((problem, given, seed))
    problem = dataclasses.replace(problem, guarded=traced)
    begin = compiled(_begin, 5, 6, 7, outermost=not traced, level=None if problem.is_large else 1)
    arguments = problem, settings, given, optimizer_state, seed, complete, restarts, capacity
    if not traced and is_new(*_traits(problem), settings.textbook, settings.accelerate, complete, restarts):
        _compile_together(begin, arguments)
    derived, state, probe = begin(*arguments)
    problem = derived.with_data_of(problem)
    check_probe(model, probe)
    if trees.is_traced((problem, state, probe, settings, seed)):
        if checkpoint is not None:
            raise ValueError("checkpoint needs an eager fit: a file cannot be written under jit, vmap or grad.")
        history = state.history[: max_steps + 1]
        state = state._replace(history=history, best=state.best._replace(history=history))
        result = derivatives.run(paths.guarded(problem), settings, state, seed, callback)
    else:
        result = eager.run(problem, settings, state, seed, callback, progress, checkpoint)
        expected = Status.MAX_STEPS if settings.textbook or max_steps == 0 else Status.CONVERGED
        warn_of_bad_ending(result, expected=expected, components=model.form is not None)
    return result


def _settings(problem: Problem, max_steps: int, tol: Any, accelerate: bool) -> Settings:
    dtype = problem.rows.dtype
    if tol is None:
        tol = problem.model.latent.default_tolerance(dtype)
    textbook = False
    if not trees.is_traced(tol):
        if not isinstance(tol, Real | Array | np.ndarray) or getattr(tol, "shape", None) or not float(tol) >= 0:
            raise ValueError(f"tol must be a number that is not negative, but it is {tol!r}.")
        textbook, tol = float(tol) == 0, dtype.type(tol)
    return Settings(int(max_steps), tol, textbook, bool(accelerate) and not textbook)


def _traits(problem: Problem) -> tuple[Hashable, ...]:
    """Return most of what decides a problem's programs."""
    rows = problem.rows
    shape = jax.tree.structure(problem), rows.size, rows.num_columns, rows.dtype, rows.gaps
    return problem.model, problem.space.held, problem.optimizer, *shape


def _compile_together(begin: Any, arguments: tuple[Any, ...]) -> None:
    """Let XLA work on each program of an eager fit while Python traces the next."""
    problem, settings = arguments[:2]
    if (
        problem.rows.size * problem.rows.num_columns > _MUCH_DATA
        or jax.config.values["jax_disable_jit"]
        or is_transformed()
    ):
        return
    # Shapes do not say where a result will lie, and a program for the wrong place would be compiled in vain.
    placed = (isinstance(leaf, Array) and leaf.committed for leaf in jax.tree.leaves(arguments))
    if problem.rows.layout is not None or any(placed):
        return
    beginning = begin.trace(*arguments)
    derived, state, _ = beginning.out_info
    with in_background() as start:
        for traced in itertools.chain([beginning], eager.trace(derived.with_data_of(problem), settings, state)):
            start(traced)


def _begin(
    problem: Problem,
    settings: Settings,
    given: Params,
    optimizer_state: OptimizerState | None,
    key: Array,
    complete: bool,
    restarts: int,
    capacity: int,
) -> tuple[Problem, Search, Probe]:
    problem = summarized(dataclasses.replace(problem, key=typed_key(key)))
    starts = first_starts(problem, given, complete, typed_key(key), restarts)
    first = nth(starts, 0)
    probe, problem = probe_hooks(problem, first), adapted(problem, first)
    starts = with_later_starts(problem, starts, given, typed_key(key), restarts)
    state = search.begin(problem, settings, starts, resumed(problem, first, optimizer_state), capacity)
    # A compiled function would copy the data in order to return it.
    return paths.with_expansion(problem, first, fitting=True).with_data_of(None), state, probe
