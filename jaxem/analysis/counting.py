"""The number of free parameters."""

from typing import Any

import jax
import numpy as np

from jaxem.engine.arguments import as_params, require_model
from jaxem.engine.coordinates import make_space
from jaxem.form import Params
from jaxem.model import Model


def num_parameters(model: Model, params: Params, *, fixed: Any = ()) -> int:
    """Return the number of free dimensions: the entries, less what constraints tie and what is held."""
    require_model(model)
    params = as_params(params, "params")
    space = make_space(model, params, fixed)
    return sum(
        constraint.dimension(np.ones(leaf.shape, bool) if mask is None else ~np.asarray(mask))
        for leaf, constraint, mask, held in zip(
            jax.tree.leaves(params), space.constraints, space.masks, space.held, strict=True
        )
        if not held
    )
