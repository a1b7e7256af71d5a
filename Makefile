PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest bench real-layer test-versions

demo: .venv/.installed
	$(BIN)/moe-runner replay

test: .venv/.installed-dev
	$(MAKE) --no-print-directory -j2 lint pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# Two workers, as the Ray tests mostly wait. A file's tests share fixtures, so they run in one worker.
pytest: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

# Downloads granite-3.1-1b-a400m-instruct (2.7 GB).
real-layer: .venv/.installed-dev
	$(BIN)/moe-runner evaluate ibm-granite/granite-3.1-1b-a400m-instruct --prompts docs/prompts.txt

VERSIONS_DIRECTORY ?= .venv-versions
OLDEST := $(abspath $(VERSIONS_DIRECTORY))/oldest
NEWEST := $(abspath $(VERSIONS_DIRECTORY))/newest
OLDEST_EMBEDDED_RAY := $(abspath $(VERSIONS_DIRECTORY))/ray-2.53.0
RAY_TESTS := $(addprefix tests/runner/execution/,test_ray_start.py test_joining.py test_pool_cluster.py test_faults.py)
VERSION_TESTS ?= $(RAY_TESTS) tests/runner/test_golden_results.py tests/runner/test_driver.py \
	tests/runner/execution/test_verify.py tests/kernels/matmul/test_checksum.py \
	tests/runner/api/test_place.py tests/kernels/matmul/codegen tests/kernels/quantize tests/kernels/torch_api

# The tests that depend on library versions, with the lower bounds of pyproject.toml and with the newest
# releases. Downloads two builds of torch (several GB). RUN is an optional command prefix, such as a sandbox.
test-versions: | $(OLDEST)/bin/pip $(NEWEST)/bin/pip $(OLDEST_EMBEDDED_RAY)
	$(OLDEST)/bin/pip install -q -c constraints-oldest.txt -e . ml_dtypes pytest
	$(NEWEST)/bin/pip install -q --upgrade --upgrade-strategy eager -e . ml_dtypes pytest
	$(RUN) $(OLDEST)/bin/python -m pytest -q $(VERSION_TESTS)
	PYTHONPATH=$(OLDEST_EMBEDDED_RAY) $(RUN) $(OLDEST)/bin/python -m pytest -q -m embedded_ray $(RAY_TESTS)
	$(RUN) $(NEWEST)/bin/python -m pytest -q $(VERSION_TESTS)

$(OLDEST)/bin/pip $(NEWEST)/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

$(OLDEST_EMBEDDED_RAY): | $(OLDEST)/bin/pip
	$(OLDEST)/bin/pip install -q --no-deps --target $@ $(subst -,==,$(@F))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
