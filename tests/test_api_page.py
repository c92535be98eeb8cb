"""The API page lists every public name under its module, and no other."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).resolve().parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
MODULES = ["jaxem", *(f"jaxem.{name}" for name in ("constraints", "families", "models", "plot", "sklearn"))]


@pytest.mark.parametrize("name", MODULES)
def test_lists_the_public_names(name):
    module = importlib.import_module(name)
    public = {each for each in module.__all__ if not inspect.ismodule(getattr(module, each))}
    tables = re.findall(rf"^\| `{re.escape(name)}` .*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    assert {each for cell in cells for each in re.findall(r"`(\w+)", cell)} == public
