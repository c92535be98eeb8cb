"""A checked matrix as rows on the device, padded so that nearby sizes share their compiled programs."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import _check_sample_weight, validate_data

from jaxem.engine.checks import check_columns, check_data
from jaxem.engine.survey import bound_on_gaps, take_survey
from jaxem.model import Model
from jaxem.padding import extended, padded
from jaxem.rows import Rows, Survey

_MOST_DENSE_ENTRIES = 1 << 28
_FEW_ENTRIES = 1 << 14


class Table(NamedTuple):
    """Padded rows, whose weights have mean 1 over the `size` real ones, and those rows' weights if any were given."""

    rows: Rows
    size: int
    weights: np.ndarray | None

    @property
    def shares(self) -> np.ndarray:
        """The real rows' weights, divided by their sum."""
        return np.full(self.size, 1 / self.size) if self.weights is None else self.weights / self.weights.sum()

    def survey(self, num_components: int) -> Survey:
        """Survey the real rows."""
        return take_survey(self.rows, num_components, self.size if self.weights is None else None)

    def annotated(self, **columns: Any) -> Rows:
        """Return the rows with `labels` or a `posterior`."""
        return dataclasses.replace(self.rows, **jax.tree.map(lambda leaf: extended(leaf, self.rows.size), columns))

    def check(self, model: Model, survey: Survey) -> None:
        """Refuse a column that is all missing, or whose squares overflow or underflow."""
        variances = np.asarray(survey.variances)
        if not np.finfo(variances.dtype).tiny ** 0.5 < variances.min() <= variances.max() < np.inf:
            check_data(model, self.rows, survey)
            check_columns(self.rows, survey, need_start=True)


def checked(estimator: Any, X: Any, **options: Any) -> np.ndarray:
    """Return a dense matrix of floats, after scikit-learn's checks of all but its values."""
    X = validate_data(estimator, X, dtype=[np.float64, np.float32], ensure_all_finite=False, **options)
    if isinstance(X, np.ndarray):
        return X
    if X.shape[0] * X.shape[1] > _MOST_DENSE_ENTRIES:
        raise ValueError(
            f"X is sparse with shape {X.shape}, which is too large to be made dense. Reduce its columns with "
            "TruncatedSVD, or use scikit-learn's own estimator."
        )
    return X.toarray()


def checked_weights(sample_weight: Any, X: np.ndarray) -> np.ndarray | None:
    """Return one weight a row, if any are given."""
    if sample_weight is None:
        return None
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    if not weights.any():
        raise ValueError("sample_weight is all zero, which leaves no rows.")
    return weights


def total(values: np.ndarray, weights: np.ndarray | None) -> float:
    """Return a weighted sum in float64. A value of no weight may be anything."""
    return float(values.sum(dtype=float) if weights is None else np.where(weights > 0, values, 0) @ weights)


def arithmetic(dtype: np.dtype) -> Any:
    """Return the context in which JAX computes in `dtype`."""
    return jax.enable_x64(dtype == np.float64)


def as_table(X: np.ndarray, num_components: int, sample_weight: Any = None) -> Table:
    """Put a checked matrix on the device. Call it within its `arithmetic`."""
    given = checked_weights(sample_weight, X)
    weights: Any = None if given is None else (given / given.mean()).astype(X.dtype)
    rows = padded(Rows(X, weights, tame=given is None or bool(given.all()), dtype=X.dtype), X.shape[1] * num_components)
    incomplete = _has_gaps(rows.data)
    # A compiled function takes a small NumPy array in less time than `device_put` does.
    rows = rows if X.size < _FEW_ENTRIES else jax.device_put(rows)
    return Table(dataclasses.replace(rows, gaps=bound_on_gaps(rows) if incomplete else 0), len(X), given)


def _has_gaps(X: np.ndarray) -> bool:
    """Tell whether any entry is NaN, and refuse an infinite one."""
    # A product would be quicker, but BLAS's threads go on spinning on the cores that XLA needs next.
    if np.isfinite(X.min()) and np.isfinite(X.max()):
        return False
    assert_all_finite(X, allow_nan=True, input_name="X")
    return True
