"""The factorizations of the Kalman smoother, at sizes that take panels, against float64."""

import jax
import numpy as np
import pytest

from jaxem.latents.kalman.algebra import eliminate
from jaxem.latents.kalman.orthogonal import orthogonalize
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("unoptimized")


def test_panels_orthogonalize_rows_that_are_nearly_or_wholly_dependent(rng):
    rows, others = rng.normal(size=(21, 40, 40)), rng.normal(size=(3, 40, 40))
    rows[1:] = rows[:1] + 1e-3 * rows[1:]
    rows[9], others[0] = 0, rows[3] - rows[2]
    rows, others = rows.astype(np.float32), others.astype(np.float32)
    own, theirs = jax.device_get(jax.jit(orthogonalize)(rows, others))
    found = np.concatenate([own.coefficients, theirs.coefficients]).astype(float)
    for lane in range(3):
        table = np.delete(np.r_[rows, others][..., lane], 9, 0).astype(float)
        upper = np.linalg.qr(table.T)[1][:20]
        coefficients = np.delete(np.delete(found[..., lane], 9, 0), 9, 1)
        assert_close(coefficients[:21], (upper.T * np.sign(np.diag(upper)))[:21], atol=5e-6)
        assert_close(
            (theirs.vectors[..., lane] ** 2).sum(1), (table[20:] ** 2).sum(1) - (upper[:, 20:] ** 2).sum(0), atol=0.01
        )
    assert not found[:, 9].any()
    assert np.abs(theirs.vectors[0]).max() < 1e-6


def test_panels_eliminate_a_singular_covariance(rng):
    root = np.tril(rng.normal(size=(70, 70))) / 20 + np.eye(70)
    root[40] = root[:, 40] = 0
    factors = eliminate((root @ root.T).astype(np.float32))
    assert_close(factors.root, root)
    assert_close(factors.whitener, np.linalg.pinv(root, rcond=1e-8))
