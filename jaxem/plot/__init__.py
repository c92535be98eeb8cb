"""Pictures of fits. Each function draws on the matplotlib axes that it is given, or on new ones, and returns them."""

from jaxem.plot.fits import convergence, selection
from jaxem.plot.mixtures import mixture, pairs
from jaxem.plot.sequences import path, states

__all__ = ["convergence", "mixture", "pairs", "path", "selection", "states"]
