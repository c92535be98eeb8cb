"""The number of free parameters."""

from typing import Any

import jax
import numpy as np

from jaxem.engine.coordinates import make_space
from jaxem.engine.shapes import take_params
from jaxem.form import Params
from jaxem.model import Model


def num_parameters(model: Model, params: Params, *, fixed: Any = ()) -> int:
    """Return the number of free dimensions: the entries, less what is held, tied by constraints or redundant."""
    return count_dimensions(model, take_params(model, params), fixed)


def count_dimensions(model: Model, params: Params, fixed: Any) -> int:
    """Return `num_parameters` of parameters that have been checked."""
    space = make_space(model, params, fixed)
    held = [
        np.full(leaf.shape, whole) if mask is None else np.asarray(mask)
        for leaf, mask, whole in zip(jax.tree.leaves(params), space.masks, space.held, strict=True)
    ]
    count = sum(constraint.dimension(~mask) for constraint, mask in zip(space.constraints, held, strict=True))
    if model.form is None:
        return count
    return count - model.form.redundant_dimensions(params, jax.tree.unflatten(jax.tree.structure(params), held))
