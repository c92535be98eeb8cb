import json
import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

# Users may turn this on, and it catches silent broadcasting mistakes.
jax.config.update("jax_numpy_rank_promotion", "raise")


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
