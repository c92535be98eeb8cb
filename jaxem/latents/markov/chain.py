"""The latent `MarkovChain`."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.constraints import Constraint, simplex
from jaxem.form import ratio_or, safe_log, smallest_count
from jaxem.latents.discrete import IMPOSSIBLE, Discrete, Enumerated, floored
from jaxem.latents.latent import Addends, Answer, Forecast, Inferred, Sequential, Subject, Term, scalar_from
from jaxem.latents.markov import future, messages, shortcuts
from jaxem.latents.markov.arithmetic import LOGARITHMS, MAXIMA, SCALED, Logarithms
from jaxem.latents.markov.messages import Trellis
from jaxem.latents.markov.paths import trace_back
from jaxem.reduction import Block, block_size, weighted, whole
from jaxem.rows import Rows, untiled
from jaxem.tracing import differentiated_as, without_derivatives
from jaxem.trees import PyTree


class Belief(NamedTuple):
    """The expected uses of the table's entries, (K + 1, K). Where the table varies with x, also the parameters and
    the messages on both sides of each step, from which its pairs follow."""

    counts: Array
    varying: tuple[PyTree, Array, Array] | None


class _Smoothed(NamedTuple):
    log_evidence: Array
    marginals: Array
    belief: Belief
    accurate: Array


@dataclass(frozen=True)
class MarkovChain(Enumerated, Sequential):
    """A hidden chain of states in 0, ..., num_values - 1. The model's `log_joint` is one step's emission.

    Attributes:
        log_initial: `(params, x, z)` for a sequence's first step. Left out, it is the log of `params["initial"][z]`.
        log_transition: `(params, x, z_prev, z)`, where x is the step being entered. Left out, it is the log of
            `params["transitions"][z_prev, z]`. Parameters that these defaults read have a closed form.
        lags: how many earlier outcomes come with each, on a new leading axis, newest first.
        pseudo_counts: `(params)` to the count that a Dirichlet prior adds to each of those parameters' entries.
        guarded: whether to fall back on logarithms where scaled probabilities lose something, and not to answer NaN.
    """

    spreads = True
    log_initial: Callable[[Any, Any, Array], Array] | None = None
    log_transition: Callable[[Any, Any, Array, Array], Array] | None = None
    lags: int = field(default=0, kw_only=True)
    pseudo_counts: Callable[[Any], Array | float] | None = field(default=None, kw_only=True)
    guarded: bool = field(default=True, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("log_initial", "log_transition", "pseudo_counts"):
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise ValueError(f"{name} must be a function, but it is {hook!r}.")
        if not isinstance(self.lags, int) or self.lags < 0:
            raise ValueError(f"lags must be an integer that is not negative, but it is {self.lags!r}.")

    @property
    def num_states(self) -> int:
        """K."""
        return self.num_values

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        hooks = {"initial": self.log_initial, "transitions": self.log_transition}
        return {name: simplex for name, hook in hooks.items() if hook is None}

    def structure(self, given: PyTree) -> dict[str, Array]:
        named = trees.by_path(given)
        allowed = {name: jnp.sign(named[name,]) for name in ("initial", "transitions") if (name,) in named}
        if "transitions" in allowed and self.log_transition is None:
            allowed["transitions"] += jnp.diag(jnp.diagonal(allowed["transitions"]) * self.num_states)
        return {name: p / p.sum(-1, keepdims=True) for name, p in allowed.items() if name in self.constraints}

    def lane_costs(self, data: PyTree) -> tuple[int, float]:
        return self.num_states, self.num_states**2 * (2 * self.num_states + 40)

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> Array:
        self._check_shapes(params)
        z = jnp.int32(0)
        if self.log_initial is not None:
            scalar_from("log_initial", self.log_initial, params, row, z)
        if self.log_transition is not None:
            scalar_from("log_transition", self.log_transition, params, row, z, z)
        return self.table(params, jax.tree.map(lambda leaf: leaf[None], row)).sum()

    def table(self, params: PyTree, x: PyTree, opens: Array | None = None) -> Array:
        """Return the log transitions into B steps, and last their log initial probabilities: (K + 1, K, B or 1).

        What a step does not use, given `opens`, is zero: a covariate may be missing there.
        """
        size, log_transition = self.num_states, self.log_transition
        if self.log_initial is None:
            initial = safe_log(_entry(params, "initial"))[None, :, None]
        else:
            initial = Discrete(size).tabulate(self.log_initial, params, x)[None]
        if log_transition is None:
            moves = safe_log(_entry(params, "transitions"))[:, :, None]
        else:
            moves = Discrete(size**2).tabulate(lambda p, x, z: log_transition(p, x, z // size, z % size), params, x)
            moves = moves.reshape(size, size, -1)
        if opens is not None:
            moves, initial = jnp.where(opens[None, None], 0, moves), jnp.where(opens[None, None], initial, 0)
        return floored(jnp.concatenate([moves, initial]).astype(jnp.result_type(moves, initial, 0.0)))

    def emissions(self, subject: Subject, params: PyTree) -> Array:
        """Return each step's log density given its state, (L, K, C)."""
        return subject.scores

    def expect(self, subject: Subject, params: PyTree, previous: None) -> Inferred:
        smoothed = self._smooth(subject, params)
        evidence = weighted(smoothed.log_evidence, subject.rows.row_weights).sum()
        return Inferred(evidence, smoothed.belief, marginals=smoothed.marginals)

    def unguarded(self) -> "MarkovChain":
        return dataclasses.replace(self, guarded=False)

    def pooled(self, belief: Any) -> Any:
        # A subclass may have wrapped the chain's belief in its own.
        def is_own(node: Any) -> bool:
            return isinstance(node, Belief)

        return jax.tree.map(lambda node: Belief(node.counts, None) if is_own(node) else node, belief, is_leaf=is_own)

    def terms(self, subject: Subject, belief: Belief) -> list[Term]:
        rows = subject.rows
        if belief.varying is None:
            row = jax.tree.map(lambda leaf: leaf[:1], rows.data)
            return [Term.of_table(belief.counts, lambda params: self.table(params, row)[..., 0].astype(rows.dtype))]
        anchor, before, after = belief.varying

        def read(block: Block) -> Addends:
            x, (opens, before, after) = block.rows.data, block.rows.extras
            table = self.table(anchor, x, opens).astype(rows.dtype)
            pairs = LOGARITHMS.pairs(messages.sources(LOGARITHMS, untiled(before), opens), table, untiled(after))
            return Addends(
                pairs * block.weights[None, None], lambda p: self.table(p, x, opens).astype(rows.dtype), table
            )

        rows = dataclasses.replace(rows, extras=(_opens(rows).ravel(), before, after))
        return [Term(rows, block_size(rows.size, 4 * self.num_states**2), read)]

    def log_prior(self, params: PyTree) -> Array | float:
        if self.pseudo_counts is None:
            return 0.0
        logs = (jnp.log(jnp.where((p := _entry(params, name)) > 0, p, 1)).sum() for name in self.constraints)
        return self.pseudo_counts(params) * sum(logs)

    def maximize(self, params: PyTree, belief: Any) -> dict[str, Array]:
        counts = {"initial": belief.counts[-1], "transitions": belief.counts[:-1]}
        return {name: self.shares(params, name, counts[name]) for name in counts if name in self.constraints}

    def shares(self, params: PyTree, name: str, counts: Array) -> Array:
        """Return the probabilities that replace a parameter. A row with no counts stays, and so do zeros."""
        old = _entry(params, name)
        counts = jnp.where(old > 0, counts + (0.0 if self.pseudo_counts is None else self.pseudo_counts(params)), 0)
        shares = ratio_or(counts, counts.sum(-1, keepdims=True), old)
        # What has only underflowed must be able to return.
        return jnp.where(old > 0, jnp.maximum(shares, smallest_count(shares.dtype)), 0)

    def log_evidence(self, subject: Subject, params: PyTree) -> Answer:
        # With few states, smoothing on scaled probabilities is faster than filtering on logarithms.
        answer = self.posterior if self.num_states < messages.MANY_STATES else self.filtered
        return Answer(answer(subject, params).log_evidence, None)

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        smoothed = self._smooth(subject, params)
        marginals = _by_row(smoothed.marginals)
        return Answer(smoothed.log_evidence, marginals / marginals.sum(1, keepdims=True))

    def filtered(self, subject: Subject, params: PyTree) -> Answer:
        evidence, probabilities = shortcuts.filtered(self._trellis(subject, params))
        return Answer(_evidence(evidence), _by_row(probabilities))

    def pairs(self, subject: Subject, params: PyTree) -> Answer:
        trellis = self._trellis(subject, params)
        ahead, opens = messages.forward(LOGARITHMS, trellis), trellis.opens.ravel()
        after = messages.backward(LOGARITHMS, trellis, ahead, keep_after=True).after
        assert after is not None
        sources = messages.sources(LOGARITHMS, untiled(ahead.before), opens)
        table = self.table(params, subject.rows.data, opens).astype(after.dtype)
        return Answer(
            _evidence(ahead.log_evidence), LOGARITHMS.pairs(sources, table, untiled(after))[:-1].transpose(2, 0, 1)
        )

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        trellis = self._trellis(subject, params)
        ahead = shortcuts.only_forward(MAXIMA, trellis)
        return Answer(_evidence(ahead.log_evidence), trace_back(trellis, ahead, None).ravel())

    def draw(self, subject: Subject, params: PyTree, keys: Array) -> Answer:
        trellis = self._trellis(subject, params)
        ahead = shortcuts.only_forward(LOGARITHMS, trellis)
        return Answer(
            _evidence(ahead.log_evidence), jax.vmap(lambda key: trace_back(trellis, ahead, key).ravel())(keys).T
        )

    def forecast(self, params: PyTree, state: Array, row: PyTree, future_rows: PyTree, fill: Any) -> Forecast:
        return future.forecast(lambda x: self.table(params, x), state, row, future_rows, fill, self.lags)

    def simulate(self, params: PyTree, keys: Array, given: PyTree, emit: Any) -> tuple[PyTree, Array]:
        if emit is None:
            raise ValueError("model cannot be sampled: give it a sample hook, from (params, key, z) to one x.")
        self._check_shapes(params)
        return future.simulate(lambda x: self.table(params, x), keys, given, emit, self.lags)

    def _check_shapes(self, params: PyTree) -> None:
        size = self.num_states
        for name, shape in {"initial": (size,), "transitions": (size, size)}.items():
            if name in self.constraints and (found := _entry(params, name).shape) != shape:
                raise ValueError(f"The parameter {name!r} has shape {found}, but {size} states need shape {shape}.")

    def _trellis(self, subject: Subject, params: PyTree) -> Trellis:
        rows = subject.rows
        assert rows.lanes is not None
        shape, row = rows.lanes.steps.shape, jax.tree.map(lambda leaf: leaf[:1], rows.data)
        if self.reads_x(params, jax.tree.map(lambda leaf: leaf[0], row)):
            table: Any = lambda x, opens: self.table(params, x, opens).astype(rows.dtype)  # noqa: E731
            covariates = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), whole(rows).rows.data)
        else:
            table, covariates = self.table(params, row).astype(rows.dtype), None
        emissions = self.emissions(subject, params)
        weights = rows.row_weights.reshape(shape)
        return Trellis(emissions, _opens(rows), weights, table, covariates, rows.lanes.cut, rows.lanes.spread)

    def reads_x(self, params: PyTree, row: PyTree) -> bool:
        """Tell whether the table varies from step to step."""

        def both(x: PyTree, z: Array) -> Any:
            initial = self.log_initial and self.log_initial(params, x, z)
            return initial, self.log_transition and self.log_transition(params, x, z, z)

        jaxpr = jax.make_jaxpr(both)(row, jnp.int32(0)).jaxpr
        used = {id(var) for var in (*jaxpr.outvars, *(var for step in jaxpr.eqns for var in step.invars))}
        return any(id(var) in used for var in jaxpr.invars[:-1])

    def _smooth(self, subject: Subject, params: PyTree) -> _Smoothed:
        """Run on scaled probabilities, and again on logarithms if that lost something. Derivatives use the latter."""
        trellis = self._trellis(subject, params)
        varies = callable(trellis.table)

        def run(arithmetic: Logarithms) -> _Smoothed:
            ahead = messages.forward(arithmetic, trellis)
            back = messages.backward(arithmetic, trellis, ahead, keep_after=varies)
            belief = Belief(back.counts, None if back.after is None else (params, ahead.before, back.after))
            return _Smoothed(
                _evidence(ahead.log_evidence), back.marginals, belief, back.accurate | (arithmetic is LOGARITHMS)
            )

        if varies or trellis.emissions.size * self.num_states < 1 << 14:
            return run(LOGARITHMS)
        if not self.guarded:
            scaled = run(SCALED)
            return scaled._replace(log_evidence=jnp.where(scaled.accurate, scaled.log_evidence, jnp.nan))
        careful = jax.jit(lambda: run(LOGARITHMS))

        def guarded() -> _Smoothed:
            evidence, back = shortcuts.smoothed(trellis)
            quick = _Smoothed(_evidence(evidence), back.marginals, Belief(back.counts, None), back.accurate)
            return lax.while_loop(lambda s: ~s.accurate, lambda _: careful(), quick)

        return differentiated_as(without_derivatives(guarded), careful())


def _entry(params: PyTree, name: str) -> Array:
    return jnp.asarray(trees.by_path(params)[name,])


def _opens(rows: Rows) -> Array:
    assert rows.lanes is not None
    return rows.lanes.steps == 0


def _evidence(logs: Array) -> Array:
    return jnp.where(logs < 0.1 * IMPOSSIBLE, -jnp.inf, logs).ravel()


def _by_row(tiles: Array) -> Array:
    return tiles.swapaxes(1, 2).reshape(-1, tiles.shape[1])
