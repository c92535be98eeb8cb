"""Whether a fast form, or a linear Gaussian system, is the `log_joint` that it stands for, on a sample of the rows."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.analysis.checking.report import Finding
from jaxem.engine.compiling import compiled
from jaxem.engine.coordinates import Chart
from jaxem.engine.problem import Problem
from jaxem.engine.scoring import infer, is_trusted, remainder_scores
from jaxem.form import Kernel, Params, Setting
from jaxem.latents.discrete import IMPOSSIBLE
from jaxem.latents.kalman import LinearGaussian
from jaxem.rows import as_matrix


def check_form(problem: Problem, params: Params) -> Iterator[Finding]:
    """Compare each kernel's scores with `log_joint`, and the slope of the form's Q with that of the scores."""
    if problem.model.form is None or not problem.is_enumerated:
        return
    errors = jax.device_get(compiled(_compare, outermost=True)(problem, params))
    for hook, (error, tilts) in zip(("kernel", "fast_kernel"), errors, strict=False):
        if not error < 1:
            message = f"the form's {hook} disagrees with log_joint: base, scores and remainder must add up to it."
            yield Finding("form", message)
        elif names := [trees.name("params", path) for path, tilt in trees.by_path(tilts).items() if np.any(tilt > 1)]:
            message = (
                f"the form's q, on the statistics of its {hook}, disagrees with log_joint along {', '.join(names)}."
            )
            yield Finding("form", message)


def check_system(problem: Problem, params: Params) -> Iterator[Finding]:
    """Compare `log_joint` with the density of the outcomes that a linear Gaussian system implies."""
    if isinstance(problem.model.latent, LinearGaussian) and compiled(_differs, outermost=True)(problem, params):
        yield Finding(
            "form",
            "log_joint disagrees with the latent's system, which alone defines the model that is fitted. It must be "
            "the log density of y given z and x under the emission matrices, as the latent's own log_joint is.",
        )


def _differs(problem: Problem, params: Params) -> Array:
    """Look only at complete rows: nothing asks a user's function to mask the others."""
    latent, x, dtype = problem.model.latent, problem.sample(64).rows.data, problem.rows.dtype
    assert isinstance(latent, LinearGaussian)
    size = len(jnp.atleast_1d(jnp.asarray(latent.system(params)["dynamics"])))
    states = jnp.cos(jnp.arange(64 * size, dtype=dtype) ** 2).reshape(64, size)
    found, wanted = (
        jax.vmap(each, (None, 0, 0))(params, x, states) for each in (problem.model.log_joint, latent.log_joint)
    )
    comparable = jnp.isfinite(wanted) & ~jnp.isnan(as_matrix(x, dtype)).any(1)
    return (comparable & ~(jnp.abs(found - wanted) <= problem.eps**0.4 * (1 + jnp.abs(wanted)))).any()


def _compare(problem: Problem, params: Params) -> list[tuple[Array, Params]]:
    """Return the errors of each kernel, in units of what rounding could explain."""
    form, block, dtype = problem.form, problem.sample(256), problem.rows.dtype
    x, chart = block.rows.data, Chart(problem.space, params, dtype)
    setting = Setting(jnp.zeros(problem.model.latent.num_values, dtype), problem.rows.gaps or 0)
    base, remainder = form.base(x), remainder_scores(problem, params, block)
    wanted = problem.enumerated.tabulate_all(problem.model.log_joint, params, x)
    possible = wanted > 0.1 * IMPOSSIBLE

    def compare(kernel: Kernel) -> tuple[Array, Params]:
        scores, accumulate = kernel.block(x)
        posterior = infer(problem, scores + remainder, block)
        stats, accurate = kernel.finish(accumulate(posterior))
        found = posterior.scores if base is None else posterior.scores + base[None]
        cancellation = kernel.cancellation(stats) if callable(kernel.cancellation) else kernel.cancellation
        sizes = 1 + jnp.abs(wanted) + jnp.abs(scores) + jnp.reshape(cancellation, (-1, 1))
        errors = jnp.where(possible, jnp.abs(found - wanted) / (problem.eps**0.6 * sizes), 2 * (found > -1e20))

        def slope(weights: Array) -> Array:
            def total(position: Array) -> Array:
                return jnp.where(possible, weights * form.kernel(chart.params(position), setting).block(x)[0], 0).sum()

            return jax.grad(total)(chart.origin)

        signs = jnp.cos(jnp.arange(8 * wanted.size, dtype=dtype) ** 2).reshape(8, *wanted.shape)
        slopes = jax.vmap(slope)(posterior.responsibilities[None] * jnp.concatenate([jnp.ones_like(signs[:1]), signs]))
        tilts = jnp.abs(
            slopes[0] - jax.grad(lambda at: jnp.asarray(form.q(chart.params(at), stats), dtype))(chart.origin)
        )
        # An entry that few rows bear on is measured against its own size, or on a logarithmic scale against one row.
        slack = 0.1 * jnp.abs(slopes).max(0) + 1e-2 / jnp.where(chart.inward != 0, 1, jnp.abs(chart.origin))
        return jnp.where(jnp.isnan(errors), 2, errors).max(), chart.as_tree(jnp.where(accurate, tilts / slack, 0))

    errors = [compare(form.kernel(params, setting))]
    fast = form.fast_kernel(params, setting)
    if fast is not None and fast.rescore is None:
        errors.append(jax.tree.map(lambda error: jnp.where(is_trusted(problem, fast), error, 0), compare(fast)))
    return errors
