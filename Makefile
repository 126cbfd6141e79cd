PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
SETUP := pyproject.toml constraints.txt

.PHONY: demo test test-neural test-flower test-browser

demo: .venv-demo/installed
	.venv-demo/bin/fedquantile demo

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

test-neural: .venv/neural
	$(BIN)/pytest -q tests/neural

test-flower: .venv/flower
	sh tests/flower/get_nginx.sh
	$(BIN)/pytest -q tests/flower

test-browser: .venv/browser
	$(BIN)/pytest -q tests/browser

.venv-demo/installed: $(SETUP)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable ".[demo]"
	touch $@

.venv/test: $(SETUP)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[test]"
	touch $@

.venv/neural: .venv/test
	$(BIN)/python $(INSTALL) --editable ".[neural]" engression
	touch $@

.venv/flower: .venv/neural
	$(BIN)/python $(INSTALL) --editable ".[flower]"
	touch $@

.venv/browser: .venv/test
	$(BIN)/python $(INSTALL) playwright
	touch $@
