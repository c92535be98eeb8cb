"""The names and the shapes that a model's parameters must have."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxem import trees
from jaxem.arrays import as_array
from jaxem.engine.arguments import as_params, require_model
from jaxem.form import Form, Params
from jaxem.model import Model
from jaxem.trees import Path, PyTree

Shape = tuple[int | str, ...]


def take_params(model: Model, params: Any) -> Params:
    """Take in parameters that come without data. They must have the shapes that the form declares, if it does."""
    require_model(model)
    given = as_params(params, "params")
    if not (wanted := _declared(model, given)):
        return given
    if getattr(model.init, "__self__", None) != model.form:
        # With another start than its form's, a model may have parameters that the form does not know.
        wanted |= {path: shape for path, shape in shapes_of(given).items() if path and path[:1] not in wanted}
    return conform(given, wanted, "params")


def flat_as_given(model: Model, params: Any, data: PyTree) -> PyTree:
    """Drop the axis of a single column from the outcomes whose parameters were all given without it."""
    given = as_params(params, "params")
    wanted = _declared(model, given)

    def is_flat(part: Path) -> bool:
        sized = [name for (name,), shape in wanted.items() if ".".join((*part, "D")) in shape]
        return bool(sized) and all(as_array(given[name], name).ndim < len(wanted[name,]) for name in sized)

    leaves, structure = jax.tree.flatten(data)
    for part, place in (outcome_places(model.form, data) if wanted else {}).items():
        if leaves[place].shape[1:] == (1,) and is_flat(part):
            leaves[place] = leaves[place][:, 0]
    return jax.tree.unflatten(structure, leaves)


def outcome_places(form: Form | None, data: PyTree) -> dict[Path, int]:
    """Return where each array of outcomes is among the leaves of the data."""
    leaves, structure = jax.tree.flatten(data)
    return trees.by_path((form or Form()).outcomes(jax.tree.unflatten(structure, range(len(leaves)))))


def _declared(model: Model, given: Params) -> dict[Path, Shape]:
    """Return the shapes of the form's parameters, without the optional ones that are not `given`."""
    names = {path[0] for path in trees.by_path(given) if path}
    return {
        (name.removesuffix("?"),): tuple(model.latent.num_values if size == "K" else size for size in shape)
        for name, shape in ((model.form or Form()).shapes or {}).items()
        if not name.endswith("?") or name[:-1] in names
    }


def shapes_of(params: Params) -> dict[Path, Shape]:
    """Return the shapes of these parameters, for `conform`."""
    return {path: leaf.shape for path, leaf in trees.by_path(params).items()}


def conform(given: Params, wanted: Mapping[Path, Shape], argument: str, *, partial: bool = False) -> Params:
    """Return the parameters in the shapes `wanted`. Axes of length one may be left out, and if `partial`, whole leaves.

    A named size is set by the first of the wanted leaves that has it.
    """
    if isinstance(given, dict):
        # A tuple of numbers, or a list of matrices, stands for one array.
        arrays = [name for name in given if (name,) in wanted]
        given = given | {name: as_array(given[name], trees.name(argument, (name,))) for name in arrays}
    named, known = trees.by_path(given), ["/".join(path) for path in wanted]
    if () in named and () not in wanted:
        raise ValueError(f"{argument} must be a dict with keys from {known}.")
    if unknown := ["/".join(path) for path in named if path not in wanted]:
        raise ValueError(
            f"{argument} names an unknown parameter, {unknown[0]!r}. The parameters are {', '.join(map(repr, known))}."
        )
    if not partial and (missing := [repr("/".join(path)) for path in wanted if path not in named]):
        raise ValueError(f"{argument} lacks {', '.join(sorted(missing))}.")
    sizes: dict[str, tuple[int, str]] = {}
    for path in (path for path in wanted if path in named):
        named[path] = _reshaped(named[path], wanted[path], trees.name(argument, path), sizes)
    return jax.tree.unflatten(jax.tree.structure(given), named.values())


def _reshaped(leaf: Any, pattern: Shape, name: str, sizes: dict[str, tuple[int, str]]) -> Any:
    """Check one leaf. `sizes` holds each named size with the leaf that set it, and gains those that this one sets."""
    sources = sorted({sizes[size][1] for size in pattern if size in sizes})
    pattern = tuple(sizes[size][0] if size in sizes else size for size in pattern)
    axes = pattern if len(pattern) == leaf.ndim else tuple(size for size in pattern if size != 1)
    found = dict(zip(axes, leaf.shape, strict=True)) if len(axes) == leaf.ndim else {}
    sizes |= {size: (found.get(size, 1), name) for size in pattern if isinstance(size, str)}
    shape = tuple(sizes[size][0] if isinstance(size, str) else size for size in pattern)
    if not _lacks_only_ones(leaf.shape, shape):
        needed = str(pattern).replace("'", "")
        beside = f" beside {' and '.join(sources)}" if sources else ""
        raise ValueError(f"{name} has shape {leaf.shape}, but it must have shape {needed}{beside}.")
    return leaf if leaf.shape == shape else leaf.reshape(shape)


def _lacks_only_ones(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    remaining = iter(shape)
    return math.prod(found) == math.prod(shape) and all(size in remaining for size in found)
