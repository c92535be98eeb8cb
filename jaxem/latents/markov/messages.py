"""The forward and backward recursions, over L steps of C lanes at once.

A table has K + 1 rows: the transitions from each state, and last the start of a sequence. Where sequences are cut,
each lane first finds what it does to any message that enters it, and a parallel scan joins the lanes.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.latents.discrete import floored
from jaxem.latents.markov.arithmetic import Logarithms, largest, slack
from jaxem.reduction import compensated
from jaxem.trees import PyTree

T = TypeVar("T")


class Trellis(NamedTuple):
    """A chain's log potentials.

    Attributes:
        emissions: (L, K, C).
        opens: (L, C) marks the first step of each sequence.
        weights: (L, C).
        table: (K + 1, K, 1), or a function from a step's `covariates` and `opens` to (K + 1, K, C).
        covariates: (L, C, ...), or None.
    """

    emissions: Array
    opens: Array
    weights: Array
    table: Array | Callable[[PyTree, Array], Array]
    covariates: PyTree
    cut: bool

    def tables(self, arithmetic: Logarithms) -> Callable[[PyTree, Array], Array]:
        """Return the function that gives a step's table."""
        if callable(table := self.table):
            return lambda x, opens: arithmetic.encode(table(x, opens))
        shared = arithmetic.encode(table)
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
        emissions, totals: (L, K, C) relative to their largest, and (L, 1, C) what normalized each step.
        log_evidence: (L, C) the log-likelihood of each step, given those before.
    """

    before: Array
    last: Array
    emissions: Array
    totals: Array
    log_evidence: Array
    operators: Operator | None


class Backward(NamedTuple):
    """The backward pass.

    Attributes:
        marginals: (L, K, C).
        counts: (K + 1, K) the expected uses of each entry of the table.
        after: (L, K, C) the likelihood of each step and all that follows it, if it was asked for.
        accurate: whether nothing that matters has underflowed.
    """

    marginals: Array
    counts: Array
    after: Array | None
    accurate: Array


def forward(arithmetic: Logarithms, trellis: Trellis) -> Forward:
    """Filter."""
    _, size, count = trellis.emissions.shape
    scores, tables = floored(trellis.emissions), trellis.tables(arithmetic)
    tops = largest(scores.swapaxes(0, 1)).swapaxes(0, 1)
    emissions = arithmetic.encode(scores - tops)
    steps = emissions, trellis.opens, trellis.covariates

    def advance(vectors: Array, step: PyTree) -> Array:
        emission, opens, x = step
        table = tables(x, opens)
        predicted = jnp.where(opens[None, None], table[-1][:, None], arithmetic.product(table[:-1], vectors))
        return arithmetic.times(predicted, emission[:, None])

    def extend(operator: Operator, step: PyTree) -> tuple[Operator, None]:
        ends, totals = arithmetic.normalized(arithmetic.upper(advance(operator.ends, step)))
        return Operator(ends, _rescaled(operator.scales, arithmetic.log(totals))), None

    def filter_step(message: Array, step: PyTree) -> tuple[Array, tuple[Array, Array]]:
        filtered, total = arithmetic.normalized(advance(message[:, None], step)[:, 0])
        return filtered, (message, total)

    entering, operators = jnp.full((size, count), arithmetic.one, scores.dtype), None
    if trellis.cut:
        identity = jnp.where(jnp.eye(size, dtype=bool)[:, :, None], entering[None], arithmetic.zero)
        ends, scales = _scan(extend, Operator(identity, jnp.zeros_like(identity[:1])), steps)[0]
        operators = Operator(arithmetic.log(ends), scales)
        # The first lane opens a sequence, so what came before it does not matter.
        joined = prefixes(lambda a, b: _compose(arithmetic.in_logs, a, b), operators)
        entering = arithmetic.encode(jnp.roll(joined.ends[:, 0], 1, axis=-1))
    last, (before, totals) = _scan(filter_step, entering, steps)
    return Forward(before, last, emissions, totals, (arithmetic.log(totals) + tops)[:, 0], operators)


def backward(arithmetic: Logarithms, trellis: Trellis, ahead: Forward, *, keep_after: bool = False) -> Backward:
    """Smooth."""
    tables, logs = trellis.tables(arithmetic), arithmetic.in_logs

    def smooth_step(carry: PyTree, step: PyTree) -> tuple[PyTree, tuple[Array, Array | None]]:
        filtered, future, worst, counts = carry
        before, emission, total, opens, weights, x = step
        table, future = tables(x, opens), arithmetic.balanced(filtered, future)
        lifted = arithmetic.over(future, total)
        after = arithmetic.times(emission, lifted)
        counts = compensated(counts, arithmetic.pair_sums(sources(arithmetic, before, opens), table, after, weights))
        bound = arithmetic.times(arithmetic.upper(emission), lifted)
        past = arithmetic.product(arithmetic.upper(table[:-1]).swapaxes(0, 1), bound[:, None])[:, 0]
        marginals = arithmetic.probabilities(arithmetic.times(filtered, future))
        carry = before, jnp.where(opens[None], arithmetic.one, past), worst + lax.stop_gradient(lifted), counts
        return carry, (marginals, after if keep_after else None)

    future = jnp.zeros_like(ahead.last)
    if ahead.operators is not None:
        following = prefixes(lambda a, b: _compose(logs, a, b), ahead.operators, reverse=True).scales[0]
        future = jnp.roll(following, -1, axis=-1)
        future = logs.balanced(arithmetic.log(ahead.last), future)
    zeros = jnp.zeros((len(future) + 1, len(future)), future.dtype)
    carry = ahead.last, arithmetic.encode(future), jnp.zeros_like(future), (zeros, zeros)
    steps = ahead.before, ahead.emissions, ahead.totals, trellis.opens, trellis.weights, trellis.covariates
    (_, _, worst, (counts, _)), (marginals, after) = _scan(smooth_step, carry, steps, reverse=True)
    accurate = (worst < 0.01 * jnp.finfo(worst.dtype).eps / slack(worst.dtype)).all() & jnp.isfinite(counts).all()
    return Backward(marginals, counts, after, accurate)


def sources(arithmetic: Logarithms, before: Array, opens: Array) -> Array:
    """Return the message, (K + 1, C), over the rows of a table."""
    start = jnp.where(opens[None], arithmetic.one, arithmetic.zero).astype(before.dtype)
    return jnp.concatenate([jnp.where(opens[None], arithmetic.zero, before), start])


def prefixes(compose: Callable[[T, T], T], elements: T, reverse: bool = False) -> T:
    """Compose each element of the last axis with all before it, or all after it, by repeated doubling.

    `lax.associative_scan` does less work, but compiles `compose` anew for each of its levels.
    """
    count = jax.tree.leaves(elements)[0].shape[-1]
    distances = jnp.arange(count)[::-1] if reverse else jnp.arange(count)

    def double(own: T, shift: Array) -> tuple[T, None]:
        other = jax.tree.map(lambda leaf: jnp.roll(leaf, -shift if reverse else shift, axis=-1), own)
        joined = compose(own, other) if reverse else compose(other, own)
        reaches = distances >= shift
        return jax.tree.map(
            lambda new, old: jnp.where(jnp.broadcast_to(reaches, new.shape), new, old), joined, own
        ), None

    return _scan(double, elements, 1 << jnp.arange((count - 1).bit_length()))[0]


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
