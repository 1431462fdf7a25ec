PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: run test test-all lint docs bench install

run: $(READY)
	$(BIN)/deepgames run digits

# Most of the tests' time goes on compiling tiny programs, which this flag halves.
PYTEST = XLA_FLAGS="--xla_backend_optimization_level=0 $(XLA_FLAGS)" $(BIN)/pytest -q -n 2 --dist loadfile

test: $(READY)
	$(PYTEST) -m "not slow"

# MARKS narrows it by pytest's markers, as in `make test-all MARKS=slow`.
test-all: $(READY)
	$(PYTEST) -m "$(MARKS)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/api_reference.py --check

docs: $(READY)
	$(BIN)/python tools/api_reference.py

bench: $(READY)
	$(BIN)/python experiments/benchmark.py
	$(BIN)/python experiments/gpt2.py

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
