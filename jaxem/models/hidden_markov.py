"""Hidden Markov models of any family."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.engine.stretches import Stretches
from jaxem.families.family import Family, Partition, prior_strength
from jaxem.form import Params, Setting, Shapes, Summary
from jaxem.latents.discrete import Discrete
from jaxem.latents.markov.chain import MarkovChain
from jaxem.latents.markov.nested import NestedChain
from jaxem.model import Model
from jaxem.models import covariates as driving
from jaxem.models import regimes
from jaxem.models.components import Components, model_of
from jaxem.models.seeding import cluster
from jaxem.reduction import Block, block_size, map_blocks
from jaxem.rows import Rows
from jaxem.tracing import shortcut
from jaxem.trees import PyTree

# The share of each row of the starting transitions that goes to staying, beyond chance.
_STICKINESS = 0.5
# With more states times columns, single steps say enough, and further clusterings would cost more than a fit.
_FEW_ENTRIES = 256


def hmm(
    family: Family,
    num_states: int,
    *,
    mixture: int = 1,
    covariates: bool = False,
    prior: bool = False,
    log_prior: Callable[[Params], Array] | None = None,
) -> Model:
    """Return a hidden Markov model: its parameters are `initial` (K,), `transitions` (K, K) and the family's.

    Args:
        mixture: with M above 1, each state emits from a mixture with `weights` (K, M). The family then has K M
            components, of which state k owns those from k M on.
        covariates: whether the transitions depend on data {"x": (T, P), "y": outcomes}. In place of `transitions`,
            `transition_intercepts` (K, K - 1) + `transition_coefficients` (K, K - 1, P) · x are the log odds of
            each state against state 0, by the state before.
        prior: whether to use the conjugate prior. It adds `params["prior_strength"]` to every count of the chain,
            and is worth as many rows to each component: a fixed parameter, 1 unless `init` says otherwise.
        log_prior: any other log prior density of the parameters.
    """
    if not isinstance(mixture, Integral) or mixture < 1:
        raise ValueError(f"mixture must be a positive integer, but it is {mixture!r}.")
    latent = MarkovChain(
        num_states,
        log_transition=driving.log_transition if covariates else None,
        pseudo_counts=prior_strength if prior else None,
    )
    form = States(family, int(num_states * mixture), prior, int(mixture))
    latent = dataclasses.replace(latent, lags=family.lags)
    if covariates:
        form = dataclasses.replace(form, family=driving.Driven(family))
    if mixture > 1:
        latent = NestedChain(**vars(latent) | {"num_values": form.num_components}, num_parts=int(mixture))
    return model_of(form, latent, log_prior, sample=form.emit)


@dataclass(frozen=True)
class States(Components):
    """The emissions of a hidden Markov model, with `num_parts` components to a state."""

    num_parts: int

    @property
    def shapes(self) -> Shapes | None:
        size, own = self.num_components // self.num_parts, super().shapes
        driven = isinstance(self.family, driving.Driven)
        chain = driving.transition_shapes(size) if driven else {"transitions": (size, size)}
        weights = {"weights": (size, self.num_parts)} if self.num_parts > 1 else {}
        return own and {"initial": (size,), **chain, **weights, **own}

    def start(  # type: ignore[override]
        self,
        key: Array,
        data: PyTree,
        weights: Array,
        labels: Array | None,
        given: Params,
        summary: Summary,
        gaps: int | None,
        stretches: Stretches | None,
    ) -> Params:
        """Start as a mixture does, unless the order of the steps suggests better groups, or numbers for them."""
        points, centres = self.family.anchored(data, weights, given)
        if stretches is None or centres is not None:
            return super().start(key, data, weights, labels, given, summary, gaps)
        size, views = self.num_components, self.family.views(data, weights)
        local = views is None and self.num_parts == 1 and points.shape[1] * size <= _FEW_ENTRIES
        if local:
            steps = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), stretches.data)
            around = self.family.embed(steps, jnp.tile(weights, len(stretches.inside))).reshape(-1, *points.shape)
            views = regimes.local_views(points, around, stretches, weights)

        def attempt(points: Array) -> tuple[Array, Array, Params]:
            groups = self.groups(key, points, weights, labels, centres=None, complete=gaps == 0)
            return groups, *self.from_groups(Partition(data, weights, groups, size), given, summary)

        def judged(view: tuple[Array, Array]) -> tuple[tuple[Array, Array, Params], Array]:
            _, shares, params = found = attempt(view[0])
            score = functools.partial(self._scores, lax.stop_gradient(params | given), gaps)
            return found, regimes.merit(
                score, stretches, weights, lax.stop_gradient(shares).reshape(-1, self.num_parts).sum(1), view[1]
            )

        if views is None:
            groups, shares, params = attempt(points)
        else:
            attempts, merits = lax.map(judged, (lax.stop_gradient(views), local & (jnp.arange(len(views)) > 0)))
            groups, shares, params = jax.tree.map(lambda leaf: leaf[jnp.argmax(merits)], attempts)
        if "transitions" in given and labels is None and not given.keys() & params.keys():
            score = functools.partial(self._scores, lax.stop_gradient(params), gaps)
            states, parts = divmod(groups, self.num_parts)
            states = regimes.renumbered(states, score, stretches, *lax.stop_gradient((weights, given["transitions"])))
            groups = states * self.num_parts + parts
            shares, params = self.from_groups(Partition(data, weights, groups, size), given, summary)
        return self.completed(shares, params, data)

    def _scores(self, params: Params, gaps: int | None, data: PyTree, labels: Array | None) -> Array:
        """Return the rows' log densities in each state, (K, M), up to a term that no parameter changes."""
        rows, latent = Rows(data, None, labels, dtype=jax.tree.leaves(data)[0].dtype), Discrete(self.num_components)

        def with_gaps(gaps: int) -> Array:
            kernel = self.kernel(params, Setting(jnp.zeros(self.num_components, rows.dtype), gaps))

            def visit(block: Block) -> Array:
                x = block.rows.data
                rest = 0 if self.remainder is None else latent.tabulate_all(self.remainder, params, x)
                scores = jnp.broadcast_to(kernel.block(x)[0] + rest, (self.num_components, block.rows.size))
                scores = jax.nn.logsumexp(scores.reshape(-1, self.num_parts, block.rows.size), axis=1)
                return Discrete(len(scores)).restrict(scores, block.rows).astype(rows.dtype).T

            return map_blocks(visit, rows, block_size(rows.size, kernel.width + self.num_components)).T

        if gaps is not None:
            return with_gaps(gaps)
        return shortcut(trees.all_finite(data), lambda: with_gaps(0), lambda: with_gaps(rows.num_columns))

    def groups(self, key: Array, points: Array, weights: Array, labels: Array | None, **options: object) -> Array:
        """Cluster the rows into states, and then each state's into its parts."""
        if self.num_parts == 1 or options["centres"] is not None:
            return super().groups(key, points, weights, labels if self.num_parts == 1 else None, **options)
        size, complete = self.num_components // self.num_parts, bool(options["complete"])
        states = cluster(key, points, weights, size, labels=labels, complete=complete)

        def parts_of(state: Array) -> Array:
            own = jnp.where((states == state) | ~(states == state).any(), weights, 0)
            return cluster(key, points, own, self.num_parts, complete=complete, tries=1)

        return states * self.num_parts + lax.map(parts_of, jnp.arange(size))[states, jnp.arange(len(states))]

    def mixing(self, shares: Array, data: PyTree) -> Params:
        parts = shares.reshape(-1, self.num_parts)
        initial = parts.sum(1)
        transitions = _STICKINESS * jnp.eye(len(initial), dtype=initial.dtype) + (1 - _STICKINESS) * initial[None]
        chain = {"transitions": transitions}
        if isinstance(self.family, driving.Driven):
            chain = driving.without_effect(transitions, data["x"].shape[1])
        return {"initial": initial, **chain} | ({"weights": parts / initial[:, None]} if self.num_parts > 1 else {})

    def emit(self, params: Params, key: Array, z: Array, given: PyTree, past: Array | None) -> PyTree:
        """Draw one observation from component z."""
        if isinstance(self.family, driving.Driven):
            return self.family.emit(params, key, z, given, past)
        return self.family.sample(params, key, z, past if self.family.lags else given)
