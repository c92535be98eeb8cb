"""The protocol of a latent: an E-step, the parts of Q that it carries, and what it can say about the data."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.constraints import Constraint
from jaxem.reduction import Block, sum_blocks
from jaxem.rows import Rows, Survey
from jaxem.trees import PyTree, zeros_like

LogJoint = Callable[[Any, Any, Array], Array]

# As many blocks as an estimate of the Fisher information needs.
MIN_BLOCKS = 32


class Subject(NamedTuple):
    """What a latent works on.

    Attributes:
        log_joint, statistics: the model's.
        digest: what the latent's `digest` returned; None outside a fit.
        key: the source of a stochastic latent's draws.
        scores: for an enumerated latent, the rows' log joint at the parameters in question, as tiles.
    """

    rows: Rows
    log_joint: LogJoint
    statistics: Callable[[Any, Any, Array], PyTree] | None
    digest: PyTree
    key: Array | None
    scores: Any = None


class Inferred(NamedTuple):
    """The outcome of a latent's E-step.

    Attributes:
        evidence: the weighted log-likelihood.
        belief: whatever the latent's `terms` and `maximize` need to know of the posterior.
        stats: for a real z, the expected sums that the model's closed form gets.
        marginals: for an enumerated z, each row's posterior, as tiles. The engine makes the sums from them.
        cancelled: the total size of the terms that cancel in the evidence, which errs by epsilon times it.
        beliefs: where the latent saw the data in parts, and its `terms` need each part's own belief: those, stacked,
            or a function that finds one again.
    """

    evidence: Array
    belief: PyTree = None
    stats: PyTree = None
    marginals: Array | None = None
    cancelled: Array | float = 0.0
    beliefs: PyTree = None


class Addends(NamedTuple):
    """A block's share of Q: the sum of `weights` times `scores(params)`, both (..., B).

    Scores and their derivatives must be finite, even where the weight is zero. `before` holds the scores at the
    E-step's parameters, if they are at hand.
    """

    weights: Array
    scores: Callable[[PyTree], Array]
    before: Array | None = None


class Term(NamedTuple):
    """A part of Q, summed over blocks of `size` rows. Each addend is the log density of one possible event.

    Attributes:
        active: whether the term counts, if only the running program can know.
        summary: the same up to a constant, from sufficient statistics. Its addends need not be events.
    """

    rows: Rows
    size: int
    read: Callable[[Block], Addends]
    active: Array | None = None
    summary: "Term | None" = None

    def total(self, function: Callable[["Term", Block], PyTree], min_blocks: int = 1) -> PyTree:
        """Return the sum of `function` over the blocks, or zeros if the term is not active."""

        def run() -> PyTree:
            size = min(self.size, -(-self.rows.size // min_blocks))
            return sum_blocks(functools.partial(function, self), self.rows, size)

        if self.active is None:
            return run()
        traced = jax.jit(run)
        return jax.lax.cond(self.active, traced, lambda: zeros_like(jax.eval_shape(traced)))

    @classmethod
    def of_table(cls, weights: Array, scores: Callable[[PyTree], Array]) -> "Term":
        """Return a term that reads no data."""
        rows = Rows(jnp.zeros(MIN_BLOCKS, weights.dtype), dtype=weights.dtype)

        def read(block: Block) -> Addends:
            shares = jnp.expand_dims(block.weights / MIN_BLOCKS, range(weights.ndim))
            return Addends(weights[..., None] * shares, lambda params: scores(params)[..., None])

        return cls(rows, MIN_BLOCKS, read)


class Answer(NamedTuple):
    """Log-likelihoods and what was asked, on axis 0 for each group if there are groups, and else for each row.

    Along a sequence, a row's log-likelihood is given the rows before it.
    """

    log_evidence: Array
    values: PyTree


class Normal(NamedTuple):
    """The mean and the covariance of a real variable."""

    mean: Array
    covariance: Array


class Latent:
    """The base of all latents. Subclass it as a frozen dataclass, so that models compare by value.

    Attributes:
        num_values: the number of components; a real z counts as one.
        hard: whether each row goes wholly to one value.
        approximate: whether the E-step has an error of its own, so that the objective may fall.
        marginalizes: whether it integrates missing entries out itself, and so needs `Rows.gaps`.
    """

    if TYPE_CHECKING:

        @property
        def num_values(self) -> int: ...
        @property
        def hard(self) -> bool: ...

    else:
        num_values, hard = 1, False
    approximate = False
    marginalizes = False

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        """The constraints of the parameters that the latent itself reads."""
        return {}

    def default_tolerance(self, dtype: jnp.dtype) -> float:
        """Return a distance from the maximum that is far below any standard error, and that a fit can still reach."""
        return 3e-4 if self.hard else 5e-5 if dtype == jnp.float32 else 1e-8

    def structure(self, given: PyTree) -> dict[str, Array]:
        """Return parameters for a restart that forbid what the `given` ones forbid."""
        return {}

    def digest(self, rows: Rows, survey: Survey) -> PyTree:
        """Return what a fit needs to compute only once."""
        return None

    def probe(self, subject: Subject, params: PyTree, row: PyTree) -> Array | float:
        """Call the latent's functions on one row, and refuse wrong shapes. The result depends on all of them."""
        return 0.0

    def expect(self, subject: Subject, params: PyTree, previous: PyTree) -> Inferred:
        """Run the E-step. A stochastic latent gets its `previous` belief, or None at the start."""
        raise NotImplementedError

    def unguarded(self) -> "Latent":
        """Return a twin that is cheaper to differentiate, but whose evidence or derivatives may come out NaN."""
        return self

    def footprint(self, rows: Rows) -> int:
        """Return about how many numbers the E-step holds for each of these rows."""
        return self.num_values

    def pooled(self, belief: PyTree) -> PyTree:
        """Return what of a belief adds up over parts of the data, with None in place of the rest."""
        return belief

    def increment(self, total: Inferred, more: Inferred) -> Inferred:
        """Return what one more part's pooled E-step adds to the total so far, which begins as zeros."""
        return more

    def terms(self, subject: Subject, belief: PyTree) -> list[Term]:
        """Return the parts of Q that the model's form does not have: for a real z, all of it."""
        return []

    def log_prior(self, params: PyTree) -> Array | float:
        """Return the log density of a prior that `maximize` takes into account."""
        return 0.0

    def maximize(self, params: PyTree, belief: PyTree) -> dict[str, Array]:
        """Return the latent's own parameters that have a closed form."""
        return {}

    def log_evidence(self, subject: Subject, params: PyTree) -> Answer:
        """Answer with no values."""
        return Answer(self.posterior(subject, params).log_evidence, None)

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        """Answer with probabilities, or with a `Normal`."""
        raise NotImplementedError

    def mode(self, subject: Subject, params: PyTree) -> Answer:
        """Answer with the most probable z."""
        raise NotImplementedError

    def impute(self, subject: Subject, params: PyTree) -> Answer:
        """Answer with the data, each NaN replaced by its expectation. For an enumerated z, the form does that."""
        raise ValueError("model cannot impute: it does not say what its missing entries are expected to be.")


