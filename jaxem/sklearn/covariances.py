"""scikit-learn's covariances: its `reg_covar`, and its precisions."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.families.gaussian import Gaussian, Scales
from jaxem.form import Params, Statistics
from jaxem.rows import Survey

ILL_DEFINED = (
    "Fitting the mixture model failed because some components have ill-defined empirical covariance: their rows are "
    "too few, repeated or collinear. Use fewer components, a larger reg_covar, or rescale X."
)


@dataclass(frozen=True)
class Regularized(Gaussian):
    """Normal components whose M-step adds the fixed parameter `reg_covar` to each variance, with no penalty."""

    def summarize(self, survey: Survey, num_values: int) -> Any:
        return None

    def penalty(self, params: Params, summary: Any) -> None:
        return None

    def maximize(self, params: Params, stats: Statistics, summary: Any, held: frozenset[str]) -> Params:
        zeros = jnp.zeros_like(params["means"][0])
        return super().maximize(params, stats, Scales(floor=zeros + params["reg_covar"], prior=zeros), held)


def with_variances(variances: np.ndarray, kind: str, count: int) -> np.ndarray:
    """Return the covariances of `count` components that all have these variances, (D,), and no correlation."""
    each = {"full": np.diag(variances), "tied": np.diag(variances), "diag": variances, "spherical": variances.mean()}
    return each[kind] if kind == "tied" else np.stack([each[kind]] * count)


def inverted(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverses of covariances or precisions, and their upper Cholesky factors U, with inverse = U Uᵀ.

    Raises:
        LinAlgError: if one is not symmetric and positive definite.
    """
    is_matrix = kind in ("full", "tied")
    if not np.isfinite(values).all() or not (np.allclose(values, values.mT) if is_matrix else (values > 0).all()):
        raise np.linalg.LinAlgError
    if not is_matrix:
        return 1 / values, 1 / np.sqrt(values)
    factors = np.triu(np.linalg.inv(np.linalg.cholesky(values.astype(np.float64))).mT)
    return (factors @ factors.mT).astype(values.dtype), factors.astype(values.dtype)
