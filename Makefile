PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find csrc kernels -type f) setup.py pyproject.toml

.PHONY: demo test lint bench gpu-check install-check

demo: .venv/demo.ready
	$(BIN)/ivyolo demo

test: .venv/test.ready
	$(BIN)/pytest

lint: .venv/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	find csrc kernels tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(BIN)/clang-format --dry-run --Werror

# Ultralytics brings an OpenCV that needs a display's libraries, in place of the headless one.
bench: .venv/bench.ready
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	$(BIN)/python -m bench.report

# Needs no network: it uses the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) -m tests.gpu.check

install-check:
	$(PYTHON) -m tests.installs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/test.ready: EXTRAS := [test,lint]
.venv/bench.ready: EXTRAS := [test,bench]
.venv/%.ready: $(KERNELS) | $(BIN)/python
	$(BIN)/pip install -e '.$(EXTRAS)'
	touch $@
