import json
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

# Users may turn this on, and it catches silent broadcasting mistakes.
jax.config.update("jax_numpy_rank_promotion", "raise")

if jax.__version_info__ < (0, 11):
    # The suite is bound by compilation, which this version's older code generator halves.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: too slow to compile for every run")


def pytest_collection_modifyitems(config, items):
    """Every combination compiles a program of its own, and all of them together take too long for each commit."""
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True, scope="session")
def shared_programs(tmp_path_factory):
    """Many modules compile the same programs. Each worker has its own folder, since JAX writes there without a lock."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture
def unoptimized():
    """Compile faster still, for large programs on little data."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Compiled programs hold memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference():
    """Return a function from the name of a published case to its data and its results."""
    folder = os.environ.get("JAXEM_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXEM_REFERENCE_DATA is not set")
    cases = {case["name"]: case for case in json.loads((Path(folder) / "cases.json").read_text())}
    return lambda name: (pd.read_csv(Path(folder) / cases[name]["file"]), cases[name])
