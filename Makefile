PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint bench

test: .venv/dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

demo: .venv/dev
	$(BIN)/jaxlogreg run configs/demo.toml

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	$(BIN)/python -m pip install -q -e '.[bench]'
	$(BIN)/python -m benchmarks.peers configs/benchmarks/peers.toml

.venv/dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e '.[dev]'
	touch $@
