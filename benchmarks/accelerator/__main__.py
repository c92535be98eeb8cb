"""Check every model against float64, measure the device, and time jaxem against PyTorch and against the device.

On a CPU it runs small, only to show that it works. A wrong answer fails the run; a missed target does not.
"""

import argparse
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxem
from benchmarks.accelerator import torch_steps
from benchmarks.accelerator.catalogue import as_dtype, catalogue
from benchmarks.accelerator.works import WORKS, Work

_STEPS = 10
_TOLERANCE = 2e-3
_PRECISIONS = ["highest", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3", "default"]


def main() -> int:
    parts = {"accuracy": print_accuracy, "speed": print_speed}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    only = parser.parse_args().only
    # Both libraries share the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.simplefilter("ignore", jaxem.FitWarning)
    small = jax.default_backend() == "cpu"
    print(f"# {jax.devices()[0].device_kind}, jax {jax.__version__}, PyTorch {torch.__version__}")
    if small:
        print("\n**No accelerator: the sizes are small, and the figures say nothing about the targets.**")
    verdicts = [part(small) for name, part in parts.items() if only in (None, name)]
    return 0 if all(verdicts) else 1


def print_accuracy(small: bool) -> bool:
    """Print how far three steps in float32 end from three in float64, relative to each parameter's largest entry."""

    def error(model: jaxem.Model, data: Any) -> float:
        start = jax.device_get(jaxem.fit(model, data, tol=0, max_steps=0).params)
        single = jaxem.fit(model, data, start, tol=0, max_steps=3).params
        with jax.enable_x64(True):
            double = jax.device_get(jaxem.fit(model, as_dtype(data, np.float64), start, tol=0, max_steps=3).params)
        return np.max(
            [np.abs(np.asarray(single[name]) - exact).max() / np.abs(exact).max() for name, exact in double.items()]
        )

    print("\n| Model | Error against float64 | |\n|---|---|---|")
    entries, sound = catalogue(2000 if small else 50_000), True
    # Nearly all the time goes to compilation, which the host's cores can share.
    with ThreadPoolExecutor(max((os.cpu_count() or 2) // 2, 1)) as pool:
        for name, job in {name: pool.submit(error, *entry) for name, entry in entries.items()}.items():
            # One model that fails must not cost the rest of a run on a borrowed card.
            if failure := job.exception():
                traceback.print_exception(failure)
            found = np.nan if failure else job.result()
            sound &= found < _TOLERANCE
            print(f"| {name} | {found:.1e} | {'ok' if found < _TOLERANCE else '**wrong**'} |", flush=True)
    return sound


def print_speed(small: bool) -> bool:
    """Print the device's ceilings, and each work's time a step."""
    array = jnp.ones(1 << (24 if small else 28))
    bandwidth = 2 * array.nbytes / seconds(lambda: (array + 1).block_until_ready())
    print(f"\nBandwidth: {bandwidth / 1e9:,.0f} GB/s\n\n| Product precision | TFLOP/s | Error |\n|---|---|---|")
    names = _PRECISIONS if jax.default_backend() == "gpu" else _PRECISIONS[:1]
    rates = [print_product_rate(name, 1024 if small else 8192) for name in names]

    print("\n| Work | jaxem | PyTorch | Ratio (target 3×) | Ceiling | Share of it | Fixed cost of a fit | |")
    print("|---|---|---|---|---|---|---|---|")
    works = [work.small() for work in WORKS] if small else WORKS
    verdicts = [print_race(work, work.least_seconds(bandwidth, rates[0])) for work in works]
    return all(verdicts)


def print_product_rate(precision: str, size: int) -> float:
    """Print and return the flops a second of a large float32 product."""
    host = np.random.default_rng(0).standard_normal((size, size), np.float32)
    matrix, product = jnp.asarray(host), jax.jit(lambda a: jnp.dot(a, a, precision=precision))
    rate = 2 * size**3 / seconds(lambda: product(matrix).block_until_ready())
    exact = host[:8].astype(np.float64) @ host
    error = np.abs(np.asarray(product(matrix)[:8]) - exact).max() / np.abs(exact).max()
    print(f"| {precision} | {rate / 1e12:.2f} | {error:.1e} |", flush=True)
    return rate


def print_race(work: Work, ceiling: float) -> bool:
    """Time the same steps from the same start, and tell whether they end at the same likelihood."""
    model, (data, start) = work.model(), work.simulate()
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    on_jax, on_torch = jax.device_put(data), torch.from_numpy(data).to(device)
    steps = {"full": torch_steps.full_gaussian, "k-means": torch_steps.kmeans, "HMM": torch_steps.hmm}

    def ours(count: int = _STEPS) -> Any:
        return jax.block_until_ready(jaxem.fit(model, on_jax, start, tol=0, max_steps=count, progress=False).params)

    def peer() -> Any:
        params = {name: torch.from_numpy(value).to(device) for name, value in start.items()}
        for _ in range(_STEPS):
            params = steps.get(work.kind, torch_steps.gaussian)(params, on_torch)
        return {name: value.cpu().numpy() for name, value in params.items()}

    # A fit of no steps still checks the data and scores the start.
    fixed = seconds(lambda: ours(0))
    own, other = (seconds(ours) - fixed) / _STEPS, seconds(peer) / _STEPS
    scores = [np.asarray(jaxem.log_likelihood(model, run(), on_jax), np.float64).sum() for run in (ours, peer)]
    agree = bool(np.isclose(*scores, rtol=1e-4))
    note = f"target {work.goal} ms" if work.goal else ""
    cells = [work, f"{1e3 * own:.2f} ms", f"{1e3 * other:.2f} ms", f"{other / own:.1f}×", f"{1e3 * ceiling:.2f} ms"]
    cells += [f"{ceiling / own:.0%}", f"{1e3 * fixed:.0f} ms", note if agree else f"**wrong**: scores {scores}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    torch.cuda.empty_cache()
    return agree


def seconds(run: Callable[[], Any]) -> float:
    """Return the median time of three warm calls."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


if __name__ == "__main__":
    sys.exit(main())
