PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
NATIVE := CMakeLists.txt $(shell find csrc -type f)

# Modules are compiled when first imported, as most of PyTorch's never are.
unexport PYTHONDONTWRITEBYTECODE

# An edit repeats most of its input, as an agent's turns do. The text is the same both times.
DEMO := grep BoundedQueue benchmarks/workloads.jsonl | \
    $(BIN)/outrider generate HuggingFaceTB/SmolLM2-360M-Instruct --file /dev/stdin \
    --temperature 0 --quantization int8 --pipeline-parallel-size 2

.PHONY: demo test lint wheel-check fuzz bench gpu-check

demo: .venv/installed
	$(DEMO) --speculative-config none
	$(DEMO) --speculative-config '{"method": "auto", "num_speculative_tokens": 12}'

test: .venv/installed .venv/tools
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc tests -name '*.cpp' -o -name '*.h')

# The wheel is run from an empty folder, with only its dependencies taken from .venv.
wheel-check: .venv/installed
	rm -rf build/wheel && $(BIN)/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(BIN)/python tests/check_wheel.py build/wheel/*.whl

# Each parser for so many seconds, under atheris. `make test` has quick, seeded versions.
fuzz: .venv/installed .venv/tools
	$(BIN)/python tests/fuzz/explore.py $(or $(SECONDS),60)

# Compiles llama.cpp for this processor, which takes several minutes the first time.
bench: .venv/installed .venv/tools
	$(INSTALL) --requirement benchmarks/requirements.txt
	$(BIN)/python benchmarks/targets.py $(ARGS)

.venv/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint requirements-dev.txt --editable .
	touch $@

.venv/tools: requirements-dev.txt | .venv/installed
	$(INSTALL) --requirement requirements-dev.txt
	$(INSTALL) --no-deps speculators==0.9.0 dflash==0.1.0 compressed-tensors==0.21.0 accelerate==1.16.0 peft==0.22.0 mistral-common==1.13.1  # oracles; their pins are not needed
	touch $@

# The kernels without Python, for the tests to run under an emulator: as installed, and for Arm.
build/x86_64/kernel_outputs: tests/ops/kernel_outputs.cpp $(firstword $(wildcard build/cp*/libkernels.a))
	mkdir -p $(@D) && $(CXX) -std=c++20 -O1 -ffp-contract=off -pthread -Icsrc $^ -o $@

build/aarch64/kernel_outputs: tests/ops/kernel_outputs.cpp $(NATIVE)
	cmake -S . -B $(@D) -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
	    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build $(@D) --parallel 2

-include gpu.mk
