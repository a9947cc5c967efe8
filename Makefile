# Each target first sets up its virtual environment, and does so again when the build's inputs change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint unit wheel benchmarks gpu setup
.NOTPARALLEL:

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: lint unit wheel

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start many processes, which would each compile the source where Python may not cache it.
unit: $(INSTALLED)
	$(BIN)/python -m scripts.install_llama_cpp
	$(BIN)/python -m compileall -q src tests benchmarks
	$(BIN)/python -m pytest -n 2 --dist loadgroup

wheel: $(INSTALLED)
	$(BIN)/python -m scripts.check_install

benchmarks: $(INSTALLED)
	$(BIN)/python -m scripts.install_llama_cpp
	$(BIN)/python -m benchmarks

gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml CMakeLists.txt scripts/set_up.py $(wildcard csrc/*/*)
	$(PYTHON) scripts/set_up.py $(VENV)
	touch $@
