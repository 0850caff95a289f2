PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-all lint sweep benchmarks

setup: $(READY)

# TorchRec goes in without its dependencies, since fbgemm-gpu needs an NVIDIA driver to import.
$(READY): pyproject.toml setup.py Makefile $(wildcard ilp_planner/solver/compiled/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 \
		tqdm pyre-extensions --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

demo: $(READY)
	$(BIN)/ilp-planner demo

test: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2

test-all: $(READY)
	ALL_SEEDS=1 $(BIN)/pytest --quiet --numprocesses 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(READY)
	$(BIN)/python -m tests.sweep

benchmarks: $(READY)
	$(BIN)/python -m benchmarks
