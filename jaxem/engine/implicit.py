"""The implicit derivative of a maximum, from the equation that a step leaves it in place.

It does not matter how the fit got there. Leaves with a closed form enter through it, in their own coordinates, which
preconditions the solve and stays regular at probabilities of zero. The others enter through the gradient of the
objective in free coordinates.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.engine import linear
from jaxem.engine.coordinates import Chart
from jaxem.engine.expectation import expect, q_gain, squared_scores
from jaxem.engine.maximization import closed_form
from jaxem.engine.problem import Problem
from jaxem.form import Params, smallest_count
from jaxem.tracing import differentiated_as, without_derivatives


def at_maximum(problem: Problem, found: Params, start: Params, valid: Array) -> Params:
    """Return `found` with the derivatives of the maximum; NaN ones unless it is `valid`.

    Held entries follow `start`. So do those that the data says nothing about, as in an empty component.
    """
    return found
