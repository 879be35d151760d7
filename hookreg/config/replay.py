"""Build just enough of a task to run a dumped step again."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from hookreg.config.build import build_task
from hookreg.config.recording import as_written, without_missing_secrets
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError
from hookreg.core.task import Task
from hookreg.explain.dump import parts_from_code
from hookreg.explain.hosted import HOSTED_TASKS


def task_for_dump(dump: dict[str, Any], **parts: Any) -> Task:
    """Build a task that can replay the dumped step.

    `parts` are the model, the loss and the task class, each None if the config is to give it.
    """
    if missing := [name for name in parts_from_code(dump["built"]) if parts[name] is None]:
        arguments = ", ".join(f"{name}=..." for name in missing)
        raise ConfigError(
            f"This run's {' and '.join(missing)} came from Python code, so replay it from there: "
            f"hookreg.replay(FOLDER, {arguments})"
        )
    saved = without_missing_secrets(as_written(ConfigRecord.of(dump)))
    folders = [Path(folder) for folder in dump["import_folders"] if Path(folder).is_dir()]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    # Neither the data nor the hooks are needed, and they may be out of reach here.
    config = {key: saved[key] for key in ("TASK", "USER", "LOSS")}
    config |= {
        "IMPORTS": [_found(entry, folders) for entry in saved["IMPORTS"]],
        "MODEL": {"NET": {} if parts["model"] is not None else saved["MODEL"]["NET"]},
        "AMP": {"dtype": saved["AMP"]["dtype"]},
        "OPTIMIZER": {"name": "sgd", "lr": 0.0},
        "MACHINE": {"DEVICE": "cpu" if saved["MACHINE"]["DEVICE"] == "cpu" else "auto"},
    }
    config["MODEL"]["NET"] |= {} if parts["model"] is not None else dump["built"]["sizes"]
    if host := dump["built"].get("host"):
        parts["task_class"], config["LOSS"] = HOSTED_TASKS[host], {}
    if "features" in dump["built"]:
        config["MODEL"]["HEAD"] = saved["MODEL"]["HEAD"] | {
            "in_features": dump["built"]["features"]
        }
    task = build_task(DictConfig(config), train_data=[torch.zeros(1)], **parts)
    task.config = dump["config"] | {key: task.config[key] for key in ("USER", "LOSS")}
    return task


def _found(entry: str, folders: list[Path]) -> str:
    """Resolve an IMPORTS file in the current folder, and then where the run was started."""
    candidates = [Path(entry), *(folder / entry for folder in folders)] if ".py" in entry else []
    return next((str(path) for path in candidates if path.is_file()), entry)
