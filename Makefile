PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-quick lint bench census pins

demo: .venv/.local
	$(BIN)/mechdx demo

test: lint
	$(PYTEST)

# Tiny random models only: nothing is downloaded.
test-quick: lint
	$(PYTEST) -m "not weights"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks.patching

census: .venv/.dev
	$(BIN)/python -m tools.census

pins: .venv/.dev
	$(BIN)/pip install --upgrade --upgrade-strategy eager -e ".[dev]"
	(head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable) > constraints.new
	mv constraints.new constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs an extra, at the pinned versions, and leaves a stamp.
.venv/.local .venv/.dev: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing mechdx[$*] into .venv; the first time, this takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt -e ".[$*]"
	@touch $@
