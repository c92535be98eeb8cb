"""Markdown for the results, and for the machine that gave them."""

import math
import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

COLUMNS = ["Row", "Model, N, D, K", "jaxem", "Against", "Measured", "Target", "Aim", "Verdict"]
_PACKAGES = ["jaxem", "jax", "optax", "numpy", "scikit-learn", "pomegranate", "torch", "gmmx", "faiss-cpu"]


class Goal(NamedTuple):
    """What a figure must reach, and what it should. `lower` says that less is better."""

    target: float | None = None
    aim: float | None = None
    unit: str = "×"
    lower: bool = False

    def reaches(self, figure: float, bound: float) -> bool:
        return figure <= bound if self.lower else figure >= bound

    def show(self, bound: float | None) -> str:
        return "" if bound is None else f"{'≤' if self.lower else '≥'} {bound:g}{self.unit}"


class Finding(NamedTuple):
    """A measured figure. `shortfall` names a condition on the quality of the fit that was not met."""

    figure: float
    ours: str
    against: str
    notes: list[str]
    shortfall: str = ""


def verdict(finding: Finding, goal: Goal) -> str:
    if math.isnan(finding.figure):
        return "not measured"
    if finding.shortfall:
        return f"miss: {finding.shortfall}"
    if goal.target is not None and not goal.reaches(finding.figure, goal.target):
        return "miss"
    if goal.aim is None:
        return "" if goal.target is None else "pass"
    if goal.reaches(finding.figure, goal.aim):
        return "pass, aim met"
    return "short of the aim" if goal.target is None else "pass"


def cells(finding: Finding, goal: Goal) -> list[str]:
    """Return the last six of `COLUMNS`."""
    measured = f"{number(finding.figure)}{goal.unit}"
    bounds = goal.show(goal.target), goal.show(goal.aim)
    return [finding.ours, finding.against, measured, *bounds, verdict(finding, goal)]


def table_row(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(1e3 * seconds)} ms"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def machine() -> str:
    """Describe the hardware, the versions, and any settings that bear on speed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().total / 2**30
    installed = {found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'missing')}" for name in _PACKAGES)
    prefixes = ("OPENBLAS_", "OMP_", "MKL_", "XLA_", "JAX_")
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(prefixes)]
    return (
        f"- Hardware: {_processor()} ({platform.machine()}), {cores} cores, {memory:.0f} GiB\n"
        f"- Versions: {platform.system()}, Python {platform.python_version()}, {versions}\n"
        f"- Environment: {', '.join(settings) or 'defaults'}"
    )


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "unknown processor")
