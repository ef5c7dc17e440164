# Each target sets up .venv first. PINS narrows what pip installs, as in: make test PINS=torch==2.11.0
PYTHON ?= python$(file < .python-version)
PINS ?=
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint benchmark

demo: $(READY)
	$(BIN)/python examples/ema.py

test: $(READY)
	$(BIN)/python -m pytest -n logical --maxprocesses 12 --maxschedchunk 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable ".[cute,dev]" $(PINS)
	touch $@
