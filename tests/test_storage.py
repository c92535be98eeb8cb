"""Saving and loading, and checkpoints."""

import dataclasses
import json
import pickle
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxem
from tests.helpers import NORMAL_START, NORMALS, quiet_fit, two_normals

pytestmark = pytest.mark.usefixtures("unoptimized")

ADAM = optax.adam(0.05)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: jax.Array


def assert_same(actual, desired):
    leaves = [jax.tree.leaves_with_path(tree) for tree in (actual, desired)]
    for (path, a), (same, b) in zip(*leaves, strict=True):
        assert (path, np.asarray(a).dtype) == (same, np.asarray(b).dtype)
        np.testing.assert_array_equal(a, b)


def test_any_tree_comes_back_whole(tmp_path):
    tree = {
        "wide": np.array([np.pi, np.nan, -np.inf]),
        "nested": [{1: jnp.ones((2, 0))}, (None, 2**70, 0.1, True, "text"), np.int64(2**40)],
        "half": jnp.arange(3, dtype=jnp.bfloat16),
    }
    jaxem.save(tmp_path / "tree", tree | {"key": jax.random.key(7)})
    loaded = jaxem.load(tmp_path / "tree")
    assert loaded.pop("key") == jax.random.key(7)
    assert_same(loaded, tree)


def test_classes_come_back_by_example(tmp_path):
    jaxem.save(tmp_path / "layer", {"layer": Layer(jnp.arange(2.0))})
    assert jaxem.load(tmp_path / "layer")["layer"].weights[1] == 1
    assert isinstance(jaxem.load(tmp_path / "layer", like={"layer": Layer(0)})["layer"], Layer)
    with pytest.raises(ValueError, match=r"nothing for like..other"):
        jaxem.load(tmp_path / "layer", like={"other": 0})


def test_a_loaded_result_goes_on_with_its_optimizer(rng, tmp_path):
    def fit(start):
        return jaxem.fit(NORMALS, data, start, optimizer=ADAM, tol=0, max_steps=2)

    data = two_normals(rng)
    result = fit(NORMAL_START)
    jaxem.save(str(tmp_path / "fit"), result)
    loaded = jaxem.load(tmp_path / "fit")
    assert_same(loaded, result)
    assert repr(loaded) == repr(result)
    assert_same(fit(loaded), fit(result))


def test_version_one_keeps_opening():
    result = jaxem.load(Path(__file__).parent / "stored" / "version-1.jaxem")
    assert result.status == jaxem.Status.MAX_STEPS
    np.testing.assert_allclose(result.params["means"], [[1.0], [11.0]])


def test_damage_is_found_or_harmless(tmp_path):
    path, value = tmp_path / "file", {"means": np.arange(40, dtype=np.float32)}
    jaxem.save(path, value)
    whole, refused = path.read_bytes(), 0
    flipped = [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(len(whole))]
    for content in [whole[:size] for size in range(0, len(whole), 7)] + flipped:
        path.write_bytes(content)
        try:
            assert_same(jaxem.load(path), value)
        except ValueError as error:
            refused += "truncated, damaged" in str(error)
    assert refused > len(whole) / 2


def test_foreign_files_are_refused(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps({}))
    np.savez(tmp_path / "arrays.npz", x=np.ones(2))
    for name in ("pickle", "arrays.npz"):
        with pytest.raises(ValueError, match="not a file that jaxem saved"):
            jaxem.load(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "future", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "jaxem", "version": 99}))
    with pytest.raises(ValueError, match="version 99, which needs a newer jaxem"):
        jaxem.load(tmp_path / "future")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(*args, **options):
        raise OSError("No space left on device")

    jaxem.save(tmp_path / "file", [1])
    with pytest.raises(ValueError, match="function cannot be saved"):
        jaxem.save(tmp_path / "file", [fail])
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="No space"):
        jaxem.save(tmp_path / "file", [np.ones(2)])
    assert jaxem.load(tmp_path / "file") == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


class KilledError(Exception):
    pass


def test_a_fit_killed_again_and_again_ends_where_the_unbroken_one_does(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxem.engine.checkpoints.PATIENCE", 0)
    data, path, kills = two_normals(rng), tmp_path / "checkpoint", 0

    def fit(data=data, **options):
        return quiet_fit(NORMALS, data, NORMAL_START, restarts=2, **options)

    def kill(progress):
        seen.append(progress)
        if len(seen) == 3:
            raise KilledError

    for _ in range(100):
        seen = []
        try:
            result = fit(checkpoint=path, callback=kill)
            break
        except KilledError:
            kills += 1
            assert np.isfinite(jaxem.load(path).log_likelihood)
    assert kills > 3
    for other in (fit(), fit(checkpoint=path), jaxem.load(path)):
        assert_same(result, other)
    with pytest.raises(ValueError, match="is of another fit"):
        fit(data + 0.1, checkpoint=path)
