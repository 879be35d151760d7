"""Find the keys that are valid and set, but have no effect in this run."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from omegaconf import OmegaConf

from hookreg._internal import schedulers
from hookreg._internal.keys import leaves
from hookreg.checkpoint.store import CheckpointConfig
from hookreg.components.tasks import Detection, OwnLoss
from hookreg.config.recording import in_sweep
from hookreg.config.schema import default_tree
from hookreg.config.search_path import CONF
from hookreg.config.self_supervised import is_self_supervised, label_meters
from hookreg.config.validation import Config
from hookreg.core.errors import did_you_mean
from hookreg.core.hook import switches_of
from hookreg.core.incident import KINDS
from hookreg.core.registry import REGISTERED
from hookreg.core.settings import HooksConfig, OptimizerConfig, RunConfig
from hookreg.core.splits import ROLES, Splits
from hookreg.core.task import Task
from hookreg.distributed.group import DistributedConfig, is_distributed
from hookreg.engine.state.optimization import Optimization

Reasons = Iterator[tuple[list[str], str]]  # prefixes of keys, and why those have no effect
_DECAY = ["OPTIMIZER.regularize_bn", "OPTIMIZER.regularize_bias"]


def changed_keys(tree: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return (value, default) for each key that differs from its default, None if it has none."""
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
    splits: Splits,
    optimization: Optimization,
    task_class: type[Task],
    first_reasons: Iterable[tuple[list[str], str]] = (),
) -> list[str]:
    """Return notices about the keys that are set but have no effect in this run.

    `given` names the arguments of `build_task` that took the config's place.
    """
    changed = [key for key, (x, _) in changed_keys(config.tree).items() if x not in (None, {})]
    notices = []
    can_resume = config[CheckpointConfig].DIR or config[CheckpointConfig].MIRROR
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not can_resume:
        notices.append("Without CHECKPOINT.DIR, a restart by torchrun begins a new run.")
    for entry in config[HooksConfig].IGNORE_INCIDENTS:  # a hook may have kinds of its own
        kind = entry.partition(":")[0]
        if kind not in KINDS and (hint := did_you_mean(kind, KINDS)):
            notices.append(f"HOOKS.IGNORE_INCIDENTS: {kind} is no built-in kind.{hint}")
    reasons = [
        *first_reasons,
        *_replaced(config, given),
        *_inactive(config, given, device, splits),
        *_unused_by(config, optimization, task_class),
    ]
    for prefixes, why in reasons:
        keys = [key for key in changed if any(f"{key}.".startswith(f"{p}.") for p in prefixes)]
        changed = [key for key in changed if key not in keys]
        if keys:
            notices.append(f"{', '.join(keys)}: no effect, because {why}.")
    return notices


def can_sync_bn(device: torch.device) -> bool:
    return is_distributed() and device.type != "cpu"


def has_decay(config: Config) -> bool:
    optimizer = config.optimizer
    if optimizer is None or (optimizer.named and not isinstance(optimizer.factory, type)):
        return True  # a function may pass it on under another name
    return optimizer.takes("weight_decay")


def _replaced(config: Config, given: Collection[str]) -> Reasons:
    values = config.values
    batching = ("BATCHSIZE_PER_REPLICA", "DROP_LAST", "DATA_LIMIT", "COLLATE_FUNCTION", "SAMPLER")
    arguments = [
        f"OPTIMIZER.{n}" for n in config.tree["OPTIMIZER"] if f"OPTIMIZER.{n}" not in values
    ]
    meters = [f"METERS.{name}" for name in config.meters]
    turns = [key for key, _ in leaves(values["OPTIMIZER.alternate"], "OPTIMIZER.alternate")]
    replaced_by_argument = {
        "model": ["MODEL.NET"],
        "loss": ["LOSS", *meters],
        "meters": meters,
        "optimizer": [
            *(*arguments, *_DECAY, "OPTIMIZER.lr_schedule"),
            *("OPTIMIZER.param_groups", "OPTIMIZER.pass_model"),
            *(key for key in turns if not key.endswith(".every")),
        ],
        "scheduler": ["OPTIMIZER.lr_schedule"],
        "train_data": ["DATA.TRAIN.DATASET", "DATA.TEST.DATASET"]
        + ["DATA.ROOT"] * (len(config.splits) == len(ROLES) and not config.splits["val"].dataset),
        "val_data": ["DATA.VAL.DATASET", "DATA.VAL.FRACTION"],
        "test_data": ["DATA.TEST.DATASET"],
        "task_class": ["TASK"],
        "a training loader": [
            *(f"DATA.TRAIN.{key}" for key in batching),
            *("DATA.NUM_DATALOADER_WORKERS", "DATA.MAX_BAD_SAMPLES"),
        ],
        "a validation loader": ["DATA.VAL"],
        "a test loader": ["DATA.TEST"],
    }
    for argument, prefixes in replaced_by_argument.items():
        if argument in given:
            yield prefixes, f"build_task was given {argument}"


