# Each target builds the environment that it needs. ARGS goes to pytest or to the benchmarks.
PYTHON ?= python3
ARGS ?=
DEV := .venv-dev/bin
# These two variables would hold the peers' BLAS to kernels slower than the processor's own.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv-bench/bin/python

.PHONY: demo test lint format bench width notebooks clean

demo: .venv-dev/installed
	$(DEV)/python examples/demo.py

test: .venv-dev/installed
	$(DEV)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv-dev/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy jaxem

format: .venv-dev/installed
	$(DEV)/ruff check --fix-only .
	$(DEV)/ruff format .

bench: .venv-bench/installed
	$(BENCH) -m benchmarks $(ARGS)

width: .venv-bench/installed
	$(BENCH) -m benchmarks.width $(ARGS)

notebooks: .venv-notebooks/installed
	.venv-notebooks/bin/jupyter lab notebooks

clean:
	rm -rf .venv-dev .venv-bench .venv-notebooks

# One environment for each dependency group of pyproject.toml. pip reads groups from 25.1 on.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --editable . --group $*
	touch $@
