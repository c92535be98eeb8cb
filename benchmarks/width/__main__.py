"""Print the width tables as Markdown. Only an error or a disagreement fails the run."""

import argparse
import os
import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from benchmarks import report
from benchmarks.tasks import Params
from benchmarks.width.cases import GAUSSIANS, TABLES, Case
from benchmarks.workers import Contender, Failure, Worker

_DOORS = {"jaxem": "ours.calls", "jaxem.sklearn": "scikit.adapted"}
_PEERS = {
    "scikit-learn": ("scikit.calls", (*GAUSSIANS, "k-means", "factors")),
    "pomegranate": ("pomegranate.calls", ("full", "diag", "Poisson", "Bernoulli", "categorical")),
    "hmmlearn": ("hmmlearn.calls", ("HMM",)),
    "dynamax": ("dynamax.calls", ("HMM", "state space")),
    "statsmodels": ("statsmodels.calls", ("state space",)),
}
_COLUMNS = ["fit", "default fit", "log_likelihood", "posterior", "predict", "sample", "filtered", "transform"]
_MATTERS = 0.01


class Bench:
    """One process for each library and precision, and what went wrong in them."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._workers = stack, {}
        self.notes: list[str] = []
        self.sound = True

    def measure(self, case: Case) -> dict[str, Params]:
        """Return each library's timings. A peer's are left out where its answer is not jaxem's."""
        peers = {name: entry for name, (entry, models) in _PEERS.items() if case.model in models}
        found = {name: self._run(name, entry, case) for name, entry in (_DOORS | peers).items()}
        for library, timings in found.items():
            for name in timings.keys() & found["jaxem"].keys():
                if name == "default fit":
                    self._compare_fits(case, library, found["jaxem"][name], timings[name])
                elif not _agree(found["jaxem"][name][2:], timings[name][2:]):
                    self._note(case, library, f"gives another answer to `{name}`, and is left out")
                    del timings[name]
        return found

    def _compare_fits(self, case: Case, library: str, own: np.ndarray, other: np.ndarray) -> None:
        if len(other) > 2 and other[2] > own[2] + 1e-4 * max(abs(own[2]), 1):
            self.notes.append(f"{case}: a default fit scores {other[2]:.4f} in {library}, and {own[2]:.4f} in jaxem.")

    def _run(self, library: str, entry: str, case: Case) -> Params:
        key = library, case.dtype
        if key not in self._workers:
            self._workers[key] = self._stack.enter_context(
                Worker(Contender(library, f"wide.{entry}", dtype=case.dtype))
            )
        try:
            self._workers[key].prepare(case)
            timings = self._workers[key].call().params
        except Failure as failure:
            del self._workers[key]
            self._note(case, library, str(failure))
            return {}
        for name in [name for name in timings if timings[name].dtype.kind == "U"]:
            self._note(case, library, f"raised {timings.pop(name)} in `{name}`")
        return timings

    def _note(self, case: Case, library: str, fault: str) -> None:
        self.notes.append(f"{case}: {library} {fault}.")
        self.sound &= library not in _DOORS


def _agree(own: np.ndarray, other: np.ndarray) -> bool:
    """Allow for the near ties that rounding breaks differently."""
    return own.shape == other.shape and np.sum(~np.isclose(own, other, rtol=2e-3, atol=2e-3)) <= 0.005 * len(own)


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.00995 else f"{1e3 * seconds:.2g}"


def _cell(name: str, found: dict[str, Params]) -> str:
    """Return the warm times of jaxem, of its adapter and of the fastest peer. Bold is slower than a peer of 10 ms."""
    warm = {library: timings[name][1] for library, timings in found.items() if name in timings}
    peer = min(warm.keys() - _DOORS, key=warm.get, default=None)
    texts = []
    for door in (door for door in _DOORS if door in warm):
        slower = peer is not None and warm[door] > warm[peer] > _MATTERS
        texts.append(f"**{_milliseconds(warm[door])}**" if slower else _milliseconds(warm[door]))
    return ", ".join(texts) + (f" / {_milliseconds(warm[peer])} {peer[:2]}" if texts and peer else "")


def _first_calls(found: dict[str, Params]) -> str:
    """Return the seconds of the first fit, and of the slowest first call among the other columns."""
    firsts = {name: timing[0] for name, timing in found["jaxem"].items() if name in _COLUMNS}
    fits = [firsts.pop(name) for name in _COLUMNS[:2] if name in firsts]
    return ", ".join(f"{max(seconds):.1f}" for seconds in (fits, firsts.values()) if seconds)


def print_table(title: str, results: dict[Case, dict[str, Params]]) -> None:
    """Print a row for each case, and then the functions that have no column."""
    columns = [name for name in _COLUMNS if any(_cell(name, found) for found in results.values())]
    header = [title, *(name if " " in name else f"`{name}`" for name in columns), "First calls"]
    print("", report.table_row(header), report.table_row("---" for _ in header), sep="\n")
    for case, found in results.items():
        print(report.table_row([str(case), *(_cell(name, found) for name in columns), _first_calls(found)]))
    for case, found in results.items():
        others = {name: timing for name, timing in found["jaxem"].items() if name not in _COLUMNS}
        if others:
            texts = (f"`{name}` {_cell(name, found)} ({timing[0]:.1f} s)" for name, timing in others.items())
            print(f"\nAt {case}: {'; '.join(texts)}.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.width", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--only", default="", help="the cases whose description holds this text")
    parser.add_argument("--functions", nargs="*", default=[], help="the functions to time")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything works")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {' or '.join(unknown)}. The tables are {', '.join(TABLES)}.")

    # The peers run on the processor, and a cache on disk would hide the cost of a first call.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    print(f"# Width\n\n{report.machine()}")
    print("- Cells: warm milliseconds of jaxem, of jaxem.sklearn / of the fastest peer, with its first two letters")
    print("- First calls: seconds for a fit, and for the slowest other function")
    sound = True
    for title in options.tables or TABLES:
        cases = [
            replace(case, functions=tuple(options.functions)) for case in TABLES[title] if options.only in str(case)
        ]
        with ExitStack() as stack:
            bench = Bench(stack)
            print_table(title, {case: bench.measure(case.tiny() if options.quick else case) for case in cases})
        print("", *(f"- {note}" for note in bench.notes), sep="\n", flush=True)
        sound &= bench.sound
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
