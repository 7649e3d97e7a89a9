PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test

demo: $(VENV)/base.installed
	$(BIN)/onnxpress demo

test: $(VENV)/dev.installed $(VENV)/webgpu examples/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A second provider to test on. It replaces the onnxruntime module, so it lives apart. Where there is no wheel, its tests skip.
$(VENV)/webgpu: | $(BIN)/python
	-$(BIN)/python -m pip install --no-deps --target $@ onnxruntime-webgpu

# Without npm, the tests of the Node and browser examples skip.
examples/node_modules: examples/package.json
	-npm install --prefix examples --ignore-scripts --no-package-lock --no-audit

$(VENV)/base.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/dev.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
