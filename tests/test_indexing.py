"""Sequences that stay on their device, as large ones on an accelerator do, against those arranged by NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxem
from jaxem import indexing
from jaxem.data import as_rows

MODEL = jaxem.models.hmm(jaxem.families.Autoregressive(2), 2)


@pytest.mark.parametrize(
    ("shapes", "lengths"), [((6000,), None), ((8, 30, 1), None), ((20, 30, 1), range(20)), ([(9, 1), (40, 1)], None)]
)
def test_rows_that_stay_are_laid_out_and_restored_alike(shapes, lengths, rng, monkeypatch):
    data = jax.tree.map(
        lambda shape: jnp.asarray(rng.normal(size=shape)), shapes, is_leaf=lambda node: isinstance(node, tuple)
    )

    def there_and_back():
        rows, packing, *_ = as_rows(MODEL, data, lengths=lengths and jnp.array(lengths))
        return rows, packing.restore(rows.data)

    expected = there_and_back()
    monkeypatch.setitem(indexing._MOST_FETCHED, "cpu", 16)
    assert isinstance(indexing.pick(jnp.zeros(17), np.arange(2)), jax.Array)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), there_and_back(), expected)
