"""An incident's folder: all that it takes to run the step again. docs/guards.md has the format."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hookreg._internal.files import local_path, replacing_path, set_aside
from hookreg._internal.jsonl import jsonable
from hookreg._internal.modules import named_buffers, named_modules
from hookreg._internal.trees import to_device
from hookreg.checkpoint.portable import portable
from hookreg.checkpoint.tensor_files import CorruptFile, read_tensors
from hookreg.checkpoint.weights import describe, load_weights, misfits, plain_state_dict
from hookreg.core.collectives import Alone
from hookreg.core.errors import ConfigError
from hookreg.core.incident import Incident
from hookreg.core.records import BatchRecord, StepRecord, Unread
from hookreg.core.task import Task

FORMAT_VERSION = 1
_PACKED = "torch.nn.utils.rnn.PackedSequence"  # the only key of the dict that stands for one


def write_dump(task: Task, incident: Incident, folder: Path) -> None:
    """Write an incident's folder atomically. Call it while the step is rewound."""
    model, loss = task.base_model, task.loss
    weights = {name: task.services.whole(x) for name, x in plain_state_dict(model).items()}
    step = {
        "format_version": FORMAT_VERSION,
        "position": {name: getattr(task, name) for name in _POSITION},
        "batches": [
            {
                "sample": _plain(task.run_state.rerun.sample_of(batch)),
                "model_output": _plain(batch.model_output),
                "weight": batch.weight,
                "size": batch.size,
                "layout": batch.layout,
                "indices": batch.indices,
                "random": batch.random,
            }
            for batch in task.step_batches
            if not batch.is_filler
        ],
        "crash": incident.details if incident.kind == "exception" else None,
        "rank": task.dist.place,
        **({} if task.optimizer_name is None else {"optimizer_name": task.optimizer_name}),
        "loss": plain_state_dict(loss) if isinstance(loss, nn.Module) else {},
        "unsaved_buffers": {n: b for n, b in named_buffers(model).items() if n not in weights},
        "training": {name: module.training for name, module in named_modules(model).items()},
        "frozen": [name for name, p in task.trained_parameters if not p.requires_grad],
        **task.settings.record.entries(),
        "built": task.built,
        "import_folders": [str(Path(entry).absolute()) for entry in ("", *sys.path[:1])],
    }
    with replacing_path(folder) as new:
        new.mkdir()
        torch.save(portable(weights, "The model"), new / "weights.pt")
        torch.save(portable(step, "The step"), new / "step.pt")
        (new / "config.yaml").write_text(yaml.safe_dump(step["config"]), encoding="utf-8")
        (new / "incident.json").write_text(json.dumps(jsonable(incident.record()), indent=1))
        if task.settings.test_only and folder.exists():  # it may hold a step on other data
            set_aside([folder])


_POSITION = ("train", "iteration", "updates", "epoch", "phase_idx", "train_phase_idx", "loss_scale")


def parts_from_code(built: dict[str, Any]) -> list[str]:
    return [name for name in ("model", "loss", "task_class") if name in built["given"]]


def replay_command(task: Task, folder: Path) -> str:
    if parts := parts_from_code(task.built):
        return f"hookreg.replay({str(folder)!r}, {', '.join(f'{name}=...' for name in parts)})"
    return f"hookreg replay {shlex.quote(str(folder))}"


def _plain(value: Any) -> Any:
    """Convert a batch to plain containers and tensors, since classes cannot be loaded safely."""
    value = Unread.unwrap(value)
    if isinstance(value, PackedSequence):
        return {_PACKED: _plain(tuple(value))}
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        return value.detach().as_subclass(Tensor) if is_dense else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if is_dataclass(value):
        return {member.name: _plain(getattr(value, member.name)) for member in fields(value)}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    try:
        return portable(value, "The batch")
    except ConfigError:
        return repr(value)


def _repacked(value: Any) -> Any:
    if isinstance(value, dict):
        if _PACKED in value:
            return PackedSequence(*value[_PACKED])
        return {key: _repacked(item) for key, item in value.items()}
    return type(value)(map(_repacked, value)) if type(value) in (list, tuple) else value


def read_dump(folder: Path) -> dict[str, Any]:
    local_path("The incident's folder", folder)
    if not (folder / "step.pt").is_file():
        inside = sorted(folder.glob("incidents/*/step.pt")) or sorted(folder.glob("*/step.pt"))
        hint = f" Did you mean {inside[0].parent}?" if inside else ""
        raise ConfigError(f"{folder} is not an incident's folder: it has no step.pt.{hint}")
    content = {}
    for name in ("step", "weights"):
        try:
            content[name] = read_tensors(folder / f"{name}.pt")
        except CorruptFile as error:
            raise ConfigError(f"{folder / name}.pt cannot be used: {error}.") from error
    if content["step"]["format_version"] > FORMAT_VERSION:
        raise ConfigError(f"{folder} was written by a newer hookreg. Upgrade hookreg.")
    dump: dict[str, Any] = content["step"] | {"weights": content["weights"]}
    return dump


def load_dump(task: Task, dump: dict[str, Any]) -> None:
    """Load a dump into the task, which puts it in the state in which the step began."""
    model = task.base_model
    for part, weights in ((model, dump["weights"]), (task.loss, dump["loss"])):
        if isinstance(part, nn.Module):
            if problems := misfits(part, weights):
                raise ConfigError(f"The incident's weights do not fit: {describe(problems)}.")
            load_weights(part, weights)
    modules = named_modules(model)
    for name, buffer in dump["unsaved_buffers"].items():
        owner, _, key = name.rpartition(".")
        setattr(modules[owner], key, buffer.to(task.device))
    for name, module in modules.items():
        module.training = dump["training"].get(name, module.training)
    if isinstance(task.loss, nn.Module):
        task.loss.train(dump["position"]["train"])
    task.list_parameters()
    for name, parameter in task.trained_parameters:
        parameter.requires_grad_(name not in dump["frozen"])
        parameter.grad = None
    task.run_state.progress.load_state_dict(dump["position"])
    if "optimizer_name" in dump:
        task.optimizer_name = dump["optimizer_name"]
    task.loss_scale, task.dist = dump["position"]["loss_scale"], Alone(*dump["rank"])
    task.run_state.step = StepRecord(
        task.readings, [BatchRecord(**batch) for batch in dump["batches"]]
    )
    for batch in task.step_batches:
        batch.sample = to_device(_repacked(batch.sample), task.device)
        if batch.size is None:  # release 1 did not save it
            given = task.run_state.rerun.batch_in(batch.sample)
            expected = None if batch.indices is None else len(batch.indices)
            task.run_state.sizer.measure(batch, given, expected)
