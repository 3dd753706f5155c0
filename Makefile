PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= build/lowest

.PHONY: demo test lowest bench gpu paper

demo: .venv/installed
	$(BIN)/sepda demo --out out/demo --overwrite

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# The tests, with each dependency at the floor that pyproject.toml declares.
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install uv
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --resolution lowest-direct --editable ".[test]"
	$(LOWEST)/bin/pytest $(TESTS)

bench: .venv/installed
	$(BIN)/python -m benchmarks.real_speed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.real_pairs $(if $(SEPDA_ANTS_PYTHON),--peers)
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.matrix

gpu: .venv/installed
	$(BIN)/pytest tests/test_devices*.py
	$(BIN)/python -m benchmarks.gpu

paper: .venv/installed
	$(BIN)/python -m benchmarks.paper

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[test,bench]"
	touch $@