class Forecast(NamedTuple):
    """What lies ahead of a sequence, with steps on axis 0.

    Attributes:
        states: the probabilities of z, or its `Normal`.
        observations: the expected outcomes or their `Normal`; None if the model does not say.
    """

    states: PyTree
    observations: PyTree


class Sequential(Latent):
    """A latent whose rows are the steps of sequences, in `Lanes`.

    Attributes:
        lags: how many earlier outcomes each row holds behind its own, on a new leading axis.
        spreads: whether it joins cut lanes through `relay`, so that one sequence can lie on several devices.
    """

    lags = 0
    spreads = False

    def lane_costs(self, data: PyTree) -> tuple[int, float]:
        """Return how many numbers a lane's state holds, and the flops a step that cutting a sequence adds."""
        raise NotImplementedError

    def filtered(self, subject: Subject, params: PyTree) -> Answer:
        """Answer like `posterior`, but given only the steps so far."""
        raise NotImplementedError

    def pairs(self, subject: Subject, params: PyTree) -> Answer:
        """Answer with the joint probabilities, or the covariance, of the previous z and this one; 0 at a first step."""
        raise NotImplementedError

    def draw(self, subject: Subject, params: PyTree, keys: Array) -> Answer:
        """Answer with a path from the posterior for each key, on axis 1."""
        raise NotImplementedError

    def forecast(self, params: PyTree, state: PyTree, row: PyTree, future: PyTree, fill: Any) -> Forecast:
        """Look ahead from one sequence's last filtered `state` and `row`.

        `future` holds the coming rows, with NaN for outcomes. `fill(rows, probabilities)` returns the outcomes that
        the form expects, or is None.
        """
        raise NotImplementedError

    def simulate(self, params: PyTree, keys: Array, given: PyTree, emit: Any) -> tuple[PyTree, Array]:
        """Draw one sequence with a step for each key. `emit(key, z, given, past)` is the model's hook, or None."""
        raise NotImplementedError


def scalar_from(hook: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, and refuse a result that is not one number."""
    try:
        value = function(*arguments)
    except KeyError as error:
        raise ValueError(f"init or data lacks {error}, which {hook} looks up.") from error
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        found = f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ValueError(f"{hook} must return a scalar, but it returned {found}. Sum its terms.")
    return value
