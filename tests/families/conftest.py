import pytest


@pytest.fixture(autouse=True)
def _compile_quickly(unoptimized):
    """Every family compiles programs of its own, which is most of these tests' time."""
