"""EM as one would write it in JAX and optax without a library: jitted, vectorized, and all rows at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy import stats

from benchmarks.tasks import LEARNING_RATE, UPDATES, Params, Run, Task
from jaxem import constraints

Fit = Callable[[Array, Params], Params]


def on_device(task: Task) -> tuple[Array, Params]:
    """Return the data and the start as JAX arrays."""
    jax.config.update("jax_enable_x64", task.dtype == "float64")
    return jax.block_until_ready(jax.device_put((task.data(), task.start())))


def jitted(fit: Fit, task: Task) -> Run:
    compiled, arguments = jax.jit(fit), on_device(task)
    return lambda: compiled(*arguments)


def differentiated(fit: Fit, task: Task) -> Run:
    """Return a call that also gives a loss of the parameters, and its gradient with respect to the data."""

    def loss(data: Array, start: Params) -> tuple[Array, Params]:
        params = fit(data, start)
        return sum(jnp.sum(value**2) for value in params.values()), params

    def with_gradient(data: Array, start: Params) -> Params:
        (value, params), gradient = jax.value_and_grad(loss, has_aux=True)(data, start)
        return {**params, "loss": value, "gradient": gradient}

    return jitted(with_gradient, task)


LOG_DENSITIES = {
    "norm": lambda params, x, z: stats.norm.logpdf(x, params["means"][z], params["scales"][z]).sum(),
    "cauchy": lambda params, x, z: stats.cauchy.logpdf(x, params["means"][z], params["scales"][z]).sum(),
    "diag": lambda params, x, z: stats.norm.logpdf(x, params["means"][z], jnp.sqrt(params["covariances"][z])).sum(),
    "full": lambda params, x, z: stats.multivariate_normal.logpdf(x, params["means"][z], params["covariances"][z]),
    "poisson": lambda params, x, z: stats.poisson.logpmf(x, params["rates"][z]).sum(),
}


def log_joint_of(family: str) -> Callable[[Params, Array, Array], Array]:
    """Return the `log_joint` that jaxem and the plain loop are both given."""
    return lambda params, x, z: jnp.log(params["weights"][z]) + LOG_DENSITIES[family](params, x, z)


def constraints_of(task: Task) -> dict[str, constraints.Constraint]:
    """Return the constraints of a user-written mixture."""
    rules = {
        "weights": constraints.simplex,
        "covariances": constraints.positive_definite if task.family == "full" else constraints.positive,
        **dict.fromkeys(["scales", "rates"], constraints.positive),
    }
    return {name: rule for name, rule in rules.items() if name in task.start()}


def adam(task: Task) -> Run:
    """EM whose M-step is a few Adam updates of the mean of Q, in free coordinates."""
    optimizer = optax.adam(LEARNING_RATE)
    log_joint, rules, values = log_joint_of(task.family), constraints_of(task), jnp.arange(task.k)

    def fit(data: Array, start: Params) -> Params:
        # With jaxem's coordinates, both take the same steps.
        def constrained(free: Params) -> Params:
            return free | {name: rule.from_free(free[name], start[name], None) for name, rule in rules.items()}

        def scores(free: Params) -> Array:
            params = constrained(free)
            if task.family == "full":
                # One matrix at a time, since batched LAPACK calls can deadlock on a CPU.
                return lax.map(lambda z: jax.vmap(log_joint, (None, 0, None))(params, data, z), values).T
            return jax.vmap(jax.vmap(log_joint, (None, None, 0)), (None, 0, None))(params, data, values)

        def step(_: int, state: tuple[Params, Any]) -> tuple[Params, Any]:
            posterior = jax.nn.softmax(scores(state[0]))

            def update(_: int, state: tuple[Params, Any]) -> tuple[Params, Any]:
                free, moments = state
                gradient = jax.grad(lambda free: -(posterior * scores(free)).sum() / task.n)(free)
                updates, moments = optimizer.update(gradient, moments)
                return optax.apply_updates(free, updates), moments

            return lax.fori_loop(0, UPDATES, update, state)

        free = start | {name: rule.to_free(start[name], None) for name, rule in rules.items()}
        return constrained(lax.fori_loop(0, task.steps, step, (free, optimizer.init(free)))[0])

    return jitted(fit, task)


def gradient(task: Task) -> Run:
    """Backpropagation through the closed-form steps of a Gaussian mixture."""

    def fit(data: Array, start: Params) -> Params:
        return lax.scan(lambda params, _: (_gaussian_step(params, data), None), start, length=task.steps)[0]

    return differentiated(fit, task)


def _gaussian_step(params: Params, data: Array) -> Params:
    # One matrix at a time: batched LAPACK calls that do not depend on each other can deadlock on a CPU.
    whiteners = lax.map(lambda covariance: jnp.linalg.inv(jnp.linalg.cholesky(covariance)), params["covariances"])
    white = whiteners @ (data.T[None] - params["means"][:, :, None])
    offsets = jnp.log(params["weights"]) + jnp.log(jnp.diagonal(whiteners, axis1=1, axis2=2)).sum(1)
    posterior = jax.nn.softmax(offsets[:, None] - 0.5 * (white**2).sum(1), axis=0)

    counts = posterior.sum(1)
    shares = posterior / counts[:, None]
    means = shares @ data
    deviations = data.T[None] - means[:, :, None]
    covariances = (shares[:, None] * deviations) @ deviations.mT
    return {"weights": counts / len(data), "means": means, "covariances": covariances}
