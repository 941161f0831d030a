# Each target sets up what it needs in a virtual environment. For another stack:
#   make test PYTHON=python3.12 VENV=.venv312 TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TESTS ?= tests
WORKERS ?= 2
EXTRAS ?= test
# Or uv, which is much quicker with a CUDA build of torch, but ignores pip's settings.
INSTALLER ?= pip

BIN := $(VENV)/bin
INSTALL.pip := $(BIN)/python -m pip install --quiet --no-compile
INSTALL.uv := $(BIN)/uv pip install --quiet --python $(BIN)/python
INSTALL := $(INSTALL.$(INSTALLER))
comma := ,

.PHONY: demo test test-quick lint docs tutorials chart wheel check-wheel gpu-check install

demo: $(VENV)/.with-demo
	$(BIN)/python examples/demo.py

# A file's tests stay in one worker, so that what they share is built once.
test: $(VENV)/.with-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --require-all -n $(WORKERS) --dist loadfile \
		--no-loadscope-reorder --durations 10 $(TESTS)

test-quick:
	$(MAKE) test TESTS='-m "not slow" $(TESTS)'

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# With ruff on the path, long signatures get a line for each argument.
docs: $(VENV)/.with-docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m mkdocs build --strict

tutorials: $(VENV)/.with-test
	$(BIN)/python -m scripts.tutorials docs/tutorials/devices.md --second-device
	$(BIN)/python -m scripts.tutorials docs/tutorials/hierarchical.md
	$(BIN)/python -m scripts.tutorials docs/tutorials/regression.md

chart: $(VENV)/.with-demo
	$(BIN)/python scripts/chart.py

wheel: $(VENV)/.with-wheel
	$(BIN)/python -m build

check-wheel: $(VENV)/.with-wheel
	OMP_NUM_THREADS=1 $(BIN)/python scripts/check_wheel.py

# With $(PYTHON)'s own torch and Pyro, if it has both: then nothing is installed. Otherwise in
# $(VENV), once a GPU has answered. One part: make gpu-check PARTS=cuda
gpu-check:
	@if $(PYTHON) -c 'from importlib.util import find_spec as has; raise SystemExit(not (has("torch") and has("pyro")))'; then \
		$(PYTHON) benchmarks/gpu_check.py $(PARTS); \
	elif nvidia-smi -L 2>/dev/null; then \
		echo "$(PYTHON) lacks torch or Pyro, so $(VENV) is used."; \
		$(MAKE) $(VENV)/.with-test $(VENV)/.with-benchmark && $(BIN)/python benchmarks/gpu_check.py $(PARTS); \
	else \
		echo "gpu-check FAILED: nvidia-smi finds no NVIDIA GPU. Nothing was checked; make test needs none." >&2; \
		exit 1; \
	fi

# Several extras in one go: make install EXTRAS=test,lint
install: $(VENV)/.with-torch
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $(addprefix $(VENV)/.with-,$(subst $(comma), ,$(EXTRAS)))

$(VENV)/.with-torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
	$(if $(filter uv,$(INSTALLER)),$(INSTALL.pip) uv)
	$(INSTALL) '$(TORCH)'
	@touch $@

# The stem names an extra in pyproject.toml.
$(VENV)/.with-%: pyproject.toml $(VENV)/.with-torch
	$(INSTALL) --editable '.[$*]'
	@touch $@
