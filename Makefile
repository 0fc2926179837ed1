PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
LOWEST ?= build/lowest
TESTS ?= -n 2 --dist loadfile

# JAX's extra for the NVIDIA GPU that is present, if any. CUDA 13 needs driver 580 and compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && $$1 + 0 >= 525 { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12") }')
# PyTorch's wheel on PyPI is for CUDA 13, so an older driver gets the CUDA 12 build of the locked version.
TORCH_cuda12 = $(shell grep '^torch==' requirements.lock)+cu126 --extra-index-url https://download.pytorch.org/whl/cu126

.PHONY: demo test test-quick test-lowest lint flags gpu-benchmark install lock

demo: $(READY) $(CUDA:%=.venv/%/.extra)
	$(CUDA:%=PYTHONPATH=.venv/% )$(BIN)/python -m probing_jax.run --flagfile=demo.flags

gpu-benchmark: $(READY) $(CUDA:%=.venv/%/.extra)
	$(CUDA:%=PYTHONPATH=.venv/% )$(BIN)/python -m benchmarks.gpu

test: $(READY)
	$(BIN)/python -m pytest -q $(TESTS)

test-quick: $(READY)
	$(BIN)/python -m pytest -q -m "not slow" $(TESTS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest -q $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

flags: $(READY)
	$(BIN)/python -m probing_jax.settings.manual docs/flags.md

install: $(READY)

$(READY): requirements.lock pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# In a folder of its own, so that the tests see only what is locked.
.venv/%/.extra: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D) --constraint requirements.lock 'jax[$*]' $(TORCH_$*)
	touch $@

# The lowest version of each direct dependency that pyproject.toml allows.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --compile-bytecode --python $(LOWEST) --resolution lowest-direct --upgrade --editable '.[dev]'
	touch $@

# Records what .venv holds, less the profiler. Each platform gets its own build of that PyTorch, and Windows no uvloop.
lock:
	$(BIN)/python -m pip freeze --all --exclude-editable --exclude pip --exclude py-spy | \
		sed -e 's/+cpu$$//' -e '/^uvloop==/s/$$/ ; platform_system != "Windows"/' > requirements.lock
