PYTHON ?= python3
BIN := .venv/bin
ECOSYSTEM := .venv-ecosystem
SERVERS := .servers
READY := .venv/.installed

.PHONY: run test test-slow test-gpu test-ecosystem test-sharded test-slurm test-versions lint docs drill soak compat bench bench-ddp

run: $(READY)
	$(BIN)/hookreg train $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

test-gpu: $(READY)
	HOOKREG_TEST_GPU=1 $(BIN)/python -m pytest tests/cuda $(ARGS)

test-sharded: $(READY)
	HOOKREG_TEST_SHARDED=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m '' \
		tests/distributed/test_ranks_*.py
	HOOKREG_TEST_SHARDED='alone too' PYTHONPATH=tests $(BIN)/python -m pytest -q -m '' -p drill
	$(BIN)/python tests/soak.py 30 2

test-slurm: $(READY)
	$(BIN)/python tests/slurm.py $(ARGS)

test-versions:
	tests/versions.sh $(ARGS)

test-ecosystem: $(ECOSYSTEM)/.installed $(SERVERS)/bin/weed
	$(ECOSYSTEM)/bin/python -m pytest -n 2 --dist worksteal -m '' $(or $(ARGS),-o norecursedirs='cuda formats stand_in' tests)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# ruff lets a private name pass if it also ends in an underscore.
	! grep -rnE '(torch|dist|nn)(\.\w+)*\._[a-zA-Z]\w*_\b' hookreg --include='*.py' --exclude=torch_internals.py
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/generate.py

drill: $(READY)
	PYTHONPATH=tests $(BIN)/python -m pytest -q -m '' -p drill

soak: $(READY)
	$(BIN)/python tests/soak.py $(ARGS)

compat: $(READY)
	$(BIN)/python tests/compat.py $(ARGS)

bench: $(ECOSYSTEM)/.installed
	$(ECOSYSTEM)/bin/python benchmarks/step.py
	$(ECOSYSTEM)/bin/python benchmarks/detectors.py
	$(ECOSYSTEM)/bin/python benchmarks/timing_cost.py
	$(ECOSYSTEM)/bin/python benchmarks/whole_runs.py $(DATA)
	$(ECOSYSTEM)/bin/python benchmarks/growth.py
	$(ECOSYSTEM)/bin/python benchmarks/incidents.py
	$(ECOSYSTEM)/bin/python benchmarks/diff.py
	$(ECOSYSTEM)/bin/python benchmarks/gpu.py

bench-ddp: $(READY)
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/two_ranks.py
	$(BIN)/python benchmarks/sharded_memory.py
	$(BIN)/python benchmarks/many_ranks.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(ECOSYSTEM)/.installed: pyproject.toml tests/ecosystem/requirements.txt
	$(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/python -m pip install --quiet --requirement tests/ecosystem/requirements.txt \
		--editable '.[dev,lightning,wandb]'
	touch $@

$(SERVERS)/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath $(SERVERS)) --override-channels --channel conda-forge seaweedfs=4.18
