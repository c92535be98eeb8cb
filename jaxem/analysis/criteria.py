"""Information criteria. Lower is better."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.analysis.counting import count_dimensions
from jaxem.engine import inference
from jaxem.engine.arguments import require_model
from jaxem.engine.intake import take_in
from jaxem.engine.pieces import e_step, q_function
from jaxem.form import Params
from jaxem.latents.discrete import Enumerated
from jaxem.model import Model
from jaxem.scale.entry import takes_any_data

CRITERIA = ("aic", "bic", "icl")


class Score(NamedTuple):
    """A criterion's value, and the number of parameters that it charged for."""

    value: Array
    num_parameters: int


def aic(model: Model, params: Params, data: Any, *, fixed: Any = (), **annotations: Any) -> Array:
    """Return -2 log L + 2 p, with p from `num_parameters`.

    `annotations` are `weights`, `labels`, `lengths` and `groups`, as for `fit`.
    """
    return score("aic", model, params, data, fixed, annotations).value


def bic(model: Model, params: Params, data: Any, *, fixed: Any = (), **annotations: Any) -> Array:
    """Return -2 log L + p log n, where n is the weighted number of rows, or of steps. The arguments are `aic`'s."""
    return score("bic", model, params, data, fixed, annotations).value


def icl(model: Model, params: Params, data: Any, *, fixed: Any = (), **annotations: Any) -> Array:
    """Return `bic` plus twice the entropy of the posterior of a discrete z, which favours separate clusters."""
    return score("icl", model, params, data, fixed, annotations).value


def check_criterion(criterion: str, model: Model) -> None:
    """Refuse a criterion that has no meaning for the model."""
    require_model(model)
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {list(CRITERIA)}, but it is {criterion!r}.")
    if model.latent.hard:
        raise ValueError(
            f"model assigns rows outright, so it has no likelihood for {criterion}. In place of k-means, "
            "compare gaussian_mixture(k, 'spherical')."
        )
    if criterion == "icl" and not isinstance(model.latent, Enumerated):
        raise ValueError("icl needs a discrete latent. Use bic.")


@takes_any_data
def score(criterion: str, model: Model, params: Params, data: Any, fixed: Any, annotations: dict[str, Any]) -> Score:
    """Evaluate a criterion by name."""
    check_criterion(criterion, model)
    if unknown := sorted(annotations.keys() - {"weights", "labels", "lengths", "groups"}):
        raise TypeError(f"{criterion} got an unexpected keyword argument {unknown[0]!r}")
    taken = take_in(model, params, data, **annotations)
    count = count_dimensions(model, taken.params, fixed)
    if criterion == "icl":
        fit = _expected_log_joint(model, taken.params, data, **annotations)
    else:
        fit = inference.ask(inference.EVIDENCE, taken).sum()
    price = 2 if criterion == "aic" else jnp.log(taken.problem.survey.total)
    return Score(-2 * fit + count * price, count)


def _expected_log_joint(
    model: Model, params: Params, data: Any, weights: Any = None, labels: Any = None, **structure: Any
) -> Array:
    """Return the log-likelihood less the posterior's entropy."""
    posterior = e_step(model, params, data, labels=labels, **structure)
    total = q_function(model, params, data, posterior, weights=weights, **structure)
    return total if model.log_prior is None else total - model.log_prior(jax.tree.map(jnp.asarray, params))
