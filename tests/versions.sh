#!/usr/bin/env bash
# `hookreg train` at both ends of what pyproject.toml allows. Needs uv, and downloads torch twice.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

try() {
    rm -rf "${scratch:?}"/*
    cd "$scratch"
    uv venv --quiet --python "$1" env
    uv pip install --quiet --python env --resolution "$2" "$root[images,metrics,report,tensorboard]"
    env/bin/python -V
    uv pip list --quiet --python env | grep -E '^(torch|hydra-core|numpy|pydantic|safetensors) '
    quietly() { env/bin/hookreg "$@" > output 2>&1 || { cat output; return 1; }; }
    stops() { ! env/bin/hookreg "${@:2}" > output 2>&1 && grep -q "$1" output || { cat output; return 1; }; }
    short=(OPTIMIZER.num_epochs=2 DATA.VAL.FRACTION=0.1 CHECKPOINT.BEST_METRIC=top1)
    quietly train "${short[@]}" 'HOOKS=[tensorboard,ema]' CHECKPOINT.DIR=run
    quietly train "${short[@]}" OPTIMIZER.num_epochs=3 'HOOKS=[tensorboard,ema]' CHECKPOINT.DIR=run
    quietly train "${short[@]}" DISTRIBUTED.NUM_PROC_PER_NODE=2
    quietly train --multirun "${short[@]}" OPTIMIZER=sgd,adamw CHECKPOINT.DIR=sweep
    stops 'It arose in' train OPTIMIZER.lr=1e30
    quietly train --help
    stops LogFeatures watch -- env/bin/python "$root/examples/plain_script.py"
    quietly diff 'env/bin/hookreg train'
    quietly check
    quietly test run
    quietly predict run
    quietly export run --out weights.safetensors
    quietly report run
    quietly report sweep
    echo "All commands work."
}

[ "${1:-}" = newest ] || try "${OLDEST_PYTHON:-3.11}" lowest-direct
[ "${1:-}" = oldest ] || try "${NEWEST_PYTHON:-3.14}" highest
