"""The gamma family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.constraints import Constraint, positive
from jaxem.families.family import PRIOR_STRENGTH, Partition, prior_strength
from jaxem.families.floors import variance_floor
from jaxem.families.independent import Independent
from jaxem.families.saddlepoint import deviance, log_or_zero, saturated, stirling_error
from jaxem.form import Kernel, Params, Setting, Shapes, Statistics, cancellation_limit, ratio_or, smallest_count
from jaxem.latents.discrete import Posterior
from jaxem.rows import Survey

_NEWTON_STEPS = 5


class Spread(NamedTuple):
    """The weight of some positive values, their mean, and the gap log(mean x) - mean(log x)."""

    observed: Array
    means: Array
    gaps: Array


class Gaps(NamedTuple):
    """From the data: the floor on a `Spread`'s gaps, (D,), and the prior's pseudo-row, (1, D)."""

    floor: Array
    prior: Spread


@dataclass(frozen=True)
class Gamma(Independent):
    """Independent positive values, with `shapes` and `rates`, both (K, D). The mean is their ratio.

    A component could collapse onto one value, so a fit pays a tiny penalty in proportion to each shape: a
    floor on the variance of log x. The conjugate prior adds `prior_strength` rows that are spread like the
    column.
    """

    @property
    def constraints(self) -> Mapping[str, Constraint]:
        return {"shapes": positive, "rates": positive}

    @property
    def shapes(self) -> Shapes:
        return {"shapes": ("K", "D"), "rates": ("K", "D")}

    @property
    def requirement(self) -> str:
        return "a gamma outcome must be positive"

    @property
    def stand_in(self) -> float:
        return 1.0

    def supports(self, x: Array) -> Array:
        return x > 0

    def constants(self, x: Array) -> Array:
        return -jnp.log(x)

    def scores(self, params: Params, x: Array) -> Array:
        shapes, rates = params["shapes"][:, :, None], params["rates"][:, :, None]
        return _peak(shapes) - deviance(shapes, rates * x[None])

    def expected(self, params: Params) -> Array:
        return params["shapes"] / params["rates"]

    def sample(self, params: Params, key: Array, z: Array, given: None) -> Array:
        shapes = params["shapes"][z]
        draws = jax.random.gamma(key, shapes, dtype=shapes.dtype) / params["rates"][z]
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def embed(self, data: Array, weights: Array) -> Array:
        return jnp.where(jnp.isnan(data), jnp.nan, log_or_zero(data))

    def centres(self, given: Params) -> Array | None:
        return jnp.log(self.expected(given)) if "shapes" in given and "rates" in given else None

    def start(self, partition: Partition, given: Params, summary: Gaps) -> dict[str, Array]:
        means = partition.means(partition.data)
        means = jnp.where(means > 0, means, 1)
        entries, seen = (array.T for array in self.entries(partition.data))
        gaps = partition.means(jnp.where(seen, _gap(entries, means[partition.groups]), jnp.nan), pull=0.02)
        shapes = given["rates"] * means if "rates" in given else _rough_shapes(gaps + summary.floor[None])
        shapes = given.get("shapes", shapes)
        return {"shapes": shapes, "rates": shapes / means}

    def summarize(self, survey: Survey, num_values: int) -> Gaps:
        means = jnp.where(survey.means > 0, survey.means, 1)[None]
        entries, seen = (array.T for array in self.entries(survey.sample))
        logs, zeros = jnp.where(seen, jnp.log(entries / means), jnp.nan), jnp.zeros_like(means[0])
        floor = 0.5 * variance_floor(logs, zeros, zeros, num_values)
        gaps = 0.5 * jnp.log1p(survey.variances[None] / means / means) + floor[None]
        return Gaps(floor, Spread(jnp.ones_like(means), means, gaps))

    def kernel(self, params: Params, setting: Setting) -> Kernel:
        pivot = self.expected(params)
        if setting.previous is not None:
            pivot = jnp.where(setting.previous.values.means > 0, setting.previous.values.means, pivot)
        pivot = lax.stop_gradient(pivot)

        def block(x: Array) -> tuple[Array, Callable[[Posterior], tuple[Array, ...]]]:
            entries, seen = self.entries(x)

            def accumulate(posterior: Posterior) -> tuple[Array, ...]:
                values, centres = entries[None], pivot[:, :, None]
                weights = jnp.where(seen[None], posterior.responsibilities[:, None], 0)
                terms = (1, values, values - centres, _gap(values, centres))
                return posterior.counts, *((weights * term).sum(2) for term in terms)

            return self.row_scores(params, x) + setting.offsets[:, None], accumulate

        def finish(sums: tuple[Array, ...]) -> tuple[Statistics, Array]:
            counts, observed = sums[:2]
            means = ratio_or(sums[2], observed, pivot)
            shifts, gaps = (ratio_or(total, observed, 0) for total in sums[3:])
            means = jnp.where(jnp.abs(shifts) < 0.5 * pivot, pivot + shifts, means)
            moved = deviance(jnp.ones_like(means), means / pivot, -shifts / pivot)
            far = moved > 30 * (gaps - moved) + 16 * jnp.finfo(means.dtype).eps ** 2
            return Statistics(counts, Spread(observed, means, jnp.maximum(gaps - moved, 0))), ~far.any()

        return Kernel(block, finish, 3 * pivot.size, jnp.sqrt(lax.stop_gradient(params["shapes"]).sum(1)))

    def fast_kernel(self, params: Params, setting: Setting) -> Kernel:
        shapes, expected = params["shapes"], self.expected(params)
        unit = lax.stop_gradient(jnp.exp(jnp.log(expected).mean(0, keepdims=True)))
        relative = expected / unit

        def features(x: Array) -> Array:
            return jnp.stack([x / unit.T, jnp.log(x / unit.T)])

        natural = jnp.stack([-shapes / relative, shapes], axis=1)
        kernel = self.linear_kernel(setting, features, natural, _peak(shapes) + shapes * (1 - jnp.log(relative)))

        def cancellation(shapes: Array, relative: Array) -> Array:
            return jnp.linalg.norm(lax.stop_gradient(shapes * (2 + jnp.abs(jnp.log(relative)))), axis=1)

        def finish(raw: Array) -> tuple[Statistics, Array]:
            counts, (sums, observed) = kernel.finish(raw)[0]
            means = ratio_or(sums[:, 0], observed, relative)
            gaps = jnp.log(means) - ratio_or(sums[:, 1], observed, jnp.log(means))
            refitted = jnp.where(observed > smallest_count(gaps.dtype), 0.5 / gaps, 0)
            accurate = (cancellation(refitted, means) < cancellation_limit(gaps.dtype)).all()
            return Statistics(counts, Spread(observed, means * unit, gaps)), accurate

        return Kernel(kernel.block, finish, kernel.width, cancellation(shapes, relative))

    def penalty(self, params: Params, summary: Gaps) -> Array:
        return params["shapes"] @ summary.floor

    def log_prior(self, params: Params, summary: Gaps) -> Array | float:
        return prior_strength(params) * _total_score(params, summary.prior) if PRIOR_STRENGTH in params else 0.0

    def q(self, params: Params, stats: Statistics) -> Array:
        return _total_score(params, stats.values)

    def maximize(self, params: Params, stats: Statistics, summary: Gaps, held: frozenset[str]) -> Params:
        observed, means, gaps = stats.values
        gaps += ratio_or(stats.counts[:, None], observed, 1) * summary.floor[None]
        if PRIOR_STRENGTH in params:
            prior = summary.prior._replace(observed=prior_strength(params) * summary.prior.observed)
            observed, means, gaps = _pooled(Spread(observed, means, gaps), prior)
        if "shapes" in held:
            shapes = params["shapes"]
        else:
            shapes = _shapes_at(params["rates"] * means, gaps) if "rates" in held else _best_shapes(gaps)
        occupied = observed > smallest_count(observed.dtype)
        return {
            "shapes": jnp.where(occupied, shapes, params["shapes"]),
            "rates": jnp.where(occupied, shapes / means, params["rates"]),
        }

    def collapsed(self, params: Params, summary: Gaps) -> Array:
        return self.penalty(params, summary) > 0.125


def _gap(x: Array, mean: Array) -> Array:
    """Return x / mean - 1 - log(x / mean)."""
    return deviance(jnp.ones_like(mean), x / mean, (mean - x) / mean)


def _peak(shapes: Array) -> Array:
    """Return the greatest log density of log x."""
    return saturated(shapes) + jnp.log(shapes)


def _total_score(params: Params, spread: Spread) -> Array:
    shapes = params["shapes"]
    scores = _peak(shapes) - shapes * spread.gaps - deviance(shapes, params["rates"] * spread.means)
    return (spread.observed * scores).sum()


def _pooled(first: Spread, second: Spread) -> Spread:
    observed = first.observed + second.observed
    shares = ratio_or(first.observed, observed, 1), ratio_or(second.observed, observed, 0)
    means = shares[0] * first.means + shares[1] * second.means
    gaps = [part.gaps + _gap(part.means, means) for part in (first, second)]
    return Spread(observed, means, shares[0] * gaps[0] + shares[1] * gaps[1])


def _expected_gaps(shapes: Array) -> Array:
    """Return log a - ψ(a), without the cancellation of those terms."""
    return 0.5 / shapes - jax.jvp(stirling_error, (shapes,), (jnp.ones_like(shapes),))[1]


def _rough_shapes(gaps: Array) -> Array:
    """Invert `_expected_gaps` to within 2% (Minka, 2002)."""
    root = jnp.sqrt((gaps - 3) ** 2 + 24 * gaps)
    return jnp.where(gaps < 3, (3 - gaps + root) / (12 * gaps), 2 / (jnp.abs(gaps - 3) + root))


def _best_shapes(gaps: Array) -> Array:
    return _newton(lambda shapes: _expected_gaps(shapes) / gaps - 1, _rough_shapes(gaps))


def _shapes_at(scaled_means: Array, gaps: Array) -> Array:
    """Return the best shapes for held rates, given the means times those rates, by inverting ψ."""
    target = jnp.log(scaled_means) - gaps
    guess = jnp.where(target > -2.22, jnp.exp(target) + 0.5, -1 / (jnp.minimum(target, -2.22) + 0.5772))
    return _newton(lambda shapes: _expected_gaps(shapes) - gaps - jnp.log(shapes / scaled_means), guess)


def _newton(residual: Callable[[Array], Array], shapes: Array) -> Array:
    """Find the roots by steps in the logarithm, of at most one."""

    def improve(shapes: Array, _: None) -> tuple[Array, None]:
        value, slope = jax.jvp(residual, (shapes,), (shapes,))
        return shapes * jnp.exp(jnp.clip(-value / slope, -1, 1)), None

    return lax.scan(improve, shapes, length=_NEWTON_STEPS)[0]
