# `make PYTHON=/path/to/python ...` chooses the interpreter. Without it, one that matches .python-version is found.
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test lint FORCE

demo: .venv/installed
	$(BIN)/pagecast demo

test: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses 4 --dist worksteal

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This runs every time, but changes its target only when it has to create .venv.
.venv/created: FORCE
	@PYTHON="$(PYTHON)" sh scripts/create-venv.sh

.venv/installed: pyproject.toml constraints.txt .venv/created
	$(INSTALL) .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt .venv/created
	$(INSTALL) '.[test]'
	touch $@ .venv/installed
