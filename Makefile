PYTHON ?= python3
BIN := .venv/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo test test-slow test-backends lint bench

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: .venv/ready
	$(BIN)/pytest -q -n 2

test-slow: .venv/ready
	$(BIN)/pytest -q -n 2 -m slow

test-backends: .venv/ready
	$(BIN)/pip install --quiet jax torch==2.13.0
	KERAS_BACKEND=jax $(BIN)/pytest -q -n 2 tests/layers tests/tools
	KERAS_BACKEND=torch $(BIN)/pytest -q -n 2 tests/layers tests/tools

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/python benchmarks/inference.py --chart docs/images/speed.png
	$(BIN)/python benchmarks/training.py 1
	$(BIN)/python benchmarks/training.py 2
	$(BIN)/python benchmarks/export_cost.py
