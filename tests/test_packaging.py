"""The package as users get it: built, installed elsewhere, and imported by a fresh interpreter."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# The build backend is a development dependency, so nothing is downloaded.
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index")

FIT = """
import numpy as np, jaxem
data = np.random.default_rng(0).normal([[-5.0], [5.0]], size=(2, 100)).ravel()
result = jaxem.fit(jaxem.models.gaussian_mixture(2, "diag"), data)
assert result.converged
np.testing.assert_allclose(np.sort(result.params["means"].ravel()), data.reshape(2, -1).mean(1), atol=1e-3)
print(jaxem.__file__)
"""

IMPORT = """
import os, sys, warnings
import chex, jax, numpy, optax, tqdm

def global_state():
    return dict(jax.config.values), dict(os.environ), list(warnings.filters), numpy.geterr()

before = global_state()
import jaxem
assert global_state() == before
assert not {"matplotlib", "pandas", "sklearn"} & set(sys.modules)
assert not hasattr(jaxem, "plots")

# JAX refuses this once a backend has started.
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3

assert callable(jaxem.plot.convergence)
assert jaxem.sklearn.KMeans.__module__.startswith("jaxem")
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def assert_installs_and_fits(requirement, folder):
    target = folder / "site"
    python("-m", "pip", "install", *OFFLINE, "--target", target, requirement, cwd=folder)
    imported = python("-c", FIT, cwd=folder, env={**os.environ, "PYTHONPATH": str(target)})
    assert Path(imported).is_relative_to(target)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("jaxem-*.whl")
    return path


def test_wheel_holds_every_module_and_the_type_marker_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "jaxem").rglob("*.py")}
    assert shipped == modules | {"jaxem/py.typed"}


def test_runs_from_a_wheel(wheel, tmp_path):
    assert_installs_and_fits(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_runs_from_a_git_url(tmp_path):
    assert_installs_and_fits(f"git+{ROOT.as_uri()}", tmp_path)


def test_import_changes_nothing_global_and_starts_no_backend():
    python("-c", IMPORT, cwd=ROOT)
