"""Every model in float32 against itself in float64."""

import multiprocessing
import os
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import jaxem
from benchmarks.accelerator.catalogue import as_dtype, catalogue, wide

_TOLERANCE = 2e-3


def print_accuracy(small: bool) -> bool:
    """Print how far three steps in float32 end from three in float64, relative to each parameter's largest entry."""
    print("\n| Model | Error against float64 | |\n|---|---|---|")
    size, sound = 2000 if small else 50_000, True
    # Nearly all the time goes to tracing and compilation, which only processes can share between cores.
    workers = min(os.cpu_count() or 1, 14)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        # The last models take longest.
        jobs = {name: pool.submit(error, name, size) for name in reversed(_entries(size))}
        for name, job in reversed(jobs.items()):
            # One model that fails must not cost the rest of a run on a borrowed card.
            if failure := job.exception():
                traceback.print_exception(failure)
            found = np.nan if failure else job.result()
            sound &= found < _TOLERANCE
            print(f"| {name} | {found:.1e} | {'ok' if found < _TOLERANCE else '**wrong**'} |", flush=True)
    return sound


def error(name: str, size: int) -> float:
    """Return one model's error."""
    warnings.simplefilter("ignore", jaxem.FitWarning)
    model, data = _entries(size)[name]
    start = jax.device_get(jaxem.fit(model, data, tol=0, max_steps=0).params)
    single = jax.device_get(jaxem.fit(model, data, start, tol=0, max_steps=3).params)
    with jax.enable_x64(True):
        double = jax.device_get(jaxem.fit(model, as_dtype(data, np.float64), start, tol=0, max_steps=3).params)
    return np.max([np.abs(single[key] - exact).max() / np.abs(exact).max() for key, exact in double.items()])


def _entries(size: int) -> dict[str, tuple[jaxem.Model, Any]]:
    return catalogue(size) | wide(size)
