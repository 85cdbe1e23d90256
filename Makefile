PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint test-oldest test-vllm

$(VENV)/installed: pyproject.toml constraints.txt src/manyheads/nn/streaming.c
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/manyheads inspect openai-community/gpt2

# Tiny models gain nothing from threads, so each core runs tests of its own.
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m "not slow"

test-slow: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL) -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests on tiny models, on the oldest torch and transformers that pyproject.toml admits.
floor = $(shell sed -n 's/.*"$(1)>=\([0-9.]*\).*/$(1)==\1/p' pyproject.toml)
OLDEST := $(VENV)-oldest
OLDEST_TESTS := tests/loading tests/modeling tests/models tests/api tests/edit/test_slicing.py

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile $(call floor,torch) $(call floor,transformers) \
		--editable ".[lora,media,onnx]" beartype hypothesis pytest pytest-xdist
	touch $@

test-oldest: $(OLDEST)/installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest $(PARALLEL) -m "not hub" $(OLDEST_TESTS)

# The plug-in in the real vLLM, and the Triton kernels, both without a GPU.
SERVING := $(VENV)-vllm

$(SERVING)/installed: pyproject.toml .ci/install-vllm
	PYTHON=$(PYTHON) .ci/install-vllm $(SERVING)
	touch $@

# Several processes import vLLM, which takes far longer without bytecode.
test-vllm: $(SERVING)/installed
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(SERVING)/bin/pytest --confcutdir tests/serving tests/serving
