"""The number of free parameters."""

from typing import Any

import jax
import numpy as np

from jaxem.engine.arguments import as_params, require_model
from jaxem.engine.coordinates import make_space
from jaxem.form import Params
from jaxem.model import Model


def num_parameters(model: Model, params: Params, *, fixed: Any = ()) -> int:
    """Return the number of free dimensions: the entries, less what is held, tied by constraints or redundant."""
    require_model(model)
    params = as_params(params, "params")
    space = make_space(model, params, fixed)
    held = [
        np.full(leaf.shape, whole) if mask is None else np.asarray(mask)
        for leaf, mask, whole in zip(jax.tree.leaves(params), space.masks, space.held, strict=True)
    ]
    count = sum(constraint.dimension(~mask) for constraint, mask in zip(space.constraints, held, strict=True))
    if model.form is None:
        return count
    return count - model.form.redundant_dimensions(params, jax.tree.unflatten(jax.tree.structure(params), held))
