"""A model with its data: everything that stays the same from one step to the next."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from jaxem.automatic.expanded import Expanded, ExpandedForm
from jaxem.engine.coordinates import Space
from jaxem.engine.general import GeneralForm
from jaxem.form import Form, Params, Summary
from jaxem.latents.discrete import Enumerated
from jaxem.latents.latent import Subject
from jaxem.model import Model
from jaxem.reduction import Block, block_size, sum_blocks, take, weighted, whole
from jaxem.rows import Lanes, Rows, Survey
from jaxem.tracing import differentiated_as
from jaxem.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """What the E-step and the M-step work on.

    Attributes:
        summary: what the form derives from the data.
        digest: what the latent derives from it.
        key: the source of a stochastic latent's draws.
        constant: the weighted sum of the form's base.
        floored: (K,) the values of z that the form's penalty applies to; None for all.
        expanded: the expansion of the form's remainder, if the problem is to take the fast path.
        guarded: whether to fall back on the general path where the fast one fails, and not to answer NaN.
        vetted: whether the fast path checks every score, as it must where no statistics follow.
        optimizer: the user's, for the gradient M-step, with the number of its updates in one M-step.
    """

    model: Model = field(metadata={"static": True})
    rows: Rows
    survey: Survey
    space: Space
    summary: Summary = None
    digest: PyTree = None
    key: Array | None = None
    constant: Array | float = 0.0
    floored: Array | None = None
    expanded: Expanded | None = None
    guarded: bool = field(default=False, metadata={"static": True})
    vetted: bool = field(default=False, metadata={"static": True})
    optimizer: optax.GradientTransformation | None = field(default=None, metadata={"static": True})
    optimizer_steps: int = field(default=10, metadata={"static": True})

    @property
    def form(self) -> Form:
        """The model's fast form, or the general one."""
        return self.model.form or GeneralForm(self.model)

    @property
    def scorer(self) -> Form:
        """The form whose base, kernels and remainder score the rows. While guarded, only the general path is safe."""
        if self.expanded is None or self.guarded:
            return self.form
        return ExpandedForm(self.form, self.expanded, self.vetted)

    @property
    def fast_path(self) -> Array | bool:
        """Whether the E-step runs on sufficient statistics alone."""
        return self.scorer.remainder is None and (self.is_enumerated or self.model.form is not None)

    @property
    def is_enumerated(self) -> bool:
        """Whether the form scores every row for every value of z."""
        return isinstance(self.model.latent, Enumerated)

    @property
    def is_local(self) -> bool:
        """Whether a block's scores alone give its posterior, so that the E-step is a single pass."""
        return self.is_enumerated and not self.rows.is_tied

    @property
    def is_piecewise(self) -> bool:
        """Whether the latent sees one part at a time, since it would hold something for each row of all it sees."""
        layout = self.rows.layout
        return layout is not None and layout.intact and (self.rows.is_tied or self.model.latent.approximate)

    @property
    def enumerated(self) -> Enumerated:
        """The latent, where it `is_enumerated`."""
        return cast(Enumerated, self.model.latent)

    @property
    def subject(self) -> Subject:
        """What the latent works on, without scores."""
        return Subject(self.rows, self.model.log_joint, self.model.statistics, self.digest, self.key)

    @property
    def eps(self) -> float:
        """The precision of the arithmetic."""
        return float(jnp.finfo(self.rows.dtype).eps)

    @property
    def is_large(self) -> bool:
        """Whether a pass is enough work to repay compiling a faster way to make it."""
        return self.rows.size * self.rows.num_columns * self.model.latent.num_values >= 1 << 17

    def with_gaps(self, gaps: int) -> "Problem":
        """Return the problem with a known bound on the missing entries of a row."""
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, gaps=gaps))

    def with_posterior(self, tiles: Any) -> "Problem":
        """Return the problem with each row's posterior known, unless it is None. A stream's may be a function."""
        if tiles is None:
            return self
        if isinstance(tiles, Partial):
            tiles = Partial(tiles.func, *tiles.args, self.with_data_of(None))
        return dataclasses.replace(self, rows=dataclasses.replace(self.rows, posterior=tiles))

    def with_data_of(self, other: "Problem | None") -> "Problem":
        """Return the problem with another's rows, or with none, but with its own origin."""
        rows = Rows(None) if other is None else other.rows
        return dataclasses.replace(self, rows=dataclasses.replace(rows, origin=self.rows.origin))

    def on_sample(self) -> "Problem":
        """Return the problem with the survey's sample in place of the data: as one sequence, or with no groups."""
        rows = Rows(self.survey.sample, gaps=self.rows.gaps, dtype=self.rows.dtype)
        if self.rows.lanes is not None:
            rows = dataclasses.replace(rows, lanes=Lanes(jnp.arange(rows.size)[:, None], cut=False))
        survey = dataclasses.replace(self.survey, total=jnp.asarray(rows.size, rows.dtype))
        return dataclasses.replace(self, rows=rows, survey=survey)

    def sample(self, size: int) -> Block:
        """Return `size` rows of the survey's sample, which has at least 512."""
        rows = self.on_sample().rows
        return whole(take(rows, lambda leaf: leaf[:: len(leaf) // size][:size]))

    def log_prior(self, params: Params) -> Array:
        """Return the log priors of the model, its form and its latent together."""
        total = self.form.log_prior(params, self.summary) + self.model.latent.log_prior(params)
        total = jnp.asarray(total, self.rows.dtype)
        if self.model.log_prior is None:
            return total
        return total + jnp.asarray(self.model.log_prior(self.outward(params)), self.rows.dtype)

    def inward(self, params: Params) -> Params:
        """Move the user's parameters to the origin that the rows are read from."""
        if self.rows.origin is None:
            return params
        return self.form.translate(params, jax.tree.map(jnp.negative, self.rows.origin))

    def outward(self, params: Params) -> Params:
        """Undo `inward`."""
        return params if self.rows.origin is None else self.form.translate(params, self.rows.origin)

    def restore(self, params: Params, start: Params) -> Params:
        """Like `outward`, but entries that have not moved since the user's `start` keep its exact values."""
        if self.rows.origin is None:
            return params
        moved, kept = self.outward(params), jax.tree.map(jnp.equal, params, self.inward(start))
        return differentiated_as(jax.tree.map(jnp.where, kept, start, moved), moved)


def summarized(problem: Problem) -> Problem:
    """Fill in what derives from the data, and move to the form's origin.

    Far from zero, a parameter's rounding would swallow the small steps of a slow fit.
    """
    form, rows, survey = problem.form, problem.rows, problem.survey
    origin = jax.lax.stop_gradient(form.origin(survey, problem.space.touched_names))
    if origin is not None:
        rows = dataclasses.replace(rows, origin=origin)
        survey = dataclasses.replace(
            survey,
            means=jax.tree.map(jnp.subtract, survey.means, origin),
            sample=jax.tree.map(lambda x, origin: x - origin[None], survey.sample, origin),
        )

    constant = jnp.zeros((), rows.dtype)
    if jax.eval_shape(form.base, survey.sample) is not None:
        constant = summed_base(form.base, rows)
    summary = form.summarize(survey, problem.model.latent.num_values)
    digest = problem.model.latent.digest(rows, survey)
    return dataclasses.replace(problem, rows=rows, survey=survey, summary=summary, digest=digest, constant=constant)


def summed_base(base: Callable[[PyTree], Any], rows: Rows) -> Array:
    """Return the weighted sum of a function of the rows alone."""
    size = block_size(rows.size, 4 * rows.num_columns)
    return sum_blocks(lambda block: weighted(base(block.rows.data), block.weights).sum(), rows, size)
