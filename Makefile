PYTHON ?= python3
BIN := .venv/bin
ECOSYSTEM := .venv-ecosystem
READY := .venv/.installed

.PHONY: run test test-ecosystem lint bench-ddp

run: $(READY)
	$(BIN)/hookreg train $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-ecosystem: $(ECOSYSTEM)/.installed
	$(ECOSYSTEM)/bin/python -m pytest -n 2 $(or $(ARGS),tests/ecosystem tests/test_*.py)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-ddp: $(READY)
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 tools/bench_ddp.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(ECOSYSTEM)/.installed: pyproject.toml tests/ecosystem/requirements.txt
	$(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/python -m pip install --quiet --requirement tests/ecosystem/requirements.txt \
		--editable '.[dev,lightning,wandb]'
	touch $@
