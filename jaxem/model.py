"""What a model is."""

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
from jax import Array

from jaxem import trees
from jaxem.constraints import Constraint
from jaxem.form import Form, Params
from jaxem.latents.exact import Exact
from jaxem.latents.latent import Latent, LogJoint
from jaxem.trees import Path, PyTree


@dataclass(frozen=True, eq=False)
class Model:
    """A latent variable model. It holds structure only, and compares by value (functions by identity).

    Attributes:
        log_joint: `(params, x, z)` to log p(x, z | params), for one observation and one latent value.
        latent: the kind of z, which decides the E-step.
        constraints: a prefix of the parameters' tree with members of `jaxem.constraints` as leaves.
        fixed: names of parameters that every fit holds, or a prefix of their tree with boolean leaves.
        log_prior: `(params)` to a scalar that joins the objective, for MAP estimates.
        init: `(key, data)` to a start, from a bounded sample of the rows. It is also passed those of `weights`,
            `labels`, `given` (the user's partial start), `summary`, the latent's `digest` and `gaps` (0 if nothing is
            missing) that it names; for sequences also `stretches`, the steps around each row.
        sample: `(params, key)` to one `(x, z)`. If it names `given`, it is passed one row of covariates.
            For a chain it is `(params, key, z)` to x, and may also name `past`, the outcomes of the last lags.
        statistics: `(params, x, z)` to the sufficient statistics of one complete observation.
        maximize: `(params, stats)` to the parameters that have a closed form. `stats` are the expected sums, one
            for each z on a new leading axis. If it names `held`, it is passed the names of the held parameters.
        form: the fast form of `log_joint`, which also declares what derives from the data. It takes the place
            of `statistics` and `maximize`.
        prepare: `(data)` to the data in the shape that `log_joint` takes; it refuses other shapes.
        explain: `(data)` to a message if some observation is outside the model's support, else None. It is called
            with NumPy arrays, only once a likelihood has come out not finite.
        by_group: the model to use in its place when rows share their z, if `log_joint` holds a term that must then
            count once a group.
        automatic: whether to look for the fast form of what `form` leaves out, which is all of a user's `log_joint`.
    """

    log_joint: LogJoint
    latent: Latent
    _: KW_ONLY
    constraints: PyTree = None
    fixed: Any = ()
    log_prior: Callable[[Params], Array] | None = None
    init: Callable[..., Params] | None = None
    sample: Callable[..., Any] | None = None
    statistics: Callable[[Params, Any, Array], PyTree] | None = None
    maximize: Callable[..., Params] | None = None
    form: Form | None = None
    prepare: Callable[[PyTree], PyTree] | None = None
    explain: Callable[[PyTree], str | None] | None = None
    by_group: "Model | None" = None
    automatic: bool = True

    def __post_init__(self) -> None:
        if not callable(self.log_joint):
            raise ValueError(f"log_joint must be a function of (params, x, z), but it is {self.log_joint!r}.")
        if not isinstance(self.latent, Latent):
            raise ValueError(f"latent must be a latent such as jaxem.Discrete(3), but it is {self.latent!r}.")
        if not isinstance(self.automatic, bool):
            raise ValueError(f"automatic must be True or False, but it is {self.automatic!r}.")
        if (self.statistics is None) != (self.maximize is None) and not isinstance(self.latent, Exact):
            raise ValueError("statistics and maximize make a closed form together: give both or neither.")
        if self.form is not None and self.maximize is not None:
            raise ValueError("form has its own M-step: give either form, or statistics and maximize.")
        for path, constraint in trees.by_path(self.constraints).items():
            if not isinstance(constraint, Constraint):
                raise ValueError(
                    f"{trees.name('constraints', path)} must come from jaxem.constraints, but it is {constraint!r}."
                )

    @functools.cached_property
    def _identity(self) -> Hashable:
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        values["constraints"] = frozenset(trees.by_path(self.constraints).items())
        values["fixed"] = frozenset(
            (path, np.shape(mask), np.asarray(mask).tobytes()) for path, mask in held_by_path(self.fixed).items()
        )
        return tuple(map(_comparable, values.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _comparable(value: Any) -> Hashable:
    # Python compares the owners of two methods by identity, but equal forms are interchangeable.
    if inspect.ismethod(value) and isinstance(value.__self__, Form):
        return value.__self__, value.__func__
    return value if isinstance(value, Hashable) else id(value)


def held_by_path(fixed: Any) -> dict[Path, Any]:
    """Read `fixed`, a name, several names or a boolean tree, as masks keyed by the path that they hold."""
    names = [fixed] if isinstance(fixed, str) else fixed
    if isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names):
        return {(name,): True for name in names}
    return trees.by_path(fixed, is_leaf=trees.is_numbers)


def accepts(hook: Callable[..., Any], keyword: str) -> bool:
    """Tell whether a hook names an optional argument."""
    return keyword in inspect.signature(hook).parameters


def call_hook(hook: Callable[..., Any], *args: Any, **optional: Any) -> Any:
    """Call a hook with those of the optional arguments that it names."""
    return hook(*args, **{keyword: value for keyword, value in optional.items() if accepts(hook, keyword)})
