"""The three parts of `h(x) + W(params, z) · φ(x)`, as functions of a block of rows and of all values of z."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.automatic.graph import DATA, PARAMS, Graph, Node, Obstacle, ancestors, derived, evaluate
from jaxem.automatic.matrices import LAPACK
from jaxem.automatic.polynomials import ABSENT, CENTRED, ONE, Polynomial, joined, merged, taken
from jaxem.automatic.rewriting import rewrite
from jaxem.automatic.splitting import Splitter
from jaxem.form import Params
from jaxem.tracing import full_precision, written_out
from jaxem.trees import PyTree

_MOST_FEATURES = 1 << 14
_CENTRING_ROWS = 128


@full_precision
def expand(function: Callable[..., Array], params: Params, row: PyTree, dtype: Any) -> "Expansion | str":
    """Return the expansion of `function(params, row, z)`, or a sentence that says why there is none.

    `params` and `row` hold shapes and types, not arrays. `dtype` is that of the arithmetic.
    """
    try:
        return Expansion(
            function, params, row, jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(int)), np.dtype(dtype)
        )
    except Obstacle as obstacle:
        return str(obstacle)
    except (RecursionError, TypeError, ValueError, NotImplementedError) as error:
        # A jaxpr can hold more than the rules foresee, and the general path serves all of it.
        return f"The function could not be multiplied out ({type(error).__name__}: {error})."


class Expansion:
    """A function as `base(x) + natural(params, z) @ features(x)`, wherever that is finite. The first feature is 1.

    Attributes:
        delicate: (F,) marks the terms that may cancel where those of the function itself do not.
        bounded: (F,) marks the features that are 0 or 1.
    """

    def __init__(self, function: Callable[..., Array], params: Params, row: PyTree, z: Any, dtype: np.dtype) -> None:
        traced = jax.make_jaxpr(function)(params, row, z)
        if traced.effects:
            raise Obstacle("The function has a side effect, such as a debug print.")
        if [aval.shape for aval in traced.out_avals] != [()]:
            raise Obstacle("The function does not return a scalar.")
        self._params = [Node("input", PARAMS, leaf) for leaf in jax.tree.leaves(params)]
        self._row, self._z = [Node("input", DATA, leaf) for leaf in jax.tree.leaves(row)], Node("input", PARAMS, z)
        graph = Graph(rewrite)
        self._splitter, self._dtype = Splitter(graph, dtype), dtype
        self._base, polynomial = self._splitter.split(graph.inline(traced, [*self._params, *self._row, self._z])[0])
        self._conditions = graph.conditions

        one = Polynomial(np.array([ONE]), derived(lambda: jnp.zeros(1, dtype)))
        terms, coefficients = merged(joined([one, polynomial] if polynomial else [one]))
        factors = {int(term): self._factors(term) for term in terms if term != ABSENT}
        if len(factors) > _MOST_FEATURES + 4 * sum(leaf.size for leaf in jax.tree.leaves(row)):
            raise Obstacle(f"The function would need {len(factors):,} features, too many to be of use.")
        ordered = sorted(factors, key=lambda term: (_pattern(factors[term]), factors[term]))
        slots = np.argsort(terms)[np.searchsorted(np.sort(terms), ordered)]
        self._coefficients = derived(lambda values: taken(values, slots), coefficients)
        self._runs = [np.array(list(run)) for _, run in itertools.groupby(map(factors.get, ordered[1:]), _pattern)]
        self.delicate = np.isin(ordered, list(self._splitter.delicate - {ONE}))
        self.bounded = np.array([all(kind >= 0 for *_, kind in factors[term]) for term in ordered])
        # Traced once, however many times a step needs them.
        self.natural, self.features, self.base = jax.jit(self._natural), jax.jit(self._features), jax.jit(self._bases)

    @property
    def size(self) -> int:
        """The number of features, F."""
        return len(self.delicate)

    @property
    def width(self) -> int:
        """About how many numbers making the features takes for each row."""
        return self.size + sum(len(places) for run in self._runs for places in run[:, :, 1].T if not _is_range(places))

    def centres(self, x: PyTree) -> Array:
        """Return a typical value of each entry that a feature is made of, from a sample of rows.

        Zeros do not count, since they often stand in for what is missing.
        """
        x = jax.tree.map(lambda leaf: leaf[:: -(-len(leaf) // _CENTRING_ROWS)], lax.stop_gradient(x))
        if not self.delicate.any():
            return jnp.zeros(self._splitter.entries.starts[-1], self._dtype)
        values = jnp.concatenate(
            [each.astype(self._dtype) for each in self._over_rows(self._splitter.entries.sources, x)]
        )
        usable = jnp.isfinite(values) & (values != 0)
        ordered, count = jnp.sort(jnp.where(usable, lax.stop_gradient(values), jnp.inf)), usable.sum(1, keepdims=True)
        deciles = jnp.take_along_axis(ordered, jnp.concatenate([count // 10, count - 1 - count // 10], 1), 1)
        return jnp.where(count > 0, deciles, 0).mean(1)

    def _natural(self, params: Params, values: Array, centres: Array) -> Array:
        """Return W, (K, F), for K values of z."""
        nodes = [self._coefficients, *(each for each in self._conditions if each.side != DATA)]

        def at(z: Array) -> Array:
            given = dict(zip(self._params, jax.tree.leaves(params), strict=True))
            coefficients, *holds = evaluate(nodes, {**given, self._z: z, self._splitter.centres: centres})
            return _provided(coefficients, [jnp.all(each) for each in holds])

        # Batched LAPACK calls can deadlock a CPU.
        in_turn = jax.default_backend() == "cpu" and any(node.name in LAPACK for node in ancestors(nodes))
        values = values.astype(self._z.aval.dtype)
        return lax.map(at, values) if in_turn else jax.vmap(at)(values)

    def _features(self, x: PyTree, centres: Array) -> Array:
        """Return φ, (F, B), for B rows."""
        sources, starts = self._over_rows(self._splitter.entries.sources, x), self._splitter.entries.starts

        @functools.cache
        def whole(source: int, kind: int) -> Array:
            values = sources[source] if kind >= 0 else sources[source].astype(self._dtype)
            # Fused into the table, the transposition of the rows would not be vectorized.
            return written_out(
                values - centres[starts[source] : starts[source + 1], None] if kind == CENTRED else values
            )

        def read(source: int, places: np.ndarray, kinds: np.ndarray) -> Array:
            values = whole(source, min(kinds[0], 0))
            values = values[places[0] : places[-1] + 1] if _is_range(places) else values[places]
            return values == kinds[:, None].astype(values.dtype) if kinds[0] >= 0 else values

        parts = [jnp.ones((1, len(jax.tree.leaves(x)[0])), self._dtype)]
        for run in self._runs:
            factors = [
                (kinds[0] >= 0, read(source[0], places, kinds)) for source, places, kinds in run.transpose(1, 2, 0)
            ]
            gates = [factor for is_gate, factor in factors if is_gate]
            values = [factor for is_gate, factor in factors if not is_gate] or [jnp.ones((), self._dtype)]
            if gates:
                # Before the product, so that what a gate hides cannot spoil a derivative.
                values = [jnp.where(functools.reduce(jnp.logical_and, gates), each, 0) for each in values]
            parts.append(functools.reduce(jnp.multiply, values))
        return jnp.concatenate(parts)

    def _bases(self, x: PyTree) -> Array:
        """Return h, (B,), for B rows."""
        holds = self._over_rows([each for each in self._conditions if each.side == DATA], x)
        size = len(jax.tree.leaves(x)[0])
        base = self._over_rows([self._base], x)[0][0] if self._base else jnp.zeros(size)
        return _provided(base.astype(self._dtype), [each.all(0) for each in holds])

    def _over_rows(self, nodes: Sequence[Node], x: PyTree) -> list[Array]:
        """Compute values of the data, each as (entries, B)."""

        def at(*row: Array) -> list[Array]:
            return [jnp.ravel(value) for value in evaluate(nodes, dict(zip(self._row, row, strict=True)))]

        return jax.vmap(at, -1, -1)(*(jnp.moveaxis(leaf, 0, -1) for leaf in jax.tree.leaves(x)))

    def _factors(self, term: int) -> list[tuple[int, int, int]]:
        """Return the source, the place and the kind of each atom of a monomial."""
        return [(*self._splitter.entries.locate(entry), kind) for entry, kind in self._splitter.monomials.atoms[term]]


def _pattern(factors: Any) -> list[tuple[int, int]]:
    """Features with one pattern differ only in the entries that they read, so one array operation makes them all."""
    return [(source, min(kind, 0)) for source, _, kind in factors]


def _is_range(places: np.ndarray) -> bool:
    return bool((np.diff(places) == 1).all())


def _provided(values: Array, conditions: Sequence[Array]) -> Array:
    return functools.reduce(lambda values, holds: jnp.where(holds, values, jnp.nan), conditions, values)