def _unused_by(config: Config, optimization: Optimization, task_class: type[Task]) -> Reasons:
    own = schedulers.members(optimization.scheduler)
    if all(schedulers.is_timms(each) or schedulers.plateau_of(each) for each in own):
        yield ["OPTIMIZER.scheduler_unit"], "it is for one of torch's schedulers that counts steps"
    if not schedulers.plateaus(optimization.scheduler):
        yield ["OPTIMIZER.scheduler_metric"], "there is no plateau scheduler"
    if config[OptimizerConfig].pass_model:
        yield _DECAY, "with OPTIMIZER.pass_model the factory makes the groups"
    if task_class.compute_loss in (OwnLoss.compute_loss, Detection.compute_loss):
        yield ["LOSS"], "this TASK takes the loss from the model"


def _inactive(
    config: Config, given: Collection[str], device: torch.device, splits: Splits
) -> Reasons:
    values = config.values
    if "loss" not in given and is_self_supervised(config):
        yield [f"METERS.{name}" for name in label_meters(config)], "this loss gives no class scores"
    else:
        yield ["MODEL.HEAD", "DATA.TRAIN.VIEWS"], "the loss is not one of the self-supervised ones"
    if not is_distributed():
        ddp = [f"DDP.{key}" for key in config.tree["DDP"] if key != "stall_timeout"]
        yield (
            [*ddp, "MODEL.SYNC_BN_CONFIG", "FSDP.strategy", "FSDP.shard_size"],
            "there is one rank",
        )
    if values["FSDP.strategy"] != "hybrid":
        yield ["FSDP.shard_size"], "it is for FSDP=hybrid"
    is_unsharded = values["FSDP.strategy"] == "none" or not is_distributed()
    if is_unsharded and not values["MODEL.ACTIVATION_CHECKPOINTING"]:
        yield ["FSDP.wrap"], "nothing is sharded or recomputed"
    if not can_sync_bn(device):
        yield ["MODEL.SYNC_BN_CONFIG"], "torch's SyncBatchNorm does not run on the CPU"
    if config[DistributedConfig].NUM_NODES == 1:
        yield ["DISTRIBUTED.RENDEZVOUS"], "DISTRIBUTED.NUM_NODES is 1"
    if not in_sweep():
        yield ["SWEEP"], "this is no --multirun"
    if not has_decay(config):
        yield _DECAY, "this optimizer has no weight decay"
    datasets = [spec.dataset for spec in config.splits.values() if spec.dataset is not None]
    if all(data.named and not data.wants("root") for data in datasets):
        yield ["DATA.ROOT"], "no dataset reads it"
    if config[OptimizerConfig].max_iterations is not None:
        yield ["OPTIMIZER.num_epochs"], "OPTIMIZER.max_iterations sets the length of the run"
    shaping = ("BATCHSIZE_PER_REPLICA", "DATA_LIMIT", "COLLATE_FUNCTION")
    if not splits.evaluated:
        keys = ["TEST_EVERY_NUM_EPOCH", "TEST_EVERY_NUM_ITERS", "DATA.VAL.DATASET", "DATA.EXTRA"]
        keys += [f"DATA.{role}.{key}" for role in ("VAL", "TEST") for key in shaping]
        yield [*keys, "METERS.model_output_mask"], "there are no test phases"
    if splits.val is None:
        yield [f"DATA.VAL.{key}" for key in shaping], "there is no validation data"
    if splits.test is None:
        yield [f"DATA.TEST.{key}" for key in shaping[1:]], "there is no test data"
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
    """Read the values of each config group's default option. Composing takes ten times as long."""
    defaults: dict[str, Any] = {}
    for choice in OmegaConf.load(CONF / "hookreg.yaml")["defaults"]:  # type: ignore[index]
        for group, option in {} if isinstance(choice, str) else choice.items():
            if isinstance(option, str) and (path := CONF / group / f"{option}.yaml").is_file():
                is_global = path.read_text(encoding="utf-8").startswith("# @package _global_")
                content = OmegaConf.to_container(OmegaConf.load(path))
                defaults.update(leaves(content, "" if is_global else group.replace("/", ".")))
    return defaults
