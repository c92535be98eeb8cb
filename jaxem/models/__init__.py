"""Built-in models. They are ordinary `Model` values, and use nothing that a user cannot."""

from jaxem.models.centroids import kmeans
from jaxem.models.factors import factor_analysis, probabilistic_pca
from jaxem.models.hidden_markov import hmm
from jaxem.models.linear_systems import linear_gaussian_ssm, state_space
from jaxem.models.mixtures import gaussian_mixture, mixture

__all__ = [
    "factor_analysis",
    "gaussian_mixture",
    "hmm",
    "kmeans",
    "linear_gaussian_ssm",
    "mixture",
    "probabilistic_pca",
    "state_space",
]
