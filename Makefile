# Each target sets up what it needs. Choose the interpreter with PYTHON=python3.12, say.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard mxpool/native/*/*.cc mxpool/native/*/*.h)

.PHONY: demo test bench clean

demo: .venv/.installed
	$(BIN)/python -m mxpool demo

test: .venv/.dev-installed
	PATH="$(CURDIR)/$(BIN):$$PATH" ci/runtime_functions.sh sanity_check unittest_gpu unittest_cpu

# For example: make bench ARGS="kinds --only NHWC"
bench: .venv/.bench-installed .venv-peers/.installed
	$(BIN)/python benchmarks/run.py $(ARGS) --peers .venv-peers/bin/python

clean:
	rm -rf .venv .venv-* build *.egg-info mxpool/native/*.so

.venv/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cpu]"
	touch $@

.venv/.dev-installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cpu,dev]"
	touch .venv/.installed $@

.venv/.bench-installed: $(BUILD_INPUTS) benchmarks/requirements-mxnet.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cpu]" --requirement benchmarks/requirements-mxnet.txt
	touch .venv/.installed $@

.venv-peers/.installed: benchmarks/requirements.txt benchmarks/requirements-no-deps.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	.venv-peers/bin/pip install --quiet --no-deps --requirement benchmarks/requirements-no-deps.txt
	touch $@
