PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint docs bench gpu

demo: $(INSTALLED)
	$(BIN)/mpcache demo

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_commands.py > docs/commands.md

# DATA is a folder of train/, val/ and test/ class folders; see docs/performance.md.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(ARGS)

gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
