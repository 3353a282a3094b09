PYTHON ?= python3
BIN := .venv/bin
GPU_REPORT ?= build/gpu-check
KERNELS := $(shell find csrc kernels -type f) setup.py pyproject.toml

.PHONY: demo test lint bench gpu-check gpu-rehearsal install-check

demo: .venv/demo.ready
	$(BIN)/ivyolo demo

test: .venv/test.ready
	$(BIN)/pytest

lint: .venv/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	find csrc kernels tests -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(BIN)/clang-format --dry-run --Werror

# Ultralytics brings an OpenCV that needs a display's libraries, in place of the headless one.
# OpenVINO brings a package that reports to Intel whenever OpenVINO is imported.
bench: .venv/bench.ready
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m bench --write $(BENCH_OPTIONS)

# Needs no network: it uses the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) -m tests.gpu.check --out "$(GPU_REPORT)"

# The same steps on the CPU, under the oldest versions that we support.
gpu-rehearsal: build/rehearsal/ready
	PATH="$(CURDIR)/build/rehearsal/bin:$$PATH" python -m tests.gpu.check --rehearse --out "$(GPU_REPORT)"

build/rehearsal/ready: tests/gpu/rehearsal-requirements.txt
	$(PYTHON) -m venv build/rehearsal
	build/rehearsal/bin/pip install -r $<
	touch $@

install-check:
	$(PYTHON) -m tests.installs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/test.ready: EXTRAS := [test,lint]
.venv/bench.ready: EXTRAS := [test,bench]
.venv/%.ready: $(KERNELS) | $(BIN)/python
	$(BIN)/pip install -e '.$(EXTRAS)'
	touch $@
