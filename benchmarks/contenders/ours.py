"""jaxem, always through the public `fit`."""

import itertools
from typing import Any

import jax
import optax
from jax import Array

import jaxem
from benchmarks.contenders import plain
from benchmarks.tasks import LEARNING_RATE, NUM_CATEGORIES, UPDATES, Params, Run, Task
from jaxem import families, models


def textbook(task: Task) -> Run:
    """A fixed number of steps from the common start."""
    return _eager(task, *plain.on_device(task), tol=0, max_steps=task.steps)


def from_numpy(task: Task) -> Run:
    """The same, with the data left in a NumPy array."""
    return _eager(task, task.data(), jax.device_put(task.start()), tol=0, max_steps=task.steps)


def adam(task: Task) -> Run:
    """A fixed number of steps whose M-step is Adam's, on the general path."""
    return _user_steps(task, user_model(task, automatic=False), adam=True)


def automatic_adam(task: Task) -> Run:
    """The same on the fast path."""
    return _user_steps(task, user_model(task), adam=True)


def automatic(task: Task) -> Run:
    """A fixed number of steps of a user-written mixture, with the default M-step."""
    return _user_steps(task, user_model(task), adam=False)


def automatic_chain(task: Task) -> Run:
    """A fixed number of steps of a hidden Markov model with a user-written emission."""
    rules = {"covariances": jaxem.constraints.positive}
    model = jaxem.Model(plain.LOG_DENSITIES["diag"], jaxem.MarkovChain(task.k), constraints=rules)
    return _user_steps(task, model, adam=False)


def _user_steps(task: Task, model: jaxem.Model, *, adam: bool) -> Run:
    options = {"optimizer": optax.adam(LEARNING_RATE), "optimizer_steps": UPDATES} if adam else {}
    return _eager(task, *plain.on_device(task), model=model, tol=0, max_steps=task.steps, **options)


def from_start(task: Task) -> Run:
    """A default fit from the common start."""
    return _eager(task, task.data(), task.start())


def unaccelerated(task: Task) -> Run:
    """Textbook steps from the common start, until they converge."""
    return _eager(task, task.data(), task.start(), accelerate=False)


def default(task: Task) -> Run:
    """A default fit of a NumPy array, with a new seed at each call."""
    model, data, seeds = model_of(task), task.data(), itertools.count()
    return lambda: _outcome(jaxem.fit(model, data, key=next(seeds), progress=False))


def batched(task: Task) -> Run:
    """A fixed number of steps on each data set of a batch, under `vmap`."""

    def fit(data: Array, start: Params) -> Params:
        return jaxem.fit(model_of(task), data, start, tol=0, max_steps=task.steps).params

    return plain.jitted(jax.vmap(fit), task)


def converged(task: Task) -> Run:
    """A fit to convergence under `jit`."""
    return plain.jitted(lambda data, start: _outcome(jaxem.fit(model_of(task), data, start)), task)


def gradient(task: Task) -> Run:
    """The same fit, with the implicit gradient of a loss."""
    return plain.differentiated(lambda data, start: jaxem.fit(model_of(task), data, start).params, task)


def _eager(task: Task, data: Any, start: Params, model: jaxem.Model | None = None, **options: Any) -> Run:
    model = model or model_of(task)

    def run() -> Params:
        result = jaxem.fit(model, data, start, progress=False, **options)
        if "max_steps" in options and result.num_steps.item() != task.steps:
            raise RuntimeError(f"jaxem stopped after {result.num_steps} steps")
        if model.automatic and task.family != "cauchy" and not result.fast_path:
            raise RuntimeError("jaxem left the fast path")
        return _outcome(result)

    return run


def _outcome(result: jaxem.Result) -> Params:
    return {**result.params, "steps": result.num_steps}


def model_of(task: Task) -> jaxem.Model:
    match task.family:
        case "full" | "diag":
            return models.gaussian_mixture(task.k, task.family)
        case "kmeans":
            return models.kmeans(task.k)
        case "poisson":
            return models.mixture(families.Poisson(), task.k)
        case "bernoulli":
            return models.mixture(families.Bernoulli(), task.k)
        case "categorical":
            return models.mixture(families.Categorical(NUM_CATEGORIES), task.k)
    return user_model(task)


def user_model(task: Task, automatic: bool = True) -> jaxem.Model:
    log_joint, latent = plain.log_joint_of(task.family), jaxem.Discrete(task.k)
    return jaxem.Model(log_joint, latent, constraints=plain.constraints_of(task), automatic=automatic)
