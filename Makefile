PYTHON ?= python3
BIN := .venv/bin
# RPC lets a model spread over machines. Add a GPU backend here: make run BACKEND=-DGGML_CUDA=ON
BACKEND ?=
export CMAKE_ARGS ?= -DGGML_RPC=ON -DCMAKE_PROJECT_llama.cpp_INCLUDE="$(CURDIR)/scripts/lean.cmake" $(BACKEND)

# pip reuses a wheel whatever flags built it, and images need one that has mtmd.
with_mtmd = $(1) -c "import llama_cpp.mtmd_cpp" 2> /dev/null || { $(1) -m pip cache remove llama_cpp_python; \
	$(1) -m pip install --quiet --force-reinstall --no-deps "$$($(1) -m pip freeze | grep -i '^llama.cpp.python==')"; }

.PHONY: run setup test test-slow lint types docs zoo

run: setup
	$(BIN)/tokenglass chat $(if $(ARGS),$(ARGS),--starter)

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	@echo "The first install compiles llama.cpp, which takes about 7 minutes on two cores."
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	$(call with_mtmd,$(BIN)/python)
	touch $@

# The tests start hundreds of processes, which must not each compile the source.
test: setup
	$(BIN)/python -m compileall -q cli tui diagnostics engine configs
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow' --timeout 240 $(ARGS)

test-slow: setup
	$(BIN)/pytest -n 2 --dist loadfile -m slow --timeout 480 $(ARGS)

# The zoo has an environment of its own, because transformers holds tokenizers back. TORCH can name a smaller build.
ZOO := build/zoo
TORCH ?= torch
zoo: $(ZOO)/venv/installed
	$(ZOO)/venv/bin/pytest tests/zoo >&2
	@TOKENGLASS_HOME=$(ZOO)/home $(ZOO)/venv/bin/python scripts/zoo.py $(ARGS)

$(ZOO)/venv/installed: pyproject.toml
	$(PYTHON) -m venv $(ZOO)/venv
	$(ZOO)/venv/bin/python -m pip install --quiet "$(TORCH)" -e ".[dev,original]"
	$(call with_mtmd,$(ZOO)/venv/bin/python)
	touch $@

lint: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

# mypy cannot follow setuptools' package-dir mapping, so it gets the namespace as a folder of links.
types: setup
	mkdir -p build/types/tokenglass
	for p in cli tui diagnostics engine configs; do ln -sfn ../../../$$p build/types/tokenglass/$$p; done
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p tokenglass

docs: setup
	$(BIN)/python scripts/reference.py > docs/reference.md
