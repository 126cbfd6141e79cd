PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
# Compiling only what is imported, as it is imported, makes installing much quicker.
unexport PYTHONDONTWRITEBYTECODE
ADD := $(BIN)/python $(INSTALL) --no-compile
SETUP := pyproject.toml constraints.txt
PLATFORM ?= windows
SITE_PYTHON ?= 3.11
FLOOR_TESTS := tests/data tests/formats tests/release/test_codec.py tests/release/test_log.py \
	tests/quantile/test_quantile_regressor.py tests/quantile/test_federated.py \
	tests/conformal/test_classifier.py tests/cli/test_study_by_files.py tests/report/test_page.py \
	tests/test_files.py tests/test_plots.py

.PHONY: demo test test-floors test-neural test-flower test-browser test-windows test-r wheels

demo: .venv-demo/installed
	.venv-demo/bin/fedquantile demo

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

# The tests that lean most on other libraries, with the lowest versions that pyproject.toml allows.
# Old libraries warn of each other's changes, which is no fault of ours.
test-floors: .venv-floors/installed
	.venv-floors/bin/pytest -q -W ignore::DeprecationWarning $(FLOOR_TESTS)

test-neural: .venv/neural
	$(BIN)/pytest -q tests/neural

test-flower: .venv/flower
	sh tests/flower/get_nginx.sh
	$(BIN)/pytest -q tests/flower

test-browser: .venv/browser
	$(BIN)/pytest -q tests/browser

test-windows: .venv/wheels
	$(BIN)/pytest -q tests/windows

test-r: .venv/test
	$(BIN)/pytest -q tests/r

wheels: .venv/wheels
	$(BIN)/python tools/wheels.py $(PLATFORM) --python $(SITE_PYTHON)

.venv-demo/installed: $(SETUP)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable ".[demo]"
	touch $@

.venv-floors/installed: $(SETUP)
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/python $(INSTALL) uv
	.venv-floors/bin/uv pip install --quiet --python .venv-floors --resolution lowest-direct \
		--editable ".[demo,excel,parquet,readstat]"
	.venv-floors/bin/uv pip install --quiet --python .venv-floors \
		hypothesis jsonschema polars pytest statsmodels
	touch $@

.venv/test: $(SETUP)
	$(PYTHON) -m venv .venv
	$(ADD) --editable ".[test]"
	touch $@

.venv/neural: .venv/test
	$(ADD) engression
	touch $@

.venv/flower: .venv/neural
	$(ADD) --editable ".[flower]"
	touch $@

.venv/wheels: .venv/test
	$(ADD) uv
	touch $@

.venv/browser: .venv/test
	$(ADD) playwright
	touch $@
