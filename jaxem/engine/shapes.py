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
from jaxem.trees import Path

Shape = tuple[int | str, ...]


def take_params(model: Model, params: Any) -> Params:
    """Take in parameters that come without data. They must have the shapes that the form declares, if it does."""
    require_model(model)
    given, declared = as_params(params, "params"), (model.form or Form()).shapes
    if declared is None:
        return given
    names = {path[0] for path in trees.by_path(given) if path}
    present = {size for name in declared.keys() & names for size in declared[name]}
    wanted: dict[Path, Shape] = {
        (name,): tuple(model.latent.num_values if size == "K" else size for size in shape)
        for name, shape in declared.items()
        if all(size in present for size in shape if str(size).endswith("?"))
    }
    return conform(given, wanted, "params")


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
        needed = str(pattern).replace("'", "").replace("?", "")
        beside = f" beside {' and '.join(sources)}" if sources else ""
        raise ValueError(f"{name} has shape {leaf.shape}, but it must have shape {needed}{beside}.")
    return leaf if leaf.shape == shape else leaf.reshape(shape)


def _lacks_only_ones(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    remaining = iter(shape)
    return math.prod(found) == math.prod(shape) and all(size in remaining for size in found)
