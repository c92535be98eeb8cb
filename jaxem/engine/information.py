"""The curvature that preconditions an M-step on the fast path, from a subset of the rows if that stands for all."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.engine.expectation import Expectation
from jaxem.engine.problem import Problem
from jaxem.engine.scoring import for_gaps, infer, offsets_of
from jaxem.engine.surrogate import signed_roots, squared_terms
from jaxem.form import Params, Setting, ratio_or, smallest_count
from jaxem.parts import gather
from jaxem.reduction import Block, block_size, sum_blocks, whole
from jaxem.rows import Rows
from jaxem.tracing import shortcut, value_and_grad
from jaxem.trees import PyTree

_PROBES = 16
_ROWS_PER_VALUE = 128
_LEAST_ROWS = 2048
_MOST_NUMBERS = 1 << 23


def expanded_information(
    problem: Problem, anchor: Params, params: Params, pull_back: Callable[[Params], Array], expectation: Expectation
) -> Array:
    """Return what `squared_scores` does. A signed sum of scores is Q at the signed sums of the features."""
    expanded, natural, sums = problem.expanded, expectation.natural, expectation.sums
    assert expanded is not None
    rows, width = problem.with_posterior(expectation.marginals).rows, sum(sums.shape)

    def declared_scores(params: Params, x: PyTree) -> Array:
        offsets = offsets_of(problem, params)
        return for_gaps(problem, lambda gaps: problem.form.kernel(params, Setting(offsets, gaps)).block(x)[0])

    def read(block: Block) -> tuple[Array, Array]:
        table = expanded.features(block.rows.data)
        return infer(problem, natural @ table + declared_scores(anchor, block.rows.data), block).responsibilities, table

    def one_probe(block: Block) -> Array:
        weights, table = read(block)
        chosen = jnp.arange(_PROBES) == block.positions[0] // block.rows.size % _PROBES
        return jnp.where(chosen[:, None, None], (signed_roots(weights, block) @ table.T)[None], 0)

    wanted = max(_LEAST_ROWS, _ROWS_PER_VALUE * len(sums))
    count = min(rows.size if rows.size <= 4 * wanted else wanted, max(_MOST_NUMBERS // width, 1))
    # Picking rows from a stream would take a pass of its own.
    subset = (
        problem.sample(min(problem.on_sample().rows.size, _LEAST_ROWS))
        if rows.is_streamed
        else whole(_subset(rows, -(-count // _PROBES) * _PROBES))
    )
    weights, table = read(subset)
    roots = signed_roots(weights * ratio_or(sums[:, :1], weights.sum(1, keepdims=True), 0), subset)
    roots = roots.reshape(len(roots), _PROBES, -1).swapaxes(0, 1)
    probes = jnp.einsum("pkb,fpb->pkf", roots, table.reshape(len(table), _PROBES, -1))
    if count < rows.size or rows.is_streamed:
        size = min(block_size(rows.size, width, least=2048), -(-rows.size // _PROBES))
        probes = shortcut(_stands_for(weights, table, sums), lambda: probes, lambda: sum_blocks(one_probe, rows, size))

    def square(probe: Array, roots: Array, x: PyTree) -> Array:
        def signed_sum(params: Params) -> Array:
            own = expanded.natural(params, sums[:, 0] != 0) * probe
            return own.sum() + (roots * declared_scores(params, x)).sum()

        return pull_back(value_and_grad(signed_sum, params)[1]) ** 2

    parts = jax.tree.map(lambda leaf: leaf.reshape(_PROBES, -1, *leaf.shape[1:]), subset.rows.data)
    total = jax.vmap(square)(probes, roots, parts).sum(0) + squared_terms(problem, params, pull_back, expectation)
    return total / problem.survey.total


def _subset(rows: Rows, count: int) -> Rows:
    """Return `count` rows spread over the data, unevenly so that periodic rows do not alias. Repeats have no weight."""
    steps = np.arange(count)
    jitter = steps**2 * 0.6180339887498949 % 1
    chosen = steps % rows.size if count >= rows.size else ((steps + jitter) * rows.size / count).astype(int)
    data, weights, labels = gather(rows, chosen).columns[:3]
    if count > rows.size:
        weights = jnp.where(steps < rows.size, 1 if weights is None else weights, 0).astype(rows.dtype)
    tiles, lanes = np.divmod(chosen, rows.num_lanes)
    posterior = None if rows.posterior is None else rows.posterior[tiles, :, lanes][..., None]
    return Rows(data, weights, labels, posterior, origin=rows.origin, gaps=rows.gaps, dtype=rows.dtype)


def _stands_for(weights: Array, table: Array, sums: Array) -> Array:
    """Tell whether rows with these responsibilities, (K, B), and features, (F, B), are a fair sample of the sums.

    They are not if they miss a rare category, or most of a small component. The information would come out too small.
    """
    means = ratio_or(sums, sums[:, :1], 0)
    # About one of its values, a constant feature is exactly zero.
    table, gaps = table - table[:, :1], means - table[:, :1].T
    gaps = jnp.where(jnp.abs(gaps) > 16 * jnp.finfo(gaps.dtype).eps * jnp.abs(means), gaps, 0)
    weights = ratio_or(weights, weights.sum(1, keepdims=True), 0)
    squares = weights**2
    errors = weights @ table.T - gaps
    variances = squares @ (table**2).T - 2 * gaps * (squares @ table.T) + gaps**2 * squares.sum(1, keepdims=True)
    fair = (errors**2 <= 30 * variances).all(1) & (squares.sum(1) < 1 / 32) & (squares.sum(1) > 0)
    return (fair | (sums[:, 0] <= smallest_count(sums.dtype))).all()
