"""Keys that are valid and set, but have no effect in this run."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import torch
from omegaconf import OmegaConf

from hookreg.config.schema import default_tree
from hookreg.config.search_path import CONF
from hookreg.config.self_supervised import is_self_supervised, label_meters
from hookreg.config.settings import in_sweep
from hookreg.config.validation import Config
from hookreg.core.hook import switches_of
from hookreg.core.keys import leaves
from hookreg.core.registry import REGISTERED
from hookreg.core.settings import RunConfig
from hookreg.core.state.optimization import OptimizerConfig
from hookreg.engine.checkpoints.store import CheckpointConfig
from hookreg.engine.parallel.group import DistributedConfig, world_size


def changed_keys(tree: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The value and the default of each key in which they differ. A key with none has null."""
    defaults = dict(leaves(default_tree())) | _group_defaults()
    return {
        key: (value, defaults.get(key))
        for key, value in leaves(tree)
        if value != defaults.get(key) and value != {}
    }


def inactive_keys(
    config: Config,
    given: Collection[str],
    device: torch.device,
    *,
    has_test_data: bool,
    host: str | None = None,
) -> list[str]:
    """`given` names the arguments of `build_task` that took the config's place."""
    changed = [key for key, (x, _) in changed_keys(config.tree).items() if x not in (None, {})]
    notices = []
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not config[CheckpointConfig].DIR:
        notices.append("Without CHECKPOINT.DIR, a restart by torchrun begins a new run.")
    reasons = list(_inactive(config, given, device, has_test_data))
    if host is not None:
        reasons.insert(
            0, (_the_hosts_business(config), f"under {host} that is the loop's business")
        )
    for prefixes, why in reasons:
        keys = [key for key in changed if any(f"{key}.".startswith(f"{p}.") for p in prefixes)]
        changed = [key for key in changed if key not in keys]
        if keys:
            notices.append(f"{', '.join(keys)}: no effect, because {why}.")
    return notices


def _the_hosts_business(config: Config) -> list[str]:
    ours = (
        "accumulate_steps",
        "max_iterations",
        "detect_anomalous_params",
        "show_dominant_parameters",
    )
    return [
        *(f"OPTIMIZER.{name}" for name in config.tree["OPTIMIZER"] if name not in ours),
        *("DATA", "LOSS", "METERS", "TASK", "SEED_VALUE", "MACHINE", "DISTRIBUTED"),
        *("MODEL.NET", "MODEL.HEAD", "MODEL.COMPILE", "MODEL.SYNC_BN_CONFIG"),
        *("TEST_ONLY", "TEST_MODEL", "TEST_EVERY_NUM_EPOCH", "TEST_EVERY_NUM_ITERS"),
        *("DDP.uneven_inputs", "DDP.skew_threshold", "DDP.find_unused_parameters"),
        *("DDP.stall_timeout", "CHECKPOINT.INIT_FROM"),
    ]


def can_sync_bn(device: torch.device) -> bool:
    return world_size() > 1 and device.type != "cpu"


def has_decay(config: Config) -> bool:
    optimizer = config.optimizer
    return optimizer is None or optimizer.takes("weight_decay")


