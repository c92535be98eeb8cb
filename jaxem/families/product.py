"""The product of families over different columns."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.constraints import Constraint
from jaxem.families.family import PRIOR_STRENGTH, Family, Offence, Partition, as_table
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, Summary
from jaxem.latents.discrete import LogJoint, Posterior
from jaxem.rows import Survey
from jaxem.trees import PyTree


class Part(NamedTuple):
    """A factor of a product: its name, its family, and its columns if the data is one table."""

    name: str
    family: Family
    columns: tuple[int, ...] | None

    @property
    def shapes(self) -> Shapes:
        """Those of its parameters, as the product calls them. Its sizes are its own, but for K."""

        def own(size: int | str) -> int | str:
            if size == "D" and self.columns is not None:
                return len(self.columns)
            return size if isinstance(size, int) or size == "K" else f"{self.name}.{size}"

        return self.named({name: tuple(map(own, shape)) for name, shape in (self.family.shapes or {}).items()})

    def data(self, data: PyTree) -> PyTree:
        """Return its share of one observation, or of many."""
        return data[self.name] if self.columns is None else data[..., np.array(self.columns)]

    def params(self, params: Params) -> Params:
        """Return its parameters under their own names, with the prior's strength."""
        shared = {name: value for name, value in params.items() if name == PRIOR_STRENGTH}
        return {name: params[f"{self.name}.{name}"] for name in self.names(params)} | shared

    def names(self, names: Iterable[str]) -> frozenset[str]:
        """Return those of the product's names that are its own, without the prefix."""
        return frozenset(name.partition(".")[2] for name in names if name.startswith(f"{self.name}."))

    def named(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Undo `params`."""
        return {f"{self.name}.{name}": value for name, value in own.items() if name != PRIOR_STRENGTH}

    def survey(self, survey: Survey) -> Survey:
        """Return what the survey says of its columns."""
        shares = {name: self.data(getattr(survey, name)) for name in ("means", "variances", "sample")}
        return dataclasses.replace(survey, **shares)


@dataclass(frozen=True, init=False)
class Product(Family):
    """Families for different columns, independent given z. A parameter is called `"<part>.<its own name>"`.

    For a dict of arrays, map each key to a family. For one table, map names to a family and its columns:

        Product({"size": Gaussian(), "visits": Poisson()})
        Product({"size": (Gaussian(), [0, 1]), "visits": (Poisson(), [2])})
    """

    parts: tuple[Part, ...]

    def __init__(self, parts: Mapping[str, Family | tuple[Family, int | Sequence[int]]]) -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise ValueError(f"Product takes a dict from names to families, but was given {parts!r}.")
        object.__setattr__(self, "parts", tuple(_as_part(name, entry) for name, entry in parts.items()))
        if len({part.columns is None for part in self.parts}) > 1:
            raise ValueError("Product needs columns for every part, for a table, or for none, for a dict of arrays.")
        if sorted(self._columns) != list(range(len(self._columns))):
            raise ValueError(f"Product must use each column from 0 up exactly once, but uses {sorted(self._columns)}.")

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return _merged(part.named(part.family.constraints) for part in self.parts)

    @property
    def shapes(self) -> Shapes | None:
        known = [part.shapes for part in self.parts if part.family.shapes is not None]
        return _merged(known) if len(known) == len(self.parts) else None

    @property
    def remainder(self) -> LogJoint | None:
        return self._remainder if any(part.family.remainder for part in self.parts) else None

    def outcomes(self, data: PyTree) -> PyTree:
        return data if self._columns else {part.name: part.family.outcomes(part.data(data)) for part in self.parts}

    def log_density(self, params: Params, x: PyTree, z: Array) -> Array:
        return _sum(part.family.log_density(part.params(params), part.data(x), z) for part in self.parts)

    def base(self, x: PyTree) -> Array | None:
        return _sum(part.family.base(part.data(x)) for part in self.parts)

    def prepare(self, data: PyTree) -> PyTree:
        if self._columns:
            table = as_table(data, "data")
            if table.shape[1] != len(self._columns):
                raise ValueError(f"data has {table.shape[1]} columns, but the product has {len(self._columns)}.")
            for part in self.parts:
                part.family.prepare(part.data(table[:1]))
            return table
        names = [part.name for part in self.parts]
        if not isinstance(data, Mapping) or set(data) != set(names):
            found = f"has the keys {list(data)}" if isinstance(data, Mapping) else "is not a dict"
            raise ValueError(f"data for this product must be a dict with the keys {names}, but it {found}.")
        return {part.name: part.family.prepare(part.data(data)) for part in self.parts}

    def offence(self, data: PyTree) -> Offence | None:
        for part in self.parts:
            found = part.family.offence(part.data(data))
            if found is not None and part.columns is None:
                return found._replace(path=(part.name, *found.path))
            if found is not None and part.columns is not None:
                return found._replace(column=part.columns[found.column])
        return None

    def sample(self, params: Params, key: Array, z: Array, given: PyTree) -> PyTree:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not set(given) <= {part.name for part in self.parts}:
            raise ValueError("given must be a dict from the names of a product's parts to their covariates.")
        return self._joined(
            part.family.sample(part.params(params), part_key, z, given.get(part.name))
            for part, part_key in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        )

    def fill(self, params: Params, x: PyTree, probabilities: Array, gaps: int) -> PyTree:
        return self._joined(
            part.family.fill(part.params(params), part.data(x), probabilities, gaps) for part in self.parts
        )

    def embed(self, data: PyTree, weights: Array) -> Array:
        return jnp.concatenate([part.family.embed(part.data(data), weights) for part in self.parts], axis=1)

    def anchored(self, data: PyTree, weights: Array, given: Params) -> tuple[Array, Array | None]:
        pairs = [part.family.anchored(part.data(data), weights, part.params(given)) for part in self.parts]
        placed = [(points, centres) for points, centres in pairs if centres is not None]
        if not placed:
            return self.embed(data, weights), None
        points, centres = zip(*placed, strict=True)
        return jnp.concatenate(points, axis=1), jnp.concatenate(centres, axis=1)

    def start(self, partition: Partition, given: Params, summary: Summary) -> dict[str, Array]:
        return _merged(
            part.named(part.family.start(partition._replace(data=part.data(partition.data)), part.params(given), own))
            for part, own in zip(self.parts, summary, strict=True)
        )

    def summarize(self, survey: Survey, num_values: int) -> Summary:
        return tuple(part.family.summarize(part.survey(survey), num_values) for part in self.parts)

    def origin(self, survey: Survey, held: frozenset[str]) -> PyTree:
        origins = [part.family.origin(part.survey(survey), part.names(held)) for part in self.parts]
        if all(origin is None for origin in origins):
            return None
        return self._joined(
            trees.zeros_like(part.data(survey.means)) if origin is None else origin
            for part, origin in zip(self.parts, origins, strict=True)
        )

    def translate(self, params: Params, shift: PyTree) -> Params:
        moved = (part.named(part.family.translate(part.params(params), part.data(shift))) for part in self.parts)
        return _merged([params, *moved])

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        settings = self._settings(setting)
        return self._combined([part.family.kernel(part.params(params), own) for part, own in settings])

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel | None:
        settings = self._settings(setting)
        fast = [part.family.fast_kernel(part.params(params), own) for part, own in settings]
        if not any(fast):
            return None
        return self._combined(
            [
                kernel or part.family.kernel(part.params(params), own)
                for kernel, (part, own) in zip(fast, settings, strict=True)
            ],
            fast=True,
        )

    def penalty(self, params: Params, summary: Summary) -> Array | None:
        return _sum(family.penalty(own, about) for family, own, about in self._each(params, summary))

    def log_prior(self, params: Params, summary: Summary) -> Array | float:
        return _sum(family.log_prior(own, about) for family, own, about in self._each(params, summary))

    def q(self, params: Params, stats: Statistics) -> Array | float:
        return _sum(family.q(own, sums) for family, own, sums in self._each(params, stats.values))

    def maximize(self, params: Params, stats: Statistics, summary: Summary, held: frozenset[str]) -> Params:
        return _merged(
            part.named(part.family.maximize(part.params(params), sums, about, part.names(held)))
            for part, sums, about in zip(self.parts, stats.values, summary, strict=True)
        )

    def collapsed(self, params: Params, summary: Summary) -> Array | bool:
        marks = (family.collapsed(own, about) for family, own, about in self._each(params, summary))
        return functools.reduce(operator.or_, marks)

    @property
    def _columns(self) -> list[int]:
        return [column for part in self.parts for column in part.columns or ()]

    def _remainder(self, params: Params, x: PyTree, z: Array) -> Array:
        rests = ((part, part.family.remainder) for part in self.parts)
        return _sum(rest(part.params(params), part.data(x), z) for part, rest in rests if rest is not None)

    def _each(self, params: Params, values: Sequence[Any]) -> list[tuple[Family, Params, Any]]:
        return [(part.family, part.params(params), value) for part, value in zip(self.parts, values, strict=True)]

    def _joined(self, pieces: Iterable[PyTree]) -> PyTree:
        """Undo `Part.data`."""
        if self._columns:
            return jnp.concatenate(list(pieces), axis=-1)[..., np.argsort(self._columns)]
        return {part.name: piece for part, piece in zip(self.parts, pieces, strict=True)}

    def _settings(self, setting: Setting) -> list[tuple[Part, Setting]]:
        """The first part carries the offsets."""
        return [
            (
                part,
                setting._replace(
                    offsets=jnp.zeros_like(setting.offsets) if i else setting.offsets,
                    gaps=setting.gaps if part.columns is None else min(setting.gaps, len(part.columns)),
                    previous=setting.previous and setting.previous.values[i],
                ),
            )
            for i, part in enumerate(self.parts)
        ]

    def _combined(self, kernels: list[Kernel], fast: bool = False) -> Kernel:
        def block(x: PyTree) -> tuple[Array, Callable[[Posterior], PyTree]]:
            blocks = [kernel.block(part.data(x)) for part, kernel in zip(self.parts, kernels, strict=True)]
            return _sum(scores for scores, _ in blocks), lambda posterior: [add(posterior) for _, add in blocks]

        def finish(sums: PyTree) -> tuple[Statistics, Array | bool]:
            stats, accurate = zip(*(kernel.finish(own) for kernel, own in zip(kernels, sums, strict=True)), strict=True)
            return Statistics(stats[0].counts, stats), functools.reduce(operator.and_, accurate)

        def cancellation(stats: Statistics) -> Array:
            sizes = zip((kernel.cancellation for kernel in kernels), stats.values, strict=True)
            return _sum(size(own) if callable(size) else size for size, own in sizes)

        # A fast kernel is judged before it runs, by what is known then.
        known = _sum(0.0 if callable(kernel.cancellation) else kernel.cancellation for kernel in kernels)
        return Kernel(block, finish, sum(kernel.width for kernel in kernels), known if fast else cancellation)


def _as_part(name: Any, entry: Any) -> Part:
    if not isinstance(name, str) or "." in name:
        raise ValueError(f"The name of a product's part must be a string without a dot, but it is {name!r}.")
    if isinstance(entry, Family):
        return Part(name, entry, None)
    if isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], Family):
        columns = np.atleast_1d(entry[1])
        if columns.ndim == 1 and columns.dtype.kind in "iu":
            return Part(name, entry[0], tuple(columns.tolist()))
    raise ValueError(f"Part {name!r} must be a family, or a family and its column numbers, but it is {entry!r}.")


def _sum(terms: Iterable[Any]) -> Any:
    """Add the terms that are not None, and return None if all are."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def _merged(dicts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for entries in dicts for name, value in entries.items()}
