PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-oldest

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/manyheads inspect openai-community/gpt2

# Tiny models gain nothing from threads, so each core runs tests of its own.
test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The family contract on the oldest transformers that pyproject.toml admits.
OLDEST := $(shell sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' pyproject.toml)
test-oldest: $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/oldest "transformers==$(OLDEST)"
	PYTHONPATH=$(VENV)/oldest $(BIN)/pytest --disable-plugin-autoload \
		tests/models/test_family_contract.py tests/edit/test_slicing.py
