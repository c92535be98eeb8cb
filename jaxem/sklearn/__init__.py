"""scikit-learn's estimators on this engine. They replace the originals by a change of import."""

from jaxem.sklearn.cluster import KMeans
from jaxem.sklearn.mixture import GaussianMixture

__all__ = ["GaussianMixture", "KMeans"]
