"""The forward and backward recursions, over L steps of C lanes at once.

A table has K + 1 rows: the transitions from each state, and last the start of a sequence. Where sequences are cut,
each lane first finds what it does to any message that enters it, and a parallel scan joins the lanes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.discrete import floored
from jaxem.latents.markov.arithmetic import Logarithms, Scaled, largest, slack
from jaxem.reduction import compensated
from jaxem.relay import in_all, prefixes, rolled
from jaxem.tracing import written_out
from jaxem.trees import PyTree

T = TypeVar("T")

# A plain sum over so many steps does not drift.
_SHORT = 2048
# From here on, a second way to filter repays its compilation.
MANY_STATES = 8


class Trellis(NamedTuple):
    """A chain's log potentials.

    Attributes:
        emissions: (L, K, C).
        opens: (L, C) marks the first step of each sequence.
        weights: (L, C).
        table: (K + 1, K, 1), or a function from a step's `covariates` and `opens` to (K + 1, K, C).
        covariates: (L, C, ...), or None.
        cut, spread: as in `Lanes`.
    """

    emissions: Array
    opens: Array
    weights: Array
    table: Array | Callable[[PyTree, Array], Array]
    covariates: PyTree
    cut: bool
    spread: bool = False

    @property
    def is_dear_to_join(self) -> bool:
        """Whether sequences are cut, and the states so many that a way around the join repays its compilation."""
        return self.cut and self.emissions.shape[1] >= MANY_STATES

    def tables(self, arithmetic: Logarithms) -> Callable[[PyTree, Array], tuple[Array, Array]]:
        """Return the function that gives a step's transitions, (K, K, C or 1), and its start, (K, C or 1)."""

        def parts(table: Array) -> tuple[Array, Array]:
            return arithmetic.encode(table[:-1]), arithmetic.encode(table[-1])

        if callable(table := self.table):
            return lambda x, opens: parts(table(x, opens))
        shared = parts(table)
        return lambda x, opens: shared


class Operator(NamedTuple):
    """What lanes do, in logarithms: for each state before them, the last filtered message (K, K, C) and the
    relative likelihood (1, K, C)."""

    ends: Array
    scales: Array


class Forward(NamedTuple):
    """The forward pass.

    Attributes:
        before: (L, K, C) the filtered message of the step before each.
        last: (K, C) that of each lane's last step.
        tops, totals: (L, 1, C) each step's largest log emission, and what normalized the step beyond that.
        log_evidence: (L, C) the log-likelihood of each step, given those before.
    """

    before: Array
    last: Array
    tops: Array
    totals: Array
    log_evidence: Array
    operators: Operator | None


class Backward(NamedTuple):
    """The backward pass.

    Attributes:
        marginals: (L, K, C).
        counts: (K + 1, K) the expected uses of each entry of the table.
        after: (L, K, C) the likelihood of each step and all that follows it, if it was asked for.
        leaving: (K, C) the relative log-likelihood of each lane and all that follows, given the state before it.
        accurate: whether nothing that matters has underflowed.
    """

    marginals: Array
    counts: Array
    after: Array | None
    leaving: Array
    accurate: Array


def forward(arithmetic: Logarithms, trellis: Trellis, entering: Array | None = None) -> Forward:
    """Filter. The messages `entering` the lanes, (K, 1, C), are worked out unless they are given.

    A message is normalized only when the next step takes it up, so that XLA computes it just once.
    """
    _, size, count = trellis.emissions.shape
    tables, dtype = trellis.tables(arithmetic), trellis.emissions.dtype

    def advance(raw: Array, step: PyTree) -> tuple[Array, tuple[Array, Array, Array]]:
        scores, opens, x, known = written_out(step[0]), written_out(step[1]), step[2], step[3]
        vectors, totals = arithmetic.normalized(raw)
        (moves, start), top = tables(x, opens), _top(scores) if known is None else known
        predicted = jnp.where(opens[None, None], start[:, None], arithmetic.product(moves, vectors))
        return arithmetic.times(predicted, _emission(arithmetic, scores, top)[:, None]), (vectors, totals, top)

    def extend(carry: tuple[Array, Array], step: PyTree) -> tuple[tuple[Array, Array], None]:
        raw, (_, totals, _) = advance(carry[0], step)
        return (arithmetic.upper(raw), _rescaled(carry[1], arithmetic.log(totals))), None

    known = jax.vmap(_top)(trellis.emissions) if _is_lean(arithmetic) else None
    steps = trellis.emissions, trellis.opens, trellis.covariates, known
    flat, operators = jnp.full((size, 1, count), arithmetic.one, dtype), None
    if trellis.cut and entering is None:
        identity = jnp.where(jnp.eye(size, dtype=bool)[:, :, None], flat, arithmetic.zero)
        raw, scales = _scan(extend, (identity, jnp.zeros_like(identity[:1])), steps)[0]
        ends, totals = arithmetic.normalized(raw)
        operators = Operator(arithmetic.log(ends), _rescaled(scales, arithmetic.log(totals)))
        # The first lane opens a sequence, so what came before it does not matter.
        joined = prefixes(lambda a, b: _compose(arithmetic.in_logs, a, b), operators, trellis.spread)
        entering = arithmetic.encode(rolled(joined.ends[:, :1], 1, trellis.spread))
    raw, (before, totals, tops) = _scan(advance, flat if entering is None else entering, steps)
    tops = tops if known is None else known
    last, total = arithmetic.normalized(raw[:, 0])
    totals = jnp.concatenate([totals[1:, 0], total[None]])
    return Forward(before[:, :, 0], last, tops, totals, (arithmetic.log(totals) + tops)[:, 0], operators)


