"""The PyTorch training loop that says why a run broke."""

from hookreg.api import replay, run
from hookreg.components.scaled_adam import ScaledAdam
from hookreg.config import search_path as _search_path
from hookreg.config.build import build_task, default_hook_generator
from hookreg.config.composition import compose
from hookreg.core.errors import ConfigError, TrainingAborted
from hookreg.core.hook import Hook, Stage
from hookreg.core.incident import Incident
from hookreg.core.registry import (
    register_dataset,
    register_hook,
    register_loss,
    register_meter,
    register_model,
    register_optimizer,
)
from hookreg.core.task import Task
from hookreg.integrations.attach import attach
from hookreg.integrations.watching.block import watch
from hookreg.runs.check import check

__all__ = [
    "ConfigError",
    "Hook",
    "Incident",
    "ScaledAdam",
    "Stage",
    "Task",
    "TrainingAborted",
    "attach",
    "build_task",
    "check",
    "compose",
    "default_hook_generator",
    "register_dataset",
    "register_hook",
    "register_loss",
    "register_meter",
    "register_model",
    "register_optimizer",
    "replay",
    "run",
    "watch",
]

# On import, so that a user's own @hydra.main finds hookreg's groups.
_search_path.install()
