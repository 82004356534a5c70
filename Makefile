PYTHON ?= python3
BIN := .venv/bin
# Bytecode is made on first use, or each process of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint browser

demo: .venv/installed
	$(BIN)/torchember demo $(ARGS)

test: lint pytest

# By default xdist runs the files with the fewest tests last, and those include the slowest.
pytest: browser
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The browser tests use the Chromium on PATH, else Playwright's own.
browser: .venv/installed-test
	@command -v chromium-headless-shell >/dev/null || command -v chromium >/dev/null || command -v chromium-browser >/dev/null || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -y -qq chromium-headless-shell; \
	else \
		$(BIN)/playwright install chromium; \
	fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[test]'
	touch $@ .venv/installed
