"""Cholesky factors and triangular products, against NumPy in float64."""

import jax
import numpy as np
import pytest

from jaxem import linalg

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize("size", [40, 261])
def test_an_ill_conditioned_matrix_is_factored_as_well_as_its_digits_allow(rng, size):
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
    matrix = (turn * np.logspace(0, -5, size)[None] @ turn.T).astype(np.float32)
    root, inverse = (np.asarray(part[0], float) for part in jax.jit(linalg.factor)(matrix[None]))
    assert np.abs(root @ root.T - matrix).max() < 1e-6
    assert np.abs(inverse @ root - np.eye(size)).max() < 1e-3
    assert not np.triu(root, 1).any()
    whitened = linalg.lower_times(inverse[None].astype(np.float32), root[None].astype(np.float32))
    np.testing.assert_allclose(whitened[0], inverse @ root, atol=1e-4)
