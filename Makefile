BIN := .venv/bin
PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
# The first install looks for a GPU. To choose: make run BACKEND=cuda (or rocm, vulkan, cpu, auto, or CMake's flags)
BACKEND ?=
INSTALL = $(PYTHON) scripts/install $(if $(BACKEND),--backend="$(BACKEND)")

.PHONY: run setup test test-slow lint types docs zoo zoo-setup gpu gpu-prepare windows

run: setup
	$(BIN)/tokenglass chat $(if $(ARGS),$(ARGS),--starter)

setup:
	@$(INSTALL) --extras dev

# The tests start hundreds of processes, which must not each compile the source.
test: setup
	$(BIN)/python -m compileall -q cli tui diagnostics engine configs
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow' --timeout 240 $(ARGS)

test-slow: setup
	$(BIN)/pytest -n 2 --dist loadfile -m slow --timeout 480 $(ARGS)

# The zoo has an environment of its own, because transformers holds tokenizers back. TORCH can name a smaller build.
ZOO := build/zoo
TORCH ?= torch
zoo: zoo-setup
	$(ZOO)/venv/bin/pytest tests/zoo >&2
	@TOKENGLASS_HOME=$(ZOO)/home $(ZOO)/venv/bin/python scripts/zoo.py $(ARGS)

zoo-setup:
	@test -d $(ZOO)/venv || $(PYTHON) -m venv $(ZOO)/venv
	@$(ZOO)/venv/bin/python -m pip install --quiet "$(TORCH)" >&2
	@$(INSTALL) --venv $(ZOO)/venv --extras dev,original >&2

# A check of a GPU backend. Preparing fetches all that it needs, so that the build and the check need no network.
GPU := build/gpu
gpu: gpu-prepare
	@PIP_NO_INDEX=1 PIP_FIND_LINKS="$(CURDIR)/$(GPU)/packages" $(PYTHON) scripts/install \
		--backend="$(or $(BACKEND),auto)" --no-fallback --venv $(GPU)/venv --extras test
	@$(GPU)/venv/bin/python scripts/gpu.py $(ARGS)

gpu-prepare: $(GPU)/packages/fetched

$(GPU)/packages/fetched: pyproject.toml
	$(PYTHON) -m venv $(GPU)/venv
	$(GPU)/venv/bin/python -m pip download --quiet --dest $(@D) ".[test]" setuptools scikit-build-core cmake ninja
	touch $@

# The tests on a Windows Python under Wine. ARGS=tests/windows is the short form.
windows: build/windows/prepared
	scripts/windows/test $(ARGS)

build/windows/prepared: pyproject.toml scripts/windows/prepare | setup
	scripts/windows/prepare
	touch $@

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

# mypy cannot follow setuptools' package-dir mapping, so it gets the namespace as a folder of links.
types: setup
	mkdir -p build/types/tokenglass
	for p in cli tui diagnostics engine configs; do ln -sfn ../../../$$p build/types/tokenglass/$$p; done
	cd build/types && for system in linux win32 darwin; do \
		../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy/$$system --platform $$system -p tokenglass || exit; \
	done
	MYPYPATH=engine/system $(BIN)/mypy --cache-dir build/mypy/install scripts/install

docs: setup
	$(BIN)/python scripts/reference.py > docs/reference.md
