"""One grid of a scalar z for all rows, where the log joint is `h(x) + W(params, z) · φ(x)`.

W is then needed once a node and not once a row, the E-step is two products, and Q has sufficient statistics. On a
smooth bell the trapezoid rule is exact to rounding once its spacing is about the bell's deviation. Every row is
checked for that, and for lying inside the grid.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.automatic.expansion import Expansion, expand
from jaxem.form import cancellation_limit
from jaxem.latents.discrete import IMPOSSIBLE
from jaxem.latents.integrand import Integrand
from jaxem.latents.latent import Addends, Term
from jaxem.latents.modes import rough_peaks
from jaxem.reduction import Block, block_size, sum_blocks, weighted
from jaxem.rows import Rows
from jaxem.tracing import without_derivatives
from jaxem.trees import PyTree

Score = Callable[[PyTree, PyTree, Array], Array]

_NODES = 64
_SAMPLE = 256
# The grid reaches this many deviations of z to each side, and widens towards the ends, as posteriors tend to.
_REACH, _WARP = 8.0, 2.0
# Less work than this does not repay compiling a second E-step.
_LEAST_ENTRIES, _LEAST_ROWS = 1 << 15, 1024


class Sums(NamedTuple):
    """The totals of a pass.

    Attributes:
        features: (G, F) the expected sums at each node.
        cancelled: the size of the terms that may cancel.
        error: an estimate of the rule's error in the evidence.
        lost: the number of rows that the grid does not cover or resolve.
    """

    evidence: Array
    features: Array
    cancelled: Array
    error: Array
    lost: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grid:
    """Nodes, (G, 1), and their log weights, placed for the posteriors at the `anchor`."""

    expansion: Expansion = field(metadata={"static": True})
    anchor: PyTree
    centres: Array
    nodes: Array
    log_weights: Array

    def natural(self, params: PyTree) -> Array:
        """Return W, (G, F)."""
        return self.expansion.natural((params, self.nodes), jnp.arange(_NODES), self.centres)

    def total(self, rows: Rows) -> Sums:
        """Run the E-step at the anchor."""
        natural, delicate = self.natural(self.anchor), np.flatnonzero(self.expansion.delicate)
        places = jnp.arange(_NODES, dtype=rows.dtype) - _NODES // 2
        live = jnp.pad(self.log_weights > IMPOSSIBLE, 1)
        probes = jnp.stack([places, places**2, (~live[:-2] | ~live[2:]).astype(rows.dtype)])

        def visit(block: Block) -> Sums:
            features, base = self._read(block)
            probabilities, evidence = self._infer(natural @ features)
            mean, square, outside = probes @ probabilities
            error = outside + 2 * jnp.exp(-2 * jnp.pi**2 * (square - mean**2))
            shares = probabilities * block.weights[None]
            return Sums(
                evidence=weighted(evidence + base, block.weights).sum(),
                features=shares @ features.T,
                cancelled=(jnp.abs(natural[:, delicate]) * (shares @ jnp.abs(features[delicate]).T)).sum(),
                error=weighted(error, block.weights).sum(),
                lost=(~(error < 1e-2) & (block.weights != 0)).sum(dtype=rows.dtype),
            )

        return sum_blocks(visit, rows, self._size(rows))

    def is_accurate(self, rows: Rows, sums: Sums) -> Array:
        """Tell whether the sums are as good as those of each row's own rule."""
        total, eps = rows.row_weights.sum(), float(jnp.finfo(rows.dtype).eps)
        finite = jnp.isfinite(sums.evidence) & jnp.isfinite(sums.features).all()
        small = (sums.error < eps**0.85 * total) & (sums.cancelled < cancellation_limit(rows.dtype) * total)
        return finite & small & (sums.lost == 0)

    def term(self, rows: Rows, sums: Array, active: Array) -> Term:
        """Return Q, given the expected sums of the features."""
        before = self.natural(self.anchor)

        def read(block: Block) -> Addends:
            features, base = self._read(block)
            weights = self._infer(before @ features)[0] * block.weights[None]
            base = jnp.where(block.weights != 0, base, 0)[None]
            return Addends(weights, lambda params: self.natural(params) @ features + base)

        def summary(_: Block) -> Addends:
            return Addends(sums, self.natural, before)

        return Term(
            rows, self._size(rows), read, active, Term(Rows(jnp.zeros(1), dtype=rows.dtype), 1, summary, active)
        )

    def _read(self, block: Block) -> tuple[Array, Array]:
        return self.expansion.features(block.rows.data, self.centres), self.expansion.base(block.rows.data)

    def _infer(self, scores: Array) -> tuple[Array, Array]:
        scores += self.log_weights[:, None]
        top = lax.stop_gradient(scores).max(0)
        # Products with denormal numbers are slow.
        unnormalized = jnp.where(scores - top[None] < -50, 0, jnp.exp(scores - top[None]))
        total = unnormalized.sum(0)
        return unnormalized * (1 / total)[None], top + jnp.log(total)

    def _size(self, rows: Rows) -> int:
        return block_size(rows.size, _NODES + self.expansion.size)


def lay_grid(score: Score, params: PyTree, rows: Rows) -> Grid | None:
    """Place a grid by a sample of the rows, if they are many and `score(params, x, z)` has the form."""
    if rows.size < _LEAST_ROWS or rows.size * rows.num_columns < _LEAST_ENTRIES:
        return None
    sample = jax.tree.map(lambda leaf: leaf[:: rows.size // _SAMPLE][:_SAMPLE], rows.data)
    given, row = jax.eval_shape(
        lambda: ((params, jnp.zeros((_NODES, 1), rows.dtype)), jax.tree.map(lambda leaf: leaf[0], sample))
    )
    expansion = expand(lambda both, x, node: score(both[0], x, both[1][node]), given, row, rows.dtype)
    if isinstance(expansion, str):
        return None

    def place() -> tuple[Array, Array, Array]:
        integrand = Integrand(Rows(sample, dtype=rows.dtype), lambda x, z: score(params, x, z), lambda z: 0 * z[0])
        peaks = rough_peaks(integrand, 1)
        modes = jnp.where(peaks.level, peaks.mode[:, 0], jnp.nan)
        centre = jnp.nanmean(modes)
        unit = _WARP * jnp.sqrt(jnp.nanmean((modes - centre) ** 2 + peaks.root[:, 0, 0] ** 2))
        steps = np.linspace(-1, 1, _NODES) * np.arcsinh(_REACH / _WARP)
        nodes = (centre + unit * np.sinh(steps).astype(rows.dtype))[:, None]
        log_weights = jnp.log(unit * (np.cosh(steps) * (steps[1] - steps[0])).astype(rows.dtype))
        # Far from the origin, rounding would leave the nodes uneven.
        log_weights = jnp.where(jnp.abs(centre) < 16 * unit, log_weights, jnp.nan)
        grid = Grid(expansion, params, expansion.centres(sample), nodes, log_weights)
        live = jnp.isfinite(grid.natural(params)).all(1)
        return grid.centres, jnp.where(live[:, None], nodes, centre), jnp.where(live, log_weights, IMPOSSIBLE)

    return Grid(expansion, params, *without_derivatives(place))
