"""A contender in a process of its own, where it can hang, crash or change global settings without harm."""

import contextlib
import importlib
import math
import multiprocessing
import textwrap
import time
import warnings
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import psutil

from benchmarks.tasks import Params, Task

_PATIENCE = 600.0
_MEMORY_LIMIT = 0.6 * psutil.virtual_memory().total
# Thread pools spin for a while after their work, which would take a core from the next contender.
_COOL_DOWN = 0.25


class Contender(NamedTuple):
    """A way to do a task.

    Attributes:
        entry: "module.function" in `benchmarks.contenders`.
        compiles: whether its first call for a task compiles, and so is not to be timed.
    """

    name: str
    entry: str
    compiles: bool = False
    dtype: str = "float32"


class Sample(NamedTuple):
    """One call: its time, its result, and how many bytes it added to the resident memory at its peak."""

    seconds: float
    params: Params
    memory: float


class Failure(Exception):
    """A contender raised, died, ran out of time or memory, or got a wrong answer."""


class TooCostly(Failure):
    """A contender ran out of time or memory, so more precision would not help it."""


class Worker:
    """A long-lived process that works only while `prepare` or `call` waits for it."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        context = multiprocessing.get_context("spawn")
        self._connection, remote = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender.entry, remote), daemon=True)
        self._process.start()
        remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def prepare(self, task: Task) -> None:
        """Import the library, and hand it the data."""
        self._ask(replace(task, dtype=self.contender.dtype), _PATIENCE)

    def call(self, timeout: float = _PATIENCE) -> Sample:
        """Do the prepared task once."""
        time.sleep(_COOL_DOWN)
        return self._ask(None, timeout)

    def warm_up(self, task: Task, timeout: float = _PATIENCE) -> Sample | None:
        """Prepare a task, and make the call that compiles it, if there is one."""
        self.prepare(task)
        return self.call(timeout) if self.contender.compiles else None

    def _ask(self, request: Task | None, timeout: float) -> Any:
        try:
            self._connection.send(request)
            self._wait(timeout)
            reply = self._connection.recv()
            if isinstance(reply, Failure):
                raise reply
        except (EOFError, ConnectionError, psutil.NoSuchProcess) as error:
            self.close()
            raise Failure("its process died") from error
        except Failure:
            self.close()
            raise
        return reply

    def _wait(self, timeout: float) -> None:
        deadline, process = time.monotonic() + timeout, psutil.Process(self._process.pid)
        while not self._connection.poll(0.1):
            if time.monotonic() > deadline:
                raise TooCostly(f"gave no answer in {timeout:.0f} s")
            if process.memory_info().rss > _MEMORY_LIMIT:
                raise TooCostly(f"needed more than {_MEMORY_LIMIT / 1e9:.0f} GB")


def _serve(entry: str, connection: Connection) -> None:
    # A fit of a fixed number of steps is not meant to converge. The scores show whether it went well.
    warnings.simplefilter("ignore")
    module, function = entry.rsplit(".", 1)
    while True:
        task = connection.recv()
        try:
            if task is not None:
                run = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(task)
                connection.send(None)
                continue
            resident, began = _reset_peak_memory(), time.perf_counter()
            # Reading the arrays waits for libraries that compute asynchronously.
            params = {name: np.asarray(value) for name, value in run().items()}
            connection.send(Sample(time.perf_counter() - began, params, _peak_memory() - resident))
        except Exception as error:
            message = textwrap.shorten(str(error), 100)
            connection.send(Failure(f"raised {type(error).__name__} ({message})"))


def _reset_peak_memory() -> float:
    """Lower the recorded peak of this process's resident memory to the present value, and return that."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return _peak_memory()
    return math.nan


def _peak_memory() -> float:
    """Return the peak in bytes, or NaN on systems other than Linux."""
    with contextlib.suppress(OSError):
        return 1024.0 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return math.nan
