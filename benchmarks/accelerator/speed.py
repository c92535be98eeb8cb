"""The device's ceilings, and jaxem's time a step beside them and beside PyTorch's."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxem
from benchmarks.accelerator import torch_steps
from benchmarks.accelerator.works import WORKS, Work

_STEPS = 20
_PRECISIONS = ["highest", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3", "default"]


def print_speed(small: bool) -> bool:
    """Print the tables, and tell whether the libraries agree."""
    bandwidth, rate = print_ceilings(small)
    with ThreadPoolExecutor(len(WORKS)) as pool:
        races = list(pool.map(Race, [work.small() for work in WORKS] if small else WORKS))
    print("\n| Work | jaxem | PyTorch | Ratio (target 3×) | Ceiling | Share of it | Fixed cost of a fit | |")
    print("|---|---|---|---|---|---|---|---|")
    verdicts = [race.print(race.work.least_seconds(bandwidth, rate)) for race in races]
    return all(verdicts)


def print_ceilings(small: bool) -> tuple[float, float]:
    """Print and return the bytes a second, and the flops a second of the fastest product that is right in float32."""
    array, size = jnp.ones(1 << (24 if small else 30)), 1024 if small else 8192
    bandwidth = 2 * array.nbytes / seconds(lambda: (array + 1).block_until_ready())
    print(f"\nBandwidth: {bandwidth / 1e9:,.0f} GB/s\n\n| Product | TFLOP/s | Error |\n|---|---|---|")
    if jax.default_backend() != "gpu":
        return bandwidth, print_product_rate("highest", np.float32, size)
    rates = [print_product_rate(precision, np.float32, size) for precision in _PRECISIONS]
    # Three products of halves make one in float32.
    return bandwidth, max(rates[0], print_product_rate("default", np.float16, size) / 3)


def print_product_rate(precision: str, dtype: type, size: int) -> float:
    """Print and return the flops a second of a large product."""
    host = np.random.default_rng(0).standard_normal((size, size), np.float32)
    matrix = jnp.asarray(host, dtype)
    product = jax.jit(lambda a: jnp.dot(a, a, precision=precision, preferred_element_type=np.float32))
    rate = 2 * size**3 / seconds(lambda: product(matrix).block_until_ready())
    exact = host[:8].astype(np.float64) @ host
    error = np.abs(np.asarray(product(matrix)[:8]) - exact).max() / np.abs(exact).max()
    print(f"| {matrix.dtype}, {precision} | {rate / 1e12:.2f} | {error:.1e} |", flush=True)
    return rate


class Race:
    """The same steps from the same start in both libraries. Making one compiles jaxem's programs."""

    def __init__(self, work: Work) -> None:
        self.work, self._model, (self._host, self._start) = work, work.model(), work.simulate()
        self._data = jax.device_put(self._host)
        self._own_score = self._score(self._ours(_STEPS))

    def print(self, ceiling: float) -> bool:
        """Print the times, and tell whether both end at the same likelihood."""
        # A fit of no steps still checks the data and scores the start.
        fixed = seconds(lambda: self._ours(0))
        own = (seconds(lambda: self._ours(_STEPS)) - fixed) / _STEPS
        data = torch.from_numpy(self._host).to("cuda" if jax.default_backend() == "gpu" else "cpu")
        scores = self._own_score, self._score(self._peer(data, _STEPS))
        other = seconds(lambda: self._peer(data, 5)) / 5
        torch.cuda.empty_cache()

        agree = bool(np.isclose(*scores, rtol=1e-4))
        note = f"target {self.work.goal} ms" if self.work.goal else ""
        cells = [
            self.work,
            _ms(own),
            _ms(other),
            f"{other / own:.1f}×",
            _ms(ceiling),
            f"{ceiling / own:.0%}",
            _ms(fixed),
        ]
        print("|", " | ".join(map(str, [*cells, note if agree else f"**wrong**: scores {scores}"])), "|", flush=True)
        return agree

    def _ours(self, steps: int) -> Any:
        return jax.device_get(
            jaxem.fit(self._model, self._data, self._start, tol=0, max_steps=steps, progress=False).params
        )

    def _peer(self, data: torch.Tensor, steps: int) -> Any:
        special = {"full": torch_steps.full_gaussian, "k-means": torch_steps.kmeans, "HMM": torch_steps.hmm}
        params = {name: torch.from_numpy(value).to(data.device) for name, value in self._start.items()}
        for _ in range(steps):
            params = special.get(self.work.kind, torch_steps.gaussian)(params, data)
        return {name: value.cpu().numpy() for name, value in params.items()}

    def _score(self, params: Any) -> float:
        return np.asarray(jaxem.log_likelihood(self._model, params, self._data), np.float64).sum()


def seconds(run: Callable[[], Any]) -> float:
    """Return the median time of three warm calls."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _ms(duration: float) -> str:
    return f"{1e3 * duration:.2f} ms"
