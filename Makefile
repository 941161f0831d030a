# Each target sets up what it needs in a virtual environment. For another stack:
#   make test PYTHON=python3.12 VENV=.venv312 TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TESTS ?= tests
WORKERS ?= 2

BIN := $(VENV)/bin

.PHONY: demo test lint install

demo: $(VENV)/.with-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.with-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) $(TESTS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

install: $(VENV)/.with-test

$(VENV)/.with-torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)'
	@touch $@

# The stem names an extra in pyproject.toml.
$(VENV)/.with-%: pyproject.toml $(VENV)/.with-torch
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	@touch $@
