MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
PYTHON ?= python3
WHEELS ?= dist

BIN := .venv/bin
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
PLUGIN_STAMP := .venv/.plugin$(LOWBIT_CUDA)
BYTECODE ?= --compile-bytecode
INSTALL := UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(BIN)/python $(BYTECODE)
OLDER := build/older-vllm
# The older of the two supported releases, and what it needs in another version than the newest.
OLDER_PACKAGES := 'vllm==0.35.*' 'transformers==5.25.*' orjson
NATIVE_SOURCES := $(shell find csrc -type f)
FORMATTED := $(filter %.h %.cpp %.cu %.cuh,$(NATIVE_SOURCES) $(shell find tests benchmarks))

export VLLM_NO_USAGE_STATS = 1
export DO_NOT_TRACK = 1
export HF_HUB_DISABLE_TELEMETRY = 1
export VLLM_HOST_IP = 127.0.0.1
export GLOO_SOCKET_IFNAME = lo
# So that ccache's objects also serve a checkout in another place.
export CCACHE_BASEDIR = $(CURDIR)
export CCACHE_NOHASHDIR = 1

.PHONY: serve test test-older-vllm lint format benchmark wheel install gpu-build gpu-check gpu-rehearsal gpu-pack gpu-smoke

serve: install
	VLLM_PLUGINS=lowbit $(BIN)/vllm serve "$(MODEL)" --quantization lowbit \
		--host 127.0.0.1 --port $(PORT) $(ARGS)

# Hundreds of forks import the package, and PYTHONDONTWRITEBYTECODE would have each compile it.
test: install
	$(BIN)/python -m compileall -q vllm_plugin_lowbit tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# It goes in front of the newest, whose torch it shares. So nothing is compiled again.
test-older-vllm: install $(OLDER)
	PYTHONPATH=$(CURDIR)/$(OLDER) $(MAKE) test ARGS="-m each_vllm $(ARGS)"

$(OLDER): Makefile | $(BIN)/uv
	rm -rf $@ $@.new
	$(INSTALL) --no-deps --target $@.new $(OLDER_PACKAGES)
	mv $@.new $@

lint: .venv/.dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
	$(BIN)/lint-imports

format: .venv/.dependencies
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

benchmark: install
	for name in linear schemes fp8 moe; do $(BIN)/python -m benchmarks.$$name || exit; done

# torch's libraries stay out of it, since they are in the process before ours is loaded.
wheel: .venv/.dependencies
	rm -rf build/lib.* build/plain-wheel
	$(BIN)/uv build --wheel --no-build-isolation --python $(BIN)/python --out-dir build/plain-wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' \
		--wheel-dir "$(WHEELS)" build/plain-wheel/*.whl

# Everything that gpu-check needs beside torch and Triton, for a machine that cannot download.
gpu-build:
	$(MAKE) install LOWBIT_CUDA=1
	$(INSTALL:--compile-bytecode=) --target build/gpu-tools pytest pytest-xdist rich

gpu-check:
	$(GPU_PYTHON) -m tests.gpu_check

gpu-rehearsal: install
	$(BIN)/python -m tests.emulator -m tests.gpu_check

# PYTHON must be of the version that the other machine has.
gpu-pack: $(BIN)/uv
	UV_SYSTEM_CERTS=1 $(BIN)/python -m tests.gpu_smoke.pack $(PYTHON)

gpu-smoke: $(if $(wildcard build/gpu-pack),,gpu-build)
	$(GPU_PYTHON) -m tests.gpu_smoke $(ARGS)

install: $(PLUGIN_STAMP)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.dependencies: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group build --group cuda --group dev
	touch $@

# Without isolation, the build uses the torch that vLLM brought instead of downloading another.
$(PLUGIN_STAMP): .venv/.dependencies setup.py CMakeLists.txt $(NATIVE_SOURCES)
	$(INSTALL) --no-build-isolation --no-deps --reinstall --editable .
	touch $@
