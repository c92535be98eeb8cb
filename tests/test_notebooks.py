"""Every notebook runs from top to bottom, and is stored without its outputs."""

import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))
# The others spend their time compiling.
HEAVY = {"differentiable_layer", "large_data"}
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_is_stored_without_outputs(path):
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(path))


def test_runs_without_a_warning(path, tmp_path):
    # The cells are plain Python, so a fresh interpreter does what a kernel would.
    script = tmp_path / f"{path.stem}.py"
    script.write_text("\n\n".join(cell.source for cell in code_cells(path)), encoding="utf-8")
    # Without a screen, showing a figure warns.
    command = [sys.executable, "-W", "error::UserWarning", "-W", "ignore:FigureCanvasAgg", script]
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    if path.stem not in HEAVY:
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
