MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
PYTHON ?= python3

BIN := .venv/bin
INSTALL := UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode
NATIVE_SOURCES := $(shell find csrc -type f)

export VLLM_NO_USAGE_STATS = 1
export DO_NOT_TRACK = 1
export HF_HUB_DISABLE_TELEMETRY = 1
export VLLM_HOST_IP = 127.0.0.1
export GLOO_SOCKET_IFNAME = lo

.PHONY: serve test lint format benchmark install

serve: install
	VLLM_PLUGINS=lowbit $(BIN)/vllm serve "$(MODEL)" --quantization lowbit \
		--host 127.0.0.1 --port $(PORT) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/lint-imports

format: .venv/.dependencies
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

benchmark: install
	for name in linear fp8 moe; do $(BIN)/python -m benchmarks.$$name || exit; done

install: .venv/.plugin

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.dependencies: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --group build --group dev
	touch $@

# Without isolation, the build uses the torch that vLLM brought instead of downloading another.
.venv/.plugin: .venv/.dependencies setup.py CMakeLists.txt $(NATIVE_SOURCES)
	$(INSTALL) --no-build-isolation --no-deps --reinstall --editable .
	touch $@
