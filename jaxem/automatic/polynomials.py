"""Arrays of sparse polynomials in the data, with coefficients that depend on the parameters.

Which monomials occur is known while tracing, so that part is NumPy. The coefficients are nodes of the graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.automatic.graph import Node, Obstacle, derived

ABSENT, ONE = -1, 0
PLAIN, CENTRED = -1, -2
_MOST_TERMS = 1 << 22
_MOST_MONOMIALS = 1 << 16
_MOST_MASKED = 1 << 10


class Atom(NamedTuple):
    """An entry of a value of the data: `PLAIN`, `CENTRED`, or a gate that is open where the entry equals `kind`."""

    entry: int
    kind: int


class Polynomial(NamedTuple):
    """For each entry of an array, T numbers of monomials and their coefficients: both are (..., T)."""

    terms: np.ndarray
    coefficients: Node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms.shape[:-1]

    def rearranged(self, function: Callable[[Any, Any], Any]) -> "Polynomial":
        """Move the terms by a function of an array and its module, NumPy or JAX's."""
        return Polynomial(function(self.terms, np), derived(lambda values: function(values, jnp), self.coefficients))

    def broadcast(self, shape: tuple[int, ...]) -> "Polynomial":
        """Return it in a larger shape."""
        full = (*shape, self.terms.shape[-1])
        _check_size(full)
        return self if shape == self.shape else self.rearranged(lambda array, xp: xp.broadcast_to(array, full))

    def mapped(self, function: Callable[..., Array], *operands: Node) -> "Polynomial":
        """Apply a function to the coefficients and to operands that have one value for each entry."""

        def apply(values: Array, *operands: Array) -> Array:
            return function(values, *(jnp.broadcast_to(each, self.shape)[..., None] for each in operands))

        return Polynomial(self.terms, derived(apply, self.coefficients, *operands))


