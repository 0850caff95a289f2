PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-all test-gpu lint docs sweep benchmarks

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
	$(BIN)/pytest --quiet --numprocesses 2 -m "not slow"

test-all: $(READY)
	ALL_SEEDS=1 $(BIN)/pytest --quiet --numprocesses 2

# It has an environment of its own, since fbgemm-gpu overwrites the files of fbgemm-gpu-cpu.
test-gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep GPU || \
		{ echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet torch==2.13.0 fbgemm-gpu==1.8.0 torchrec==1.8.0 --editable .
	.venv-gpu/bin/torchrun --standalone --nproc-per-node gpu -m tests.on_device
	.venv-gpu/bin/torchrun --standalone --nproc-per-node gpu examples/train_dlrm.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	PATH=$(CURDIR)/$(BIN):$$PATH NO_MKDOCS_2_WARNING=1 mkdocs build --strict

sweep: $(READY)
	$(BIN)/python -m tests.sweep

benchmarks: $(READY)
	$(BIN)/python -m benchmarks
