"""`vmap` over a block of rows, laid out for a CPU: the rows stay on the last axis, where they fill the vector lanes.

`jax.vmap` moves them to the front at the first broadcast, and leaves a few columns to fill the lanes. This walks
the function's jaxpr instead. Any operation that it does not know goes to `jax.vmap`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxem.tracing import written_out
from jaxem.trees import PyTree

ELEMENTWISE = {
    *(
        "abs",
        "add",
        "and",
        "convert_element_type",
        "cos",
        "digamma",
        "div",
        "eq",
        "erf",
        "erfc",
        "exp",
        "expm1",
    ),
    *(
        "floor",
        "ge",
        "gt",
        "integer_pow",
        "is_finite",
        "le",
        "lgamma",
        "log",
        "log1p",
        "logistic",
        "lt",
        "max",
    ),
    *(
        "min",
        "mul",
        "ne",
        "neg",
        "not",
        "or",
        "pow",
        "rsqrt",
        "select_n",
        "sin",
        "sqrt",
        "square",
        "sub",
        "tanh",
    ),
}
_ARITHMETIC = {"abs", "add", "div", "integer_pow", "mul", "neg", "reduce_sum", "select_n", "square", "sub"}
_UNFUSED = {
    "cond",
    "conv_general_dilated",
    "custom_linear_solve",
    "dot_general",
    "scan",
    "triangular_solve",
    "while",
}

# XLA reduces an array over its rows only after writing it out. The sum of sixteen copies of the same arithmetic, each
# on a part of the rows, it fuses into one loop. Differentiating the copies gives that sum.
_COPIES = 16
_MOST_COPIED_OPERATIONS = 100
_LEAST_COPIED_WIDTH = 4


Operation = Callable[..., list[Array]]


class _Rows(NamedTuple):
    """A value for every row, in one or more parts with rows last.

    It is `mixed` once the parameters have entered it, and `plain` while nothing but arithmetic has been done since.
    """

    parts: list[Array]
    mixed: bool
    plain: bool = True


class _Layout(NamedTuple):
    copies: int
    for_gradient: bool


def over_rows(function: Callable[..., PyTree], params: PyTree, x: PyTree, z: Array, *, for_gradient: bool) -> PyTree:
    """Return `function(params, row, z)` for the rows of `x`, on axis 0 as `jax.vmap` would.

    With `for_gradient`, it is arranged to make the gradient in `params` fast rather than the value.
    """
    size = len(jax.tree.leaves(x)[0])
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), x)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(params, row, z)
    columns = [_Rows([written_out(jnp.moveaxis(leaf, 0, -1))], False) for leaf in jax.tree.leaves(x)]
    wide = sum(leaf.size for leaf in jax.tree.leaves(row)) >= _LEAST_COPIED_WIDTH
    copies = _COPIES if for_gradient and wide and size % _COPIES == 0 and _is_simple(traced.jaxpr) else 1

    def rows_first(value: Any) -> Array:
        if isinstance(value, _Rows):
            return jnp.moveaxis(jnp.concatenate(value.parts, -1), -1, 0)
        return jnp.broadcast_to(value, (size, *jnp.shape(value)))

    outputs = _evaluate(traced, [*jax.tree.leaves(params), *columns, z], _Layout(copies, for_gradient))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(rows_first, outputs))


def _equations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        yield from [equation] if inner is None else _equations(getattr(inner, "jaxpr", inner))


def _is_simple(jaxpr: core.Jaxpr) -> bool:
    """Tell whether copies would fuse, and compile quickly."""
    names = [equation.primitive.name for equation in _equations(jaxpr)]
    return not _UNFUSED.intersection(names) and len(names) <= _MOST_COPIED_OPERATIONS


def _evaluate(traced: core.ClosedJaxpr, arguments: Sequence[Any], layout: _Layout) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        operands = [read(variable) for variable in equation.invars]
        results: list[Any]
        if not any(isinstance(operand, _Rows) for operand in operands):
            results = as_function(jaxpr, equation)(*operands)
        elif equation.primitive.name == "jit":
            results = _evaluate(equation.params["jaxpr"], operands, layout)
        else:
            results = _apply(jaxpr, equation, operands, layout)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def as_function(jaxpr: core.Jaxpr, equation: Any) -> Operation:
    """Return one equation as a function of all its operands, with any custom derivative intact."""
    places = {variable: i for i, variable in enumerate(equation.invars) if not isinstance(variable, core.Literal)}
    alone = jaxpr.replace(
        constvars=[],
        invars=list(places),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=jaxpr.debug_info._replace(arg_names=None, result_paths=None),
    )
    return lambda *operands: jax.core.eval_jaxpr(alone, [], *(operands[i] for i in places.values()))


def _apply(jaxpr: core.Jaxpr, equation: Any, operands: list[Any], layout: _Layout) -> list[_Rows]:
    """Apply an equation of which some operands vary by row."""
    mixed = any(each.mixed if isinstance(each, _Rows) else isinstance(each, jax.core.Tracer) for each in operands)
    if mixed:
        operands = [_met_by_params(each, layout.copies) if isinstance(each, _Rows) else each for each in operands]
    plain = equation.primitive.name in _ARITHMETIC and all(each.plain for each in operands if isinstance(each, _Rows))
    count = next(len(each.parts) for each in operands if isinstance(each, _Rows))
    if equation.primitive.name in ELEMENTWISE:
        operation, operands = _elementwise(equation, operands, count)
    elif equation.primitive.name == "reduce_sum" and mixed and plain and not layout.for_gradient:
        operation = functools.partial(_fused_sum, axes=equation.params["axes"])
    else:
        operation, operands = _product(equation, operands) or (_mapped(jaxpr, equation, operands), operands)
    results = [
        operation(*(each.parts[i] if isinstance(each, _Rows) else each for each in operands)) for i in range(count)
    ]
    return [_Rows(list(parts), mixed, plain or not mixed) for parts in zip(*results, strict=True)]


def _met_by_params(value: _Rows, copies: int) -> _Rows:
    """Finish a value of the data alone, so that it is not computed again for every z, and cut it into parts."""
    return value if value.mixed else _Rows(jnp.split(written_out(value.parts[0]), copies, axis=-1), True)


def _fused_sum(array: Array, axes: tuple[int, ...]) -> list[Array]:
    """Sum by adding slices, which XLA fuses with their arithmetic, up to fifteen at a time."""
    terms = jnp.moveaxis(array, axes, range(len(axes)))
    terms = terms.reshape(math.prod(terms.shape[: len(axes)]), *terms.shape[len(axes) :])
    count = max(n for n in range(1, 16) if len(terms) % n == 0)
    return [written_out(functools.reduce(jnp.add, jnp.split(terms, count))).sum(0, dtype=array.dtype)]


def _mapped(jaxpr: core.Jaxpr, equation: Any, operands: list[Any]) -> Operation:
    return jax.vmap(as_function(jaxpr, equation), [-1 if isinstance(each, _Rows) else None for each in operands], -1)


def _elementwise(equation: Any, operands: list[Any], count: int) -> tuple[Operation, list[Any]]:
    """Return the operation with its operands broadcast to one shape, rows last."""
    lanes = next(each.parts[0].shape[-1] for each in operands if isinstance(each, _Rows))
    shape = (*equation.outvars[0].aval.shape, lanes)
    operands = [
        each if isinstance(each, _Rows) else jnp.asarray(each, variable.aval.dtype)
        for each, variable in zip(operands, equation.invars, strict=True)
    ]
    # XLA stores the result of a division rather than repeat it in two loops, so multiply where that will do.
    reciprocal = equation.primitive.name == "div" and _is_shared_float(operands[1])
    if reciprocal:
        operands[1] = 1 / operands[1]

    def spread(operand: Any) -> Any:
        if isinstance(operand, _Rows):
            return operand._replace(parts=[jnp.broadcast_to(part, shape) for part in operand.parts])
        across = jnp.broadcast_to(operand[..., None], shape)
        if count == 1 or not _is_shared_float(operand):
            return across
        # This changes nothing, but its transpose keeps the sum of the copies out of the reduction that follows it.
        limits = jnp.finfo(operand.dtype)
        return lax.reduce_precision(across, limits.nexp, limits.nmant)

    def operation(*arrays: Array) -> list[Array]:
        return [lax.mul(*arrays) if reciprocal else equation.primitive.bind(*arrays, **equation.params)]

    return operation, [spread(operand) for operand in operands]


def _is_shared_float(operand: Any) -> bool:
    return not isinstance(operand, _Rows) and jnp.issubdtype(operand.dtype, jnp.floating)


def _product(equation: Any, operands: list[Any]) -> tuple[Operation, list[Any]] | None:
    """Rewrite the two steps of a Mahalanobis distance, which `jax.vmap` would lay out badly."""
    name, shapes = equation.primitive.name, [variable.aval.shape for variable in equation.invars]
    if name == "triangular_solve" and not isinstance(operands[0], _Rows) and len(shapes[0]) == 2:
        matrix = operands[0]
        inverse = equation.primitive.bind(matrix, jnp.eye(len(matrix), dtype=matrix.dtype), **equation.params)
        subscripts = "ij,jkb->ikb" if equation.params["left_side"] else "ji,kjb->kib"
        return lambda inverse, b: [jnp.einsum(subscripts, inverse, b)], [inverse, operands[1]]
    inner = name == "dot_general" and len(shapes[0]) == len(shapes[1]) == 1 and not equation.outvars[0].aval.shape
    if inner and all(isinstance(each, _Rows) for each in operands):
        dtype = equation.outvars[0].aval.dtype
        return lambda a, b: [(a.astype(dtype) * b.astype(dtype)).sum(0, dtype=dtype)], operands
    return None
