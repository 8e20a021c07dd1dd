PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint bench qualify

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
	$(BIN)/python -m benchmarks.training configs/benchmarks/training.toml
	$(BIN)/python -m benchmarks.optimiser_study configs/benchmarks/optimiser_study.toml
	$(BIN)/python -m benchmarks.layers configs/benchmarks/layers.toml
	$(BIN)/python -m benchmarks.probes configs/benchmarks/probes.toml
	$(BIN)/python -m benchmarks.few_shot configs/benchmarks/few_shot.toml
	$(BIN)/python -m benchmarks.peers configs/benchmarks/peers.toml

# It installs nothing, so that it runs with no network: in .venv if there is one, or else in PYTHON's environment.
qualify:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.qualify configs/benchmarks/qualify.toml

.venv/dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -e '.[dev]'
	touch $@
