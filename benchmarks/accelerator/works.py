"""The timed work: its sizes, its data, and the least that the hardware must do for a step."""

from typing import NamedTuple

import numpy as np

import jaxem
from jaxem import families, models


class Work(NamedTuple):
    """A model of K components on `sequences` × N rows of D columns. `goal` is in milliseconds a step on an H100."""

    kind: str
    n: int
    d: int
    k: int
    sequences: int = 0
    goal: float | None = None

    def __str__(self) -> str:
        return f"{self.kind}, {f'{self.sequences} × ' if self.sequences else ''}{self.n:,}, {self.d}, {self.k}"

    def small(self) -> "Work":
        """Return work of the same kind for a CPU."""
        n = 25_600 if self.sequences <= 1 else 400
        return Work(self.kind, n, min(self.d, 8), min(self.k, 16), min(self.sequences, 64))

    def model(self) -> jaxem.Model:
        """Return jaxem's model."""
        if self.kind == "HMM":
            return models.hmm(families.Gaussian("diag"), self.k)
        return models.kmeans(self.k) if self.kind == "k-means" else models.gaussian_mixture(self.k, self.kind)

    def simulate(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the data and a start near the truth, in float32."""
        rng, shape = np.random.default_rng(0), (self.sequences, self.n) if self.sequences else (self.n,)
        centres = rng.standard_normal((self.k, self.d), np.float32) * (12.5 / self.d) ** 0.5
        z = np.cumsum((rng.random(shape) < 0.1) * rng.integers(self.k, size=shape), axis=-1) % self.k
        uniform, wide = np.full(self.k, 1 / self.k), np.full_like(centres, 2)
        others = {
            "k-means": {},
            "spherical": {"weights": uniform, "covariances": wide[:, 0]},
            "diag": {"weights": uniform, "covariances": wide},
            "full": {"weights": uniform, "covariances": wide[:, None] * np.eye(self.d)},
            "HMM": {"initial": uniform, "transitions": 0.5 * (np.eye(self.k) + uniform), "covariances": wide},
        }
        start = {"means": centres + rng.normal(size=centres.shape) / np.sqrt(self.d), **others[self.kind]}
        data = centres[z] + rng.standard_normal((*shape, self.d), np.float32)
        return data, {name: value.astype(np.float32) for name, value in start.items()}

    def least_seconds(self, bytes_per_second: float, flops_per_second: float) -> float:
        """Return the time to read the data once or to make a step's matrix products, whichever is longer."""
        rows = self.n * max(self.sequences, 1)
        widths = {
            "k-means": self.d,
            "spherical": 2 * (self.d + 2),
            "diag": 2 * (2 * self.d + 1),
            "full": (self.d + 1) * (self.d + 2),
            "HMM": 2 * (2 * self.d + 1) + 3 * self.k,
        }
        return rows * max(4 * self.d / bytes_per_second, 2 * self.k * widths[self.kind] / flops_per_second)


WORKS = [
    Work("spherical", 1_000_000, 128, 1024, goal=25),
    Work("diag", 1_000_000, 128, 1024),
    Work("full", 10_000_000, 16, 64),
    Work("full", 1_000_000, 64, 64),
    Work("k-means", 1_000_000, 128, 1024),
    Work("HMM", 10_000_000, 4, 8, sequences=1),
    Work("HMM", 1000, 16, 64, sequences=4096),
]
