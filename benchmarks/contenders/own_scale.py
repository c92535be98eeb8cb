"""jaxem on a file too large to load, on two devices, and online."""

import tempfile
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxem
from benchmarks.contenders.ours import model_of
from benchmarks.tasks import Params, Run, Task

# The large data is one chunk many times over, which no pass can know.
NUM_CHUNKS = 250


def chunk_of(task: Task) -> Task:
    return replace(task, n=task.n // NUM_CHUNKS)


def from_file(task: Task) -> Run:
    """Steps on a stream that reads a temporary file."""
    chunk, file = chunk_of(task).data(), tempfile.TemporaryFile()  # noqa: SIM115
    for _ in range(NUM_CHUNKS):
        chunk.tofile(file)

    def read(index: int) -> np.ndarray:
        file.seek(index * chunk.nbytes)
        return np.fromfile(file, chunk.dtype, chunk.size).reshape(chunk.shape)

    return _steps(task, jaxem.Stream(read, NUM_CHUNKS), chunk_of(task).start())


def from_memory(task: Task) -> Run:
    """The same steps on the same rows in a JAX array."""
    data = jnp.tile(chunk_of(task).data(), (NUM_CHUNKS, 1)).block_until_ready()
    return _steps(task, data, chunk_of(task).start())


def two_devices(task: Task) -> Run:
    """Steps on rows that lie in halves on two CPU devices."""
    jax.config.update("jax_num_cpu_devices", 2)
    halves = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    return _steps(task, jax.device_put(task.data(), halves), task.start())


def online(task: Task) -> Run:
    """Two passes of online EM from the common start."""
    data = task.data()
    return lambda: jaxem.online_em(model_of(task), data, task.start())


def _steps(task: Task, data: object, start: Params) -> Run:
    def run() -> Params:
        resident = psutil.Process().memory_info().rss
        result = jaxem.fit(model_of(task), data, start, tol=0, max_steps=task.steps, progress=False)
        return {**result.params, "resident": resident}

    return run
