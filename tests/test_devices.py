"""Several devices and several processes. They run apart, because a process fixes its devices when it starts."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.devices import one_of_two
from tests.helpers import assert_close


@contextlib.contextmanager
def python(*arguments, num_devices):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(num_devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    # A proxy must not stand between two processes on this machine.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=environment | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_succeeds(process):
    output, _ = process.communicate(timeout=1200)
    assert process.returncode == 0, output


def test_four_devices(request):
    wanted = ["--exhaustive"] * request.config.getoption("--exhaustive")
    with python(
        "pytest", "-q", "-p", "no:cacheprovider", *wanted, "tests/devices/on_four.py", num_devices=4
    ) as process:
        assert_succeeds(process)


@pytest.mark.parametrize(
    "name",
    [
        "rows",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("groups", "sequences", "one sequence", "stream")
        ),
    ],
)
def test_two_processes_match_one(tmp_path, unoptimized, name):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    paths = [tmp_path / f"{rank}.npz" for rank in range(2)]
    with (
        python("tests.devices.one_of_two", port, 0, paths[0], name, num_devices=1) as first,
        python("tests.devices.one_of_two", port, 1, paths[1], name, num_devices=1) as second,
    ):
        expected = one_of_two.fit(name)
        assert_succeeds(first)
        assert_succeeds(second)
    for path in paths:
        with np.load(path) as found:
            assert_close(dict(found), expected, rtol=1e-5)
