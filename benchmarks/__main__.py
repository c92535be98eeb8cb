"""Time jaxem against its peers, and print Markdown. Only an error fails the run: a missed target does not."""

import argparse
import os
import sys
from dataclasses import replace

from benchmarks import report
from benchmarks.tables import TABLES, Row
from benchmarks.workers import Failure


def main() -> int:
    names = [row.name for rows in TABLES.values() for row in rows]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"rows to run, or how their names begin: {', '.join(names)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything works")
    parser.add_argument("--repeats", type=int, help="timed calls of each contender (3; with --quick, 1)")
    parser.add_argument("--steps", type=int, help="steps of each timed call, where they are fixed (most rows: 20)")
    options = parser.parse_args()
    if unknown := [prefix for prefix in options.names if not any(name.startswith(prefix) for name in names)]:
        parser.error(f"no row begins with {' or '.join(unknown)}. The rows are {', '.join(names)}.")
    repeats = (1 if options.quick else 3) if options.repeats is None else options.repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1.")

    # The peers run on the processor, and a cache on disk would hide the cost of a first call.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    print(f"# Benchmarks\n\n{report.machine()}")
    print(f"- Times: medians of {repeats} interleaved warm calls, in float32 unless noted")
    print("- Scores: the log-likelihood per row, or minus the inertia per row, recomputed in float64")
    if options.steps:
        print(f"- Each call takes {options.steps} steps, over which its fixed costs are spread")
    if options.quick:
        print("- **Tiny sizes: these figures say nothing about the targets.**")

    sound = True
    for title, rows in TABLES.items():
        if chosen := [row for row in rows if row.name.startswith(tuple(options.names) or "")]:
            chosen = [row._replace(task=replace(row.task, steps=options.steps or row.task.steps)) for row in chosen]
            sound &= print_table(title, chosen, repeats, quick=options.quick)
    return 0 if sound else 1


def print_table(title: str, rows: list[Row], repeats: int, *, quick: bool) -> bool:
    """Print each row as it is measured, and tell whether all could be."""
    print(f"\n## {title}\n")
    print(report.table_row(report.COLUMNS))
    print(report.table_row("---" for _ in report.COLUMNS), flush=True)
    notes, sound = {}, True
    for row in rows:
        task = row.task.tiny() if quick else row.task
        try:
            finding = row.measure(task, repeats)
            cells, notes[row.name] = report.cells(finding, row.goal), " ".join(finding.notes)
        except Failure as failure:
            cells, notes[row.name], sound = [*[""] * 5, "error"], f"Error: {failure}", False
        print(report.table_row([row.name, str(task), *cells]), flush=True)
    print("", *(f"- {name}: {note}" for name, note in notes.items()), sep="\n", flush=True)
    return sound


if __name__ == "__main__":
    sys.exit(main())
