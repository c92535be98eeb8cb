"""Multiplying a rewritten graph out: each value becomes one of the data alone plus a polynomial."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.automatic.entries import Entries, positions
from jaxem.automatic.graph import (
    CONSTANT,
    DATA,
    MIXED,
    MOVED,
    PARAMS,
    Graph,
    Node,
    ancestors,
    derived,
    known,
    unwrapped,
)
from jaxem.automatic.polynomials import ABSENT, ONE, PLAIN, Monomials, Polynomial, joined, merged, picked, summed
from jaxem.latents.discrete import IMPOSSIBLE


class Split(NamedTuple):
    """The value `base + polynomial`, where no parameter touches the base. None is zero."""

    base: Node | None
    polynomial: Polynomial | None


class Splitter:
    """Splits the nodes of one graph.

    Attributes:
        centres: the input that holds a typical value of every entry.
        delicate: the monomials that come of multiplying out a difference, and so may cancel where it did not.
    """

    def __init__(self, graph: Graph, dtype: np.dtype) -> None:
        self.graph, self.dtype, self.monomials = graph, dtype, Monomials()
        self.entries, self.centres = Entries(), Node("centres", PARAMS)
        self.delicate: set[int] = set()
        self._splits: dict[Node, Split] = {}

    def split(self, output: Node) -> Split:
        """Split a value, or raise the `Obstacle` of the first operation that cannot be."""
        mixed = [node for node in ancestors([output]) if node.side == MIXED]
        for node in mixed:
            if node.name not in MOVED and node.name not in _RULES:
                raise node.obstacle()
        for node in mixed:
            if not node.is_float or node.aval.dtype.itemsize < self.dtype.itemsize:
                raise node.obstacle(f"mixes the data and the parameters in a value of type {node.aval.dtype}")
            if node.name != "mul":
                self._read(node)
        return self._read(output)

    def _read(self, node: Node, shape: tuple[int, ...] | None = None) -> Split:
        if node not in self._splits:
            if node.side == MIXED:
                self._splits[node] = _RULES.get(node.name, Splitter._move)(self, node)
            else:
                self._splits[node] = Split(None, self._whole(node)) if node.side == PARAMS else Split(node, None)
        base, polynomial = self._splits[node]
        if shape is None or shape == node.shape:
            return Split(base, polynomial)
        base = base and self.graph.apply(lambda base: jnp.broadcast_to(base, shape), base)
        return Split(base, polynomial and polynomial.broadcast(shape))

    def _whole(self, node: Node) -> Polynomial:
        """Return a value that is on one side as a polynomial."""
        if node.side == DATA:
            return self._atoms(node, PLAIN)
        coefficients = derived(lambda value: jnp.asarray(value, self.dtype)[..., None], node)
        return Polynomial(np.full((*node.shape, 1), ONE), coefficients)

    def _atoms(self, node: Node, kind: int) -> Polynomial:
        terms = self.monomials.of_atoms(self.entries.of(node)[..., None], kind)
        return Polynomial(terms, derived(lambda: jnp.ones(terms.shape, self.dtype)))

    def _absorbed(self, value: Split) -> Polynomial:
        """Return a value as one polynomial. Its base is centred, as the x of x - mean must be."""
        parts = [value.polynomial] if value.polynomial else []
        if value.base is None:
            return joined(parts)
        base = self._whole(value.base)
        if value.base.side == CONSTANT or not parts:
            return joined([base, *parts])
        return self._delicate(merged(joined([self.monomials.centred(base, self.centres), *parts])))

    def _delicate(self, polynomial: Polynomial) -> Polynomial:
        self.delicate.update(np.unique(polynomial.terms).tolist())
        return polynomial

    def _gated(self, polynomial: Polynomial, factor: Polynomial) -> Polynomial:
        """Multiply by atoms."""
        terms = self.monomials.product(polynomial.terms, factor.terms)
        self.delicate.update(np.unique(terms[np.isin(polynomial.terms, list(self.delicate))]).tolist())
        return polynomial._replace(terms=terms)

    def _unshifted(self, value: Split) -> Split:
        """Ready a value to be multiplied by data, which would tear a difference x - mean apart."""
        is_shift = value.base and value.polynomial and (value.polynomial.terms == ONE).all()
        return Split(None, self._absorbed(value)) if is_shift else value

    def _total(self, values: Sequence[Split]) -> Split:
        bases, parts = [each.base for each in values if each.base], [e.polynomial for e in values if e.polynomial]
        base = self.graph.apply(lambda *bases: functools.reduce(jnp.add, bases), *bases) if bases else None
        return Split(base, joined(parts) if parts else None)

    def _negated(self, value: Split) -> Split:
        base, polynomial = value
        return Split(base and self.graph.apply(lax.neg, base), polynomial and polynomial.mapped(jnp.negative))

    def _add(self, node: Node) -> Split:
        values = [self._read(each, node.shape) for each in node.inputs]
        if node.name in ("sub", "neg"):
            values[-1] = self._negated(values[-1])
        return self._total(values)

    def _convert(self, node: Node) -> Split:
        base, polynomial = self._read(node.inputs[0])
        return Split(base and self.graph.apply(node.redo, base), polynomial)

    def _multiply(self, node: Node, axes: tuple[int, ...] = ()) -> Split:
        factor, other = sorted(node.inputs, key=lambda each: each.side)
        if factor.side == MIXED:
            factors = {each: self._absorbed(self._read(each)) for each in node.inputs}
            factors = {each: merged(self.monomials.centred(value, self.centres)) for each, value in factors.items()}
            return Split(None, self._delicate(self.monomials.times(factors[factor], factors[other], axes)))
        if other.side == PARAMS:
            factor, other = other, factor
        value = self._read(other, node.shape)
        if factor.side == PARAMS:
            value = Split(None, self._absorbed(value))
        elif factor.side == DATA and not (value.base and unwrapped(value.base).name == "log"):
            # A logarithm is rounded already, so count * (log exposure + log rate) has nothing to lose.
            value = self._unshifted(value)
        base, polynomial = value.base and self.graph.apply(jnp.multiply, value.base, factor), value.polynomial
        if polynomial and factor.side == DATA:
            polynomial = self._gated(polynomial, self._atoms(factor, PLAIN))
        elif polynomial:
            polynomial = polynomial.mapped(lambda values, factor: values * factor.astype(self.dtype), factor)
        return self._summed(Split(base, polynomial), axes)

    def _sum(self, node: Node) -> Split:
        (operand,), axes = node.inputs, tuple(node.params["axes"])
        return self._multiply(operand, axes) if operand.name == "mul" else self._summed(self._read(operand), axes)

    def _summed(self, value: Split, axes: tuple[int, ...]) -> Split:
        base, polynomial = value
        base = self.graph.apply(lambda base: base.sum(axes), base) if base and axes else base
        return Split(base, polynomial and summed(polynomial, axes))

    def _select(self, node: Node) -> Split:
        which, *cases = node.inputs
        values = [self._read(case, node.shape) for case in cases]
        constants = [known(unwrapped(case)) for case in cases]
        fatal = [value is not None and not np.isfinite(value).any() for value in constants]
        if len(cases) == 2 and any(fatal):
            # Whatever is added to -inf or NaN, the sum is not finite. So the test of a support needs no gate.
            def penalty(which: Array, worst: Array) -> Array:
                return jnp.where(which == np.asarray(fatal[1], which.dtype), worst, 0)

            marks = self.graph.apply(penalty, which, cases[fatal[1]])
            return self._total([values[fatal[0]], self._read(marks)])
        zero = [value is not None and not value.any() for value in constants]
        values = [Split(None, None) if is_zero else value for value, is_zero in zip(values, zero, strict=True)]
        if which.side == DATA:
            values = [self._unshifted(value) for value in values]
            parts = [self._gated(p, self._atoms(which, case)) for case, (_, p) in enumerate(values) if p]
            return Split(
                self._bases(node, values, lambda bases, which: lax.select_n(which, *bases), which), joined(parts)
            )
        parts = []
        for case, (base, polynomial) in enumerate(values):
            # One z may rule a row out where another does not.
            finite = base and self._whole(self.graph.apply(lambda base: jnp.maximum(base, IMPOSSIBLE), base))
            parts += [each.mapped(functools.partial(_keep, case), which) for each in (finite, polynomial) if each]
        return Split(None, joined(parts))

    def _look_up(self, node: Node) -> Split:
        codes, table = node.inputs
        terms = self.monomials.of_atoms(self.entries.of(codes)[..., None], np.arange(table.shape[0]))
        return Split(
            None, Polynomial(terms, derived(lambda table: jnp.moveaxis(table, 0, -1).astype(self.dtype), table))
        )

    def _move(self, node: Node) -> Split:
        places, operands = positions(node), node.inputs[MOVED[node.name]]
        if places is None:
            raise node.obstacle()
        values = [self._read(each) for each in operands]

        def nothing(shape: tuple[int, ...]) -> Polynomial:
            return Polynomial(np.full((*shape, 1), ABSENT), derived(lambda: jnp.zeros((*shape, 1), self.dtype)))

        parts = [value.polynomial or nothing(each.shape) for value, each in zip(values, operands, strict=True)]
        return Split(self._bases(node, values, lambda bases: node.move(bases, known)), picked(parts, places))

    def _bases(self, node: Node, values: Sequence[Split], function: Callable[..., Any], *others: Node) -> Node | None:
        """Apply a function to the list of the bases of a node's operands, with zeros for those that have none."""
        if not any(value.base for value in values):
            return None
        bases = [
            base or self.graph.apply(functools.partial(jnp.zeros, (polynomial or node).shape, node.aval.dtype))
            for base, polynomial in values
        ]
        return self.graph.apply(lambda *arrays: function(arrays[: len(bases)], *arrays[len(bases) :]), *bases, *others)


def _keep(case: int, values: Array, which: Array) -> Array:
    return jnp.where(which == np.asarray(case, which.dtype), values, 0)


_RULES: dict[str, Callable[[Splitter, Node], Split]] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg"), Splitter._add),
    "mul": Splitter._multiply,
    "reduce_sum": Splitter._sum,
    "select_n": Splitter._select,
    "lookup": Splitter._look_up,
    "convert_element_type": Splitter._convert,
}