def backward(
    arithmetic: Logarithms, trellis: Trellis, ahead: Forward, leaving: Array | None = None, *, keep_after: bool = False
) -> Backward:
    """Smooth. The messages `leaving` the lanes follow from the forward pass if it has joined them."""
    tables, logs, lean = trellis.tables(arithmetic), arithmetic.in_logs, _is_lean(arithmetic)

    def reverse(table: Array) -> Array:
        return arithmetic.upper(table).swapaxes(0, 1)

    # Inside the loop, XLA would transpose a shared table at every step.
    shared = None if callable(trellis.table) else written_out(reverse(tables(None, trellis.opens)[0]))

    def add(running: PyTree, counts: PyTree) -> PyTree:
        if len(trellis.opens) > _SHORT:
            return compensated(running, counts)
        return jax.tree.map(jnp.add, running[0], counts), running[1]

    def pair_sums(table: Array, before: Array, after: Array, opens: Array, weights: Array) -> Array:
        return arithmetic.pair_sums(before, table, after, jnp.where(opens, 0, weights))

    def smooth_step(carry: PyTree, step: PyTree) -> tuple[PyTree, tuple[Array, Array | None]]:
        filtered, future, closes, worst, counts = carry
        before, scores, top, total, opens, weights, x = step
        future = arithmetic.balanced(filtered, jnp.where(closes[None], arithmetic.one, future))
        table, lifted = tables(x, opens)[0], arithmetic.over(future, total)
        after = arithmetic.times(arithmetic.upper(_emission(arithmetic, scores, top)), lifted)
        marginals = arithmetic.probabilities(arithmetic.times(filtered, future))
        moves = zeros[0] if lean else pair_sums(table, before, after, opens, weights)
        counts = add(counts, (moves, marginals * jnp.where(opens, weights, 0)[None]))
        past = arithmetic.product(reverse(table) if shared is None else shared, after[:, None])[:, 0]
        return (before, past, opens, worst + lax.stop_gradient(lifted), counts), (
            marginals,
            after if keep_after or lean else None,
        )

    future = blank = jnp.zeros_like(ahead.last)
    if ahead.operators is not None:
        leaving = prefixes(lambda a, b: _compose(logs, a, b), ahead.operators, trellis.spread, reverse=True).scales[0]
    if leaving is not None:
        future = logs.balanced(arithmetic.log(ahead.last), rolled(leaving, -1, trellis.spread))
    zeros = jnp.zeros((len(blank), len(blank)), blank.dtype), blank
    carry = ahead.last, arithmetic.encode(future), jnp.zeros_like(trellis.opens[0]), blank, (zeros, zeros)
    steps = (
        ahead.before,
        trellis.emissions,
        ahead.tops,
        ahead.totals,
        trellis.opens,
        trellis.weights,
        trellis.covariates,
    )
    (_, past, opens, worst, ((moves, starts), _)), (marginals, after) = _scan(smooth_step, carry, steps, reverse=True)
    if lean:
        of_steps = functools.partial(pair_sums, tables(None, trellis.opens)[0])
        moves = jax.vmap(of_steps)(ahead.before, after, trellis.opens, trellis.weights).sum(0)
    accurate = (worst < 0.01 * jnp.finfo(worst.dtype).eps / slack(worst.dtype)).all() & jnp.isfinite(moves).all()
    counts = jnp.concatenate([moves, starts.sum(1)[None]])
    leaving = jnp.where(opens[None], 0, arithmetic.log(past) - largest(arithmetic.log(past)))
    return Backward(marginals, counts, after if keep_after else None, leaving, in_all(accurate, trellis.spread))


def sources(arithmetic: Logarithms, before: Array, opens: Array) -> Array:
    """Return the message, (K + 1, C), over the rows of a table."""
    start = jnp.where(opens[None], arithmetic.one, arithmetic.zero).astype(before.dtype)
    return jnp.concatenate([jnp.where(opens[None], arithmetic.zero, before), start])


def _is_lean(arithmetic: Logarithms) -> bool:
    """Tell whether a scan is to hold only its recursion. On an accelerator each operation in it costs a launch."""
    return jax.default_backend() != "cpu" and isinstance(arithmetic, Scaled)


def _top(scores: Array) -> Array:
    return floored(largest(scores))


def _emission(arithmetic: Logarithms, scores: Array, top: Array) -> Array:
    return arithmetic.encode(floored(scores) - top)


def _compose(logs: Logarithms, first: Operator, second: Operator) -> Operator:
    # Normalizing in between keeps an impossible sequence from wiping out the digits of the next.
    middle, totals = logs.normalized(logs.times(first.ends, second.scales.swapaxes(0, 1)))
    return Operator(logs.product(second.ends.swapaxes(0, 1), middle), _rescaled(first.scales, totals))


def _rescaled(scales: Array, logs: Array) -> Array:
    """Multiply relative likelihoods, both (1, K, C), keeping the largest at one."""
    scales = floored(scales[0] + (logs[0] - largest(logs[0])))
    return (scales - largest(scales))[None]


def _scan(step: Callable[[T, PyTree], tuple[T, PyTree]], carry: T, steps: PyTree, reverse: bool = False) -> PyTree:
    """Scan, so that a derivative stores the messages and not their K² products."""
    return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, steps, reverse=reverse)
