"""Distributions for the components of a mixture, one a file."""

from jaxem.families.family import Family
from jaxem.families.gaussian import Gaussian

__all__ = ["Family", "Gaussian"]
