"""Check every model against float64, measure the device, and time jaxem against PyTorch and against the device.

On a CPU it runs small, only to show that it works. A wrong answer fails the run; a missed target does not.
"""

import argparse
import os
import sys
import time
import warnings

import jax
import torch

import jaxem
from benchmarks.accelerator.accuracy import print_accuracy
from benchmarks.accelerator.speed import print_speed


def main() -> int:
    parts = {"speed": print_speed, "accuracy": print_accuracy}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    only, began = parser.parse_args().only, time.perf_counter()
    # Both libraries, and several processes, share the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.simplefilter("ignore", jaxem.FitWarning)
    small = jax.default_backend() == "cpu"
    print(f"# {jax.devices()[0].device_kind}, jax {jax.__version__}, PyTorch {torch.__version__}")
    if small:
        print("\n**No accelerator: the sizes are small, and the figures say nothing about the targets.**")
    verdicts = [part(small) for name, part in parts.items() if only in (None, name)]
    print(f"\nThe run took {time.perf_counter() - began:.0f} s.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
