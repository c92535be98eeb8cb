"""Which far rows get a group of their own at the start."""

import jax
import numpy as np
import pytest

from jaxem.models.seeding import cluster

pytestmark = pytest.mark.usefixtures("unoptimized")


@jax.jit
def three_groups(x, weights):
    return cluster(jax.random.key(0), x, weights, 3, complete=True)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_a_thousandth_of_the_rows_behind_an_outlier(correlation, rng):
    z = np.repeat([0, 1, 2], [1500, 500, 20])
    x = rng.normal(size=(len(z), 2)) + np.array([[0, 0], [8, 0], [-9, 12]])[z]
    x[0] = 0, -20
    groups = three_groups(x @ [[1, correlation], [0, (1 - correlation**2) ** 0.5]], np.where(z == 2, 0.1, 1))
    np.testing.assert_array_equal(groups == groups[-1], z == 2)


def test_copies_of_an_outlier_get_no_group(rng):
    x = rng.normal(size=(2020, 2)) + 8 * (np.arange(2020) % 2)[:, None]
    x[:20] = -9, 12
    assert np.bincount(three_groups(x, np.where(np.arange(2020) < 20, 0.02, 1))).min() > 200