class Monomials:
    """Numbers the products of atoms."""

    def __init__(self) -> None:
        self.atoms: list[tuple[Atom, ...]] = [()]
        self._numbers: dict[tuple[Atom, ...], int] = {(): ONE}

    def number(self, atoms: Sequence[Atom]) -> int:
        """Return the number of a product. A gate counts once, and two that exclude each other leave nothing."""
        gates = {atom for atom in atoms if atom.kind >= 0}
        if len({gate.entry for gate in gates}) < len(gates):
            return ABSENT
        key = tuple(sorted([*gates, *(atom for atom in atoms if atom.kind < 0)]))
        if key not in self._numbers:
            self._numbers[key] = len(self.atoms)
            self.atoms.append(key)
        return self._numbers[key]

    def of_atoms(self, entries: np.ndarray, kinds: Any) -> np.ndarray:
        """Return the numbers of single atoms."""
        return _tabulated(lambda entry, kind: self.number([Atom(entry, kind)]), entries, np.asarray(kinds))

    def product(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the numbers of the products of monomials."""
        return _tabulated(
            lambda a, b: ABSENT if min(a, b) < 0 else self.number(self.atoms[a] + self.atoms[b]), left, right
        )

    def times(self, left: Polynomial, right: Polynomial, axes: tuple[int, ...] = ()) -> Polynomial:
        """Return the product, summed over `axes`."""
        left, right = merged(left), merged(right)
        shape = np.broadcast_shapes(left.shape, right.shape)
        left, right = left.broadcast(shape), right.broadcast(shape)
        # Along these, the terms stay the same: a matrix product sums over them with no large array between.
        dense = [a for a in axes if _agree(left.terms, (a,)).all() and _agree(right.terms, (a,)).all()]
        first = tuple(slice(1 if axis in dense else None) for axis in range(len(shape)))
        terms = self.product(left.terms[first][..., :, None], right.terms[first][..., None, :])
        terms = terms.reshape(*terms.shape[:-2], -1)

        def multiply(a: Array, b: Array) -> Array:
            if not dense:
                return (a[..., :, None] * b[..., None, :]).reshape(terms.shape)
            every, s, t = list(range(len(shape))), len(shape), len(shape) + 1
            kept = [axis for axis in every if axis not in dense]
            return jnp.einsum(a, [*every, s], b, [*every, t], [*kept, s, t]).reshape(terms.shape)

        return summed(Polynomial(terms, derived(multiply, left.coefficients, right.coefficients)), axes)

    def centred(self, polynomial: Polynomial, centres: Node) -> Polynomial:
        """Write each plain atom x as (x - c) + c, so that c cancels in the coefficients before they are multiplied."""

        def change(number: int, part: int) -> int:
            atoms = list(self.atoms[number]) if number >= 0 else []
            plain = next((atom for atom in atoms if atom.kind == PLAIN), None)
            if plain is None:
                return (number, ABSENT, 0)[part]
            atoms.remove(plain)
            return (self.number([*atoms, Atom(plain.entry, CENTRED)]), self.number(atoms), plain.entry)[part]

        kept, lowered, entries = np.moveaxis(_tabulated(change, polynomial.terms[..., None], np.arange(3)), -1, 0)
        if (lowered == ABSENT).all():
            return polynomial
        shifts = derived(lambda values, centres: values * centres[entries], polynomial.coefficients, centres)
        both = joined([Polynomial(kept, polynomial.coefficients), Polynomial(lowered, shifts)])
        return self.centred(merged(both), centres)


def joined(polynomials: Sequence[Polynomial]) -> Polynomial:
    """Return the sum of polynomials of one shape."""
    if len(polynomials) == 1:
        return polynomials[0]
    coefficients = derived(lambda *parts: jnp.concatenate(parts, -1), *(each.coefficients for each in polynomials))
    return Polynomial(np.concatenate([each.terms for each in polynomials], -1), coefficients)


def summed(polynomial: Polynomial, axes: tuple[int, ...]) -> Polynomial:
    """Sum over axes. Terms that are the same all along them add up, and the others are laid side by side."""
    if not axes:
        return polynomial
    shape = [size for axis, size in enumerate(polynomial.shape) if axis not in axes]
    count, same = math.prod(polynomial.shape[axis] for axis in axes), _agree(polynomial.terms, axes)
    ends = range(len(shape), len(shape) + len(axes))

    def arrange(array: Any, xp: Any) -> Any:
        array = xp.moveaxis(array, axes, ends).reshape(*shape, count, len(same))
        if same.all():
            return array[..., 0, :] if xp is np else array.sum(-2)
        shared, others = taken(array, np.flatnonzero(same)), taken(array, np.flatnonzero(~same))
        parts = [shared[..., 0, :] if xp is np else shared.sum(-2)] if same.any() else []
        return xp.concatenate([*parts, others.reshape(*shape, -1)], -1)

    return polynomial.rearranged(arrange)


def merged(polynomial: Polynomial) -> Polynomial:
    """Add up the coefficients of equal terms, and put the terms in order."""
    terms = polynomial.terms.reshape(-1, polynomial.terms.shape[-1])
    rows, slots = np.nonzero(terms != ABSENT)
    order = np.lexsort((terms[rows, slots], rows))
    rows, slots = rows[order], slots[order]
    numbers = terms[rows, slots]
    new = np.r_[True, (np.diff(rows) != 0) | (np.diff(numbers) != 0)][: len(rows)]
    if len(rows) == terms.size and new.all() and _agree(terms, (0,)).all() == _agree(np.sort(terms), (0,)).all():
        return polynomial
    groups = np.cumsum(new) - 1
    targets, repeats = groups - groups[np.searchsorted(rows, rows)], np.arange(len(rows)) - np.flatnonzero(new)[groups]
    shape = (repeats.max(initial=0) + 1, len(terms), targets.max(initial=0) + 1)
    _check_size(shape)
    result, sources = np.full(shape[1:], ABSENT), np.full(shape, terms.size)
    result[rows, targets], sources[repeats, rows, targets] = numbers, rows * terms.shape[1] + slots
    result = result.reshape(*polynomial.shape, -1)
    # A scatter would add in an order that changes from run to run on an accelerator.
    coefficients = derived(
        lambda values: taken(jnp.append(values, 0), sources).sum(0).reshape(result.shape), polynomial.coefficients
    )
    return Polynomial(result, coefficients)


def picked(polynomials: Sequence[Polynomial], positions: np.ndarray) -> Polynomial:
    """Return the entries at `positions` among those of all the polynomials, laid end to end."""
    width = max(each.terms.shape[-1] for each in polynomials)
    _check_size((*positions.shape, width))

    def pick(arrays: Sequence[Any], xp: Any, filler: int) -> Any:
        flat = [array.reshape(-1, array.shape[-1]) for array in arrays]
        pool = xp.concatenate(
            [xp.pad(each, [(0, 0), (0, width - each.shape[1])], constant_values=filler) for each in flat]
        )
        in_order = np.array_equal(positions.ravel(), np.arange(len(pool)))
        return pool.reshape(*positions.shape, width) if in_order else pool[positions]

    coefficients = derived(lambda *arrays: pick(arrays, jnp, 0), *(each.coefficients for each in polynomials))
    return Polynomial(pick([each.terms for each in polynomials], np, ABSENT), coefficients)


def taken(array: Any, places: np.ndarray) -> Any:
    """Return `array[..., places]`, with no gather if that can be helped: its derivative is a loop, slow to compile."""
    if places.ndim == 1 and len(places) and (np.diff(places) == 1).all():
        return array[..., places[0] : places[-1] + 1]
    if isinstance(array, np.ndarray) or array.size * places.size > _MOST_MASKED:
        return array[..., places]
    spread = jnp.expand_dims(array, range(array.ndim - 1, array.ndim - 1 + places.ndim))
    mask = places[..., None] == np.arange(array.shape[-1])
    return jnp.where(mask.reshape((1,) * (array.ndim - 1) + mask.shape), spread, 0).sum(-1)


def _agree(terms: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Mark the slots, (T,), whose terms are the same all along `axes`."""
    return (terms.min(axes) == terms.max(axes)).reshape(-1, terms.shape[-1]).all(0)


def _tabulated(function: Callable[[int, int], int], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Apply a function of two integers throughout arrays, calling it once for each distinct pair."""
    _check_size(np.broadcast_shapes(left.shape, right.shape))
    pairs = (left.astype(np.int64) + 2 << 32) + (right + 2)
    distinct, inverse = np.unique(pairs, return_inverse=True)
    _check_size(distinct.shape, _MOST_MONOMIALS)
    values = [function((pair >> 32) - 2, (pair & 0xFFFFFFFF) - 2) for pair in distinct.tolist()]
    return np.array(values, int)[inverse].reshape(pairs.shape)


def _check_size(shape: Sequence[int], most: int = _MOST_TERMS) -> None:
    if not 0 < math.prod(shape) <= most:
        raise Obstacle(f"Multiplying the function out would take an array of {math.prod(shape):,} terms.")
