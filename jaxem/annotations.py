"""What the user may say about the rows of each kind of model."""

from typing import Any

from jaxem.arrays import as_labels
from jaxem.latents.discrete import Discrete, Enumerated
from jaxem.latents.latent import Sequential
from jaxem.model import Model


def checked_labels(model: Model, labels: Any, size: int) -> Any:
    """Return one label a row, if there are any. Those of a chain name its states, and not the parts of these."""
    if labels is None:
        return None
    return as_labels(labels, size, getattr(model.latent, "num_states", model.latent.num_values))


def is_always_grouped(model: Model) -> bool:
    """Tell whether z has a term of its own, which counts once a group. Without `groups`, each row is then one."""
    return isinstance(model.latent, Discrete) and model.latent.log_latent is not None


def refuse_meaningless(model: Model, *, labels: Any, lengths: Any, groups: Any = None) -> None:
    """Refuse what the model's latent cannot use."""
    if labels is not None and not isinstance(model.latent, Enumerated):
        raise ValueError("labels has no meaning here: this model's latent is not discrete.")
    if groups is not None and isinstance(model.latent, Sequential):
        raise ValueError("groups has no meaning for a sequence model. Mark the sequences with lengths.")
    if lengths is not None and not isinstance(model.latent, Sequential):
        raise ValueError("lengths has no meaning here: this model's rows are not the steps of sequences.")
