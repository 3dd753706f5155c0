PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench gpu paper

demo: .venv/installed
	$(BIN)/sepda demo --out out/demo --overwrite

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

bench: .venv/installed
	$(BIN)/python -m benchmarks.matrix

gpu: .venv/installed
	$(BIN)/pytest tests/test_devices*.py
	$(BIN)/python -m benchmarks.gpu

paper: .venv/installed
	$(BIN)/python -m demos.paper

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[test,bench]"
	touch $@
