"""A checked matrix as rows on the device, padded so that nearby sizes share their compiled programs."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.utils.validation import _check_sample_weight, validate_data

from jaxem.engine.checks import check_columns, check_data
from jaxem.engine.survey import bound_on_gaps
from jaxem.model import Model
from jaxem.rows import Rows, Survey

# The padded length is a multiple of this.
PAGE = 256
_MOST_DENSE_ENTRIES = 1 << 28
_FEW_ENTRIES = 1 << 14


class Table(NamedTuple):
    """Padded rows, whose weights have mean 1 over the real ones, and the real rows' weights as they were given."""

    rows: Rows
    weights: np.ndarray

    @property
    def size(self) -> int:
        """The number of real rows."""
        return len(self.weights)

    def annotated(self, **columns: Any) -> Rows:
        """Return the rows with `labels` or a `posterior`."""
        return dataclasses.replace(self.rows, **jax.tree.map(_padded, columns))

    def check(self, model: Model, survey: Survey) -> None:
        """Refuse a column that is all missing, or whose squares overflow or underflow."""
        variances = np.asarray(survey.variances)
        if not np.finfo(variances.dtype).tiny ** 0.5 < variances.min() <= variances.max() < np.inf:
            check_data(model, self.rows, survey)
            check_columns(self.rows, survey, need_start=True)


def checked(estimator: Any, X: Any, **options: Any) -> np.ndarray:
    """Return a dense matrix of floats, after scikit-learn's checks. It may hold NaN."""
    X = validate_data(estimator, X, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan", **options)
    if isinstance(X, np.ndarray):
        return X
    if X.shape[0] * X.shape[1] > _MOST_DENSE_ENTRIES:
        raise ValueError(
            f"X is sparse with shape {X.shape}, which is too large to be made dense. Reduce its columns with "
            "TruncatedSVD, or use scikit-learn's own estimator."
        )
    return X.toarray()


def arithmetic(dtype: np.dtype) -> Any:
    """Return the context in which JAX computes in `dtype`."""
    return jax.enable_x64(dtype == np.float64)


def as_table(X: np.ndarray, sample_weight: Any = None) -> Table:
    """Put a checked matrix on the device. Call it within its `arithmetic`."""
    given = np.ones(len(X))
    if sample_weight is not None:
        given = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    if not given.any():
        raise ValueError("sample_weight is all zero, which leaves no rows.")
    data = _padded(X)
    weights = np.zeros(len(data), X.dtype)
    weights[: len(X)] = given / given.mean()
    # A compiled function takes a small NumPy array in less time than `device_put` does.
    placed: Any = (data, weights) if data.size < _FEW_ENTRIES else jax.device_put((data, weights))
    rows = Rows(placed[0], placed[1], tame=bool(given.all()), dtype=X.dtype)
    return Table(dataclasses.replace(rows, gaps=bound_on_gaps(rows) if np.isnan(X.min()) else 0), given)


def _padded(array: np.ndarray) -> np.ndarray:
    """Repeat the first row up to 256, 512, a multiple of 1024, or one of 16 lengths in each octave."""
    octave = 1 << (len(array) - 1).bit_length()
    unit = max(PAGE, min(octave, 4 * PAGE), octave // 32)
    shape = (-(-len(array) // unit) * unit, *array.shape[1:])
    # JAX adopts a buffer without a copy if it starts on a cache line.
    memory = np.empty(math.prod(shape) * array.itemsize + 64, np.uint8)
    padded = np.ndarray(shape, array.dtype, memory, -memory.ctypes.data % 64)
    padded[: len(array)], padded[len(array) :] = array, array[:1]
    return padded
