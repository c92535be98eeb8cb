"""What the user may say about the rows of each kind of model."""

from typing import Any

from jaxem.latents.discrete import Enumerated
from jaxem.latents.latent import Sequential
from jaxem.model import Model


def refuse_meaningless(model: Model, *, labels: Any, lengths: Any, groups: Any = None) -> None:
    """Refuse what the model's latent cannot use."""
    if labels is not None and not isinstance(model.latent, Enumerated):
        raise ValueError("labels has no meaning here: this model's latent is not discrete.")
    if groups is not None and isinstance(model.latent, Sequential):
        raise ValueError("groups has no meaning for a sequence model. Mark the sequences with lengths.")
    if lengths is not None and not isinstance(model.latent, Sequential):
        raise ValueError("lengths has no meaning here: this model's rows are not the steps of sequences.")
