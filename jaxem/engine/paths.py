"""The two paths of a model whose remainder has an expansion: setting the fast one up, and falling back from it.

The fast path answers with NaN wherever it cannot vouch for itself. An eager call then repeats the work on the general
path, which it compiles only now. A traced call must hold both.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxem.automatic import Expansion, expand
from jaxem.automatic.expanded import Expanded
from jaxem.engine.general import GeneralForm
from jaxem.engine.problem import Problem, summed_base
from jaxem.form import Params
from jaxem.model import Model
from jaxem.tracing import differentiated_as, shortcut
from jaxem.trees import PyTree

T = TypeVar("T")

# With fewer rows, the fast path saves less time than compiling a second path takes.
_LEAST_GUARDED_ROWS = 512


def expansion_of(problem: Problem, params: Params) -> Expansion | str:
    """Return the expansion of the problem's remainder, or a sentence that says why there is none."""
    latent = problem.model.latent
    if not problem.model.automatic:
        return "The model has automatic=False."
    if problem.form.remainder is None or latent.hard:
        return f"The fast path does not serve {'hard assignments' if latent.hard else type(latent).__name__}."
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), problem.survey.sample)
    return _find.eval_shape(problem.model, params, row, problem.rows.dtype).expansion


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Found:
    expansion: Expansion | str


@functools.partial(jax.jit, static_argnums=(0, 3))
def _find(model: Model, params: Params, row: PyTree, dtype: Any) -> _Found:
    """Never run, only traced: an expansion then lives exactly as long as JAX's other traces of the model."""
    remainder = (model.form or GeneralForm(model)).remainder
    assert remainder is not None
    params, row = jax.eval_shape(lambda: (params, row))
    return _Found(expand(remainder, params, row, dtype))


def with_expansion(problem: Problem, params: Params, *, fitting: bool) -> Problem:
    """Put a problem on the fast path, if there is one and it is worth having."""
    wanted = problem.is_large or (fitting and not (problem.guarded and _is_tiny(problem)))
    expansion = expansion_of(problem, params) if wanted and problem.form.remainder is not None else None
    if not isinstance(expansion, Expansion):
        return problem
    constant = summed_base(expansion.base, problem.rows) if fitting else 0.0
    expanded = Expanded(expansion, problem.model.latent.num_values, expansion.centres(problem.survey.sample), constant)
    return dataclasses.replace(problem, expanded=expanded, vetted=not fitting)


def guarded(problem: Problem) -> Problem:
    """Return the problem in a state whose answers need no second look."""
    return general(problem) if _is_tiny(problem) else dataclasses.replace(problem, guarded=True)


def general(problem: Problem) -> Problem:
    """Return the problem on the general path."""
    return dataclasses.replace(problem, expanded=None, guarded=False, vetted=False)


def fast(problem: Problem) -> Problem:
    """Return the problem on the fast path, if it has one, with no fallback."""
    return dataclasses.replace(problem, guarded=False)


def switched_off(problem: Problem) -> Problem:
    """Return the problem such that `with_expansion` leaves it on the general path."""
    return dataclasses.replace(problem, model=dataclasses.replace(problem.model, automatic=False))


def can_fail(problem: Problem) -> bool:
    """Tell whether the problem is on the fast path with no fallback."""
    return problem.expanded is not None and not problem.guarded


def on_best_path(
    problem: Problem,
    function: Callable[[Problem], T],
    is_sound: Callable[[T], Array],
    conform: Callable[[T, T], T] = lambda result, attempt: result,
) -> T:
    """Return `function` of the problem; if it is guarded, that of its fast path where sound, and else of the general.

    `conform` gives the general path's result the structure of the fast one's.
    """
    if problem.expanded is None or not problem.guarded:
        return function(problem)
    quickly = jax.jit(lambda: function(fast(problem)))
    attempt = quickly()
    safely = jax.jit(lambda: conform(function(general(problem)), attempt))
    sound = is_sound(lax.stop_gradient(attempt))
    # Differentiating a failed attempt would give NaN, even though nothing uses it.
    return differentiated_as(shortcut(sound, lambda: attempt, safely), shortcut(sound, quickly, safely))


def _is_tiny(problem: Problem) -> bool:
    return problem.rows.size < _LEAST_GUARDED_ROWS and not problem.is_large
