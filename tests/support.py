"""Small real models, data and hooks for the tests."""

import functools
import json
import os
import pickle
import random
import re
import subprocess
import sys
import textwrap
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from forking import Forked
from omegaconf import OmegaConf
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import Dataset, TensorDataset

import hookreg
from hookreg._internal.shards import is_shard, is_sharded
from hookreg.checkpoint.sharded_format import laid_out_for
from hookreg.checkpoint.store import checkpoints_in, read_checkpoint
from hookreg.config.overrides import parse
from hookreg.config.recording import keep_overrides
from hookreg.config.schema import FsdpConfig, schema
from hookreg.config.sharding import shard
from hookreg.config.units import find_units
from hookreg.core.hook import EVENTS

ROOT = Path(__file__).resolve().parents[1]
SHORT = ("OPTIMIZER.max_iterations=3", "CHECKPOINT.DIR=run")

SHARDED = os.environ.get("HOOKREG_TEST_SHARDED")  # see `make test-sharded`

Outcome = namedtuple("Outcome", "status out err")


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def make_net(seed=0):
    seed_everything(seed)
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


def make_data(size=24, seed=0):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, torch.arange(size) % 3)


class Augmented(Dataset):
    """Draws from all three global generators for each sample."""

    def __init__(self, size=24):
        self.clean = make_data(size)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        inputs, target = self.clean[index]
        return inputs + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), target


BY_HYDRA = {}  # pickled, which is OmegaConf's quickest way to a copy


def _by_hydra(*overrides):
    if overrides not in BY_HYDRA:
        tree = OmegaConf.to_container(hookreg.compose(overrides))
        BY_HYDRA[overrides] = pickle.dumps(OmegaConf.create(tree))
    return pickle.loads(BY_HYDRA[overrides])


@functools.cache
def composed(*overrides):
    """Hydra takes longer than most of these runs, so plain values of fixed keys go around it.

    build_task checks the config again.
    """
    keys = {key for key, declared in schema().items() if not isinstance(declared.default, dict)}
    plain = [x for x in overrides if re.fullmatch(r"[\w.]+=[\w.-]+", x) and x.split("=")[0] in keys]
    plain = [x for x in plain if not x.startswith("AMP.loss_scale")]
    cfg = _by_hydra(*(x for x in overrides if x not in plain))
    for override in plain:
        OmegaConf.update(cfg, override.split("=")[0], parse(override).value(), merge=False)
    keep_overrides(cfg, overrides)
    return cfg


def not_sharded(reason):
    return pytest.mark.skipif(bool(SHARDED), reason=f"Not under FSDP: {reason}.")


def _shard_over_one_rank(model):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if not is_sharded(model):
        shard(model, find_units(model, []), FsdpConfig("full"), torch.device("cpu"), None)


def make_task(*overrides, folder="run", **parts):
    """Two epochs of six batches, unless the overrides say otherwise."""
    defaults = [f"CHECKPOINT.DIR={folder}"]
    if not any("max_iterations" in override for override in overrides):
        defaults.append("OPTIMIZER.num_epochs=2")
    parts.setdefault("train_data", make_data())
    if isinstance(parts["train_data"], Dataset):
        defaults.append("DATA.TRAIN.BATCHSIZE_PER_REPLICA=4")
    if "model" not in parts:
        parts["model"] = make_net()
    if SHARDED and "WORLD_SIZE" in os.environ:
        defaults.append("FSDP=full")
    elif SHARDED == "alone too" and "optimizer" not in parts:
        _shard_over_one_rank(parts["model"])
    return hookreg.build_task(composed(*defaults, *overrides), **parts)


def train(*overrides, hooks=(), **parts):
    task = make_task(*overrides, **parts)
    hookreg.run(task, hooks)
    return task


def hook(name="probe", **members):
    """A hook from functions that take the task, and from attributes such as its stage."""
    methods = {
        key: (lambda self, *args, _call=value: _call(*args)) if callable(value) else value
        for key, value in members.items()
    }
    return type(name, (hookreg.Hook,), methods)()


def recorder(events, read=lambda task: None):
    def note(event):
        return lambda task, *_: events.append((event, read(task)))

    everywhere = set(EVENTS) - {"on_batch_start", "on_log"}  # which have tests of their own
    return hook("recorder", **{event: note(event) for event in everywhere})


class Crash(Exception):
    pass


def crash_at(iteration, event="on_forward"):
    def crash(task):
        if task.iteration == iteration:
            raise Crash

    return hook("crash", **{event: crash})


def lines(path):
    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}, which is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def checkpoints(folder="run"):
    return checkpoints_in(Path(folder))


def saved_iterations(folder="run"):
    return [load(path)["iteration"] for path in checkpoints(folder)]


def load(path):
    if Path(path).is_dir():
        return laid_out_for(None, read_checkpoint(Path(path)))
    return torch.load(path, weights_only=True)


def gathered(value):
    """On all ranks together."""
    if not any(map(is_shard, tree_leaves(value))):
        return value
    return tree_map(lambda x: x.full_tensor() if is_shard(x) else x, value)


def assert_identical(first, second):
    first, second = (x.state_dict() if hasattr(x, "state_dict") else x for x in (first, second))
    torch.testing.assert_close(gathered(first), gathered(second), rtol=0, atol=0)


def assert_near(found, stored, tolerance):
    """Two results of `scenarios.summary`."""
    assert found["numbers"] == stored["numbers"]
    torch.testing.assert_close(found["tensors"], stored["tensors"], rtol=0, atol=tolerance)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def start(*arguments, fresh=False, **options):
    """Python in a session of its own, able to import these helpers.

    It has torch imported already. Where start-up is part of what is tested, ask for a `fresh` one.
    """
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", **options.pop("env", {})}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    if not fresh:
        return Forked(arguments, **options)
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, text=True, start_new_session=True, **options)


def finish(process, timeout=120):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise AssertionError(f"It hung.\n{process.communicate()}") from None
    return Outcome(process.returncode, out, err)


def python(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not Path(path).exists():
        assert process.poll() is None and time.monotonic() < deadline, finish(process, 1)
        time.sleep(0.02)


def contents(folder):
    """Every byte under a folder."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
