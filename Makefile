# Each target sets up what it needs in $(VENV). PYTHON picks the interpreter, PINS extra requirements.
# `test` needs the Python that .python-version names, as onnxruntime has no build for a newer one.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
ARGS ?=
# Which tests run, as for `pytest -m`. ARGS=--exhaustive runs every combination of their parameters.
MARKS ?= not slow
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/*.* csrc/cpu/*/*.* csrc/cuda/*.*) csrc/runtime/launcher.h

.PHONY: test lint demo bench bench-host kernel-report

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup -m '$(MARKS)' $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/has-demo
	$(BIN)/python -m examples.mnist $(ARGS)

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks ops $(ARGS)

# On the null GPU, with the C++ runtime and without it; then on the CPU. NULLGPU= uses a real GPU instead.
NULLGPU ?= tools/nullgpu/run
bench-host: $(VENV)/has-bench
	$(NULLGPU) $(BIN)/python -m benchmarks host $(ARGS)
	FASTDROP_RUNTIME=0 $(NULLGPU) $(BIN)/python -m benchmarks host $(ARGS)
	$(BIN)/python -m benchmarks host --device cpu $(ARGS)

kernel-report: $(VENV)/has-bench
	$(BIN)/python -m benchmarks kernels $(ARGS)

$(VENV)/has-%: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]' $(PINS)
	touch $@ $(if $(filter test,$*),$(addprefix $(VENV)/has-,bench demo lint))

# Python 3.15, for .ci/ship. It takes the gigabytes of CUDA libraries from $(VENV), as hard links.
.venv-newest/has-torch: $(VENV)/has-test
	python3.15 -m venv --clear $(@D)
	cp -al $(VENV)/lib/python*/site-packages/nvidia* $(@D)/lib/python3.15/site-packages
	$(@D)/bin/pip install --quiet --no-compile torch ninja pytest transformers peft
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
