# PYTHON makes the virtual environments, and runs `gpu-check` with the packages it already has.
PYTHON ?= python3
OUT ?= gpu-results
VENV := .venv
# The tests' tensors are too small for threads to help, so the cores take a file each.
IN_PARALLEL := OMP_NUM_THREADS=1 PYTEST_ADDOPTS='--numprocesses auto --maxprocesses 4 --dist loadfile'

.PHONY: demo test lint install-check test-loops test-oldest bench bench-kernels gpu-check

demo: $(VENV)/.installed
	$(VENV)/bin/memdense compare

test: $(VENV)/.installed-dev
	$(IN_PARALLEL) $(VENV)/bin/pytest

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

install-check: $(VENV)/.installed
	bash .ci/install-check $(VENV)/bin/python

# `test` checks the kernels' main loops under the newest Triton, and this under the oldest.
test-loops: $(VENV)/.installed-dev
	$(VENV)/bin/pip install --quiet --upgrade --no-deps --target $(VENV)/oldest 'triton==3.6.*'
	PYTHONPATH=$(CURDIR)/$(VENV)/oldest $(VENV)/bin/pytest tests/kernels/test_loops.py

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable '.[dev]' 'torch==2.11.*' 'triton==3.6.*' \
		'torchvision==0.26.*' 'typer==0.19.*' 'huggingface_hub==1.0.*' 'numpy<2.4'
	$(IN_PARALLEL) .venv-oldest/bin/pytest

bench: $(VENV)/.installed-dev
	$(VENV)/bin/python -m bench.run
	$(VENV)/bin/python -m bench.drop_in
	$(VENV)/bin/python -m bench.resident
	$(VENV)/bin/python -m bench.recognised
	$(VENV)/bin/python -m bench.count
	$(VENV)/bin/python -m bench.host_time
	$(VENV)/bin/python -m bench.compile_time
	$(VENV)/bin/python -m bench.report

bench-kernels: $(VENV)/.installed-dev
	$(VENV)/bin/pytest bench --benchmark-columns=median,iqr

gpu-check:
	bash bench/gpu-check $(PYTHON) '$(OUT)'

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

# torchvision pins torch, so one call resolves both, whether or not `make demo` came first.
$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