def _inactive(
    config: Config, given: Collection[str], device: torch.device, has_test_data: bool
) -> Iterator[tuple[list[str], str]]:
    values = config.values
    decay = ["OPTIMIZER.regularize_bn", "OPTIMIZER.regularize_bias"]
    arguments = [
        f"OPTIMIZER.{n}" for n in config.tree["OPTIMIZER"] if f"OPTIMIZER.{n}" not in values
    ]
    meters = [f"METERS.{name}" for name in config.meters]
    replaced_by_argument = {
        "model": ["MODEL.NET"],
        "loss": ["LOSS", *meters],
        "meters": meters,
        "optimizer": [*arguments, *decay, "OPTIMIZER.lr_schedule"],
        "scheduler": ["OPTIMIZER.lr_schedule"],
        "train_data": ["DATA.TRAIN.DATASET", "DATA.TEST.DATASET", "DATA.ROOT"],
        "test_data": ["DATA.TEST.DATASET"],
        "task_class": ["TASK"],
        "a training loader": ["DATA.TRAIN", "DATA.NUM_DATALOADER_WORKERS", "DATA.MAX_BAD_SAMPLES"],
        "a test loader": ["DATA.TEST"],
    }
    for argument, prefixes in replaced_by_argument.items():
        if argument in given:
            yield prefixes, f"build_task was given {argument}"
    if "loss" not in given and is_self_supervised(config):
        yield [f"METERS.{name}" for name in label_meters(config)], "this loss gives no class scores"
    else:
        yield ["MODEL.HEAD", "DATA.TRAIN.VIEWS"], "the loss is not one of the self-supervised ones"
    if world_size() == 1:
        ddp = [f"DDP.{key}" for key in config.tree["DDP"] if key != "stall_timeout"]
        yield [*ddp, "MODEL.SYNC_BN_CONFIG"], "there is one rank"
    if not can_sync_bn(device):
        yield ["MODEL.SYNC_BN_CONFIG"], "torch's SyncBatchNorm does not run on the CPU"
    if config[DistributedConfig].NUM_NODES == 1:
        yield ["DISTRIBUTED.RENDEZVOUS"], "DISTRIBUTED.NUM_NODES is 1"
    if not in_sweep():
        yield ["SWEEP"], "this is no --multirun"
    if not has_decay(config):
        yield decay, "this optimizer has no weight decay"
    datasets = [data for data in (config.train_data, config.test_data) if data is not None]
    if all(data.built_in and not data.wants("root") for data in datasets):
        yield ["DATA.ROOT"], "no dataset reads it"
    if config[OptimizerConfig].max_iterations is not None:
        yield ["OPTIMIZER.num_epochs"], "OPTIMIZER.max_iterations sets the length of the run"
    if not has_test_data:
        keys = ["TEST_EVERY_NUM_EPOCH", "TEST_EVERY_NUM_ITERS", "DATA.TEST.BATCHSIZE_PER_REPLICA"]
        yield [*keys, "METERS.model_output_mask"], "there are no test phases"
    if values["CHECKPOINT.BEST_METRIC"] is None:
        yield ["CHECKPOINT.BEST_MODE"], "CHECKPOINT.BEST_METRIC is not set"
    if config[RunConfig].TEST_EVERY_NUM_ITERS is not None:
        yield ["TEST_EVERY_NUM_EPOCH"], "TEST_EVERY_NUM_ITERS is set"
    built_in = [
        (entry, REGISTERED[entry.name]) for entry in config.hooks if entry.name in REGISTERED
    ]
    in_use = {key for entry, hook in built_in if entry.enabled for key in hook.config_keys.values()}
    for entry, hook in built_in:
        if not entry.enabled:
            keys = [key for key in hook.config_keys.values() if key not in in_use]
            keys += [
                switch.key for switch in switches_of(hook) if hook.needs_gpu and values[switch.key]
            ]
            yield keys, f"the hook {entry.name} is off ({entry.reason})"


@cache
def _group_defaults() -> dict[str, Any]:
    """The values in each group's default option. Composing would take ten times as long."""
    defaults: dict[str, Any] = {}
    for choice in OmegaConf.load(CONF / "hookreg.yaml")["defaults"]:  # type: ignore[index]
        for group, option in {} if isinstance(choice, str) else choice.items():
            if isinstance(option, str) and (path := CONF / group / f"{option}.yaml").is_file():
                is_global = path.read_text(encoding="utf-8").startswith("# @package _global_")
                content = OmegaConf.to_container(OmegaConf.load(path))
                defaults.update(leaves(content, "" if is_global else group.replace("/", ".")))
    return defaults
