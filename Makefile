PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, which would each compile the source again without bytecode. With
# one worker on each core, more threads only wait, and glibc need not hand back memory after each batch.
unexport PYTHONDONTWRITEBYTECODE
pytest quick: export POLARS_MAX_THREADS := 1
pytest quick: export MALLOC_MMAP_THRESHOLD_ := 33554432
pytest quick: export MALLOC_TRIM_THRESHOLD_ := 268435456

.PHONY: demo quick test lint pytest

demo: .venv/installed
	$(BIN)/secondsite demo --out demo

test: .venv/installed-all
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/installed-all
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: .venv/installed-all
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[federated,images,onnx,stats,dev]'
	touch $@ .venv/installed
