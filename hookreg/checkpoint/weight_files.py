"""Reading weights from wherever people keep them: a checkpoint, a state dict or a run folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from hookreg._internal.modules import plain_name
from hookreg.checkpoint.store import best_in, checkpoints_in, peek, read_checkpoint
from hookreg.checkpoint.tensor_files import CorruptFile, read_tensors
from hookreg.checkpoint.weights import live_state
from hookreg.core.errors import ConfigError


def default_checkpoint(run_folder: Path) -> Path:
    """Return the path of the run's best checkpoint, or else of its last."""
    if path := best_in(run_folder) or next(reversed(checkpoints_in(run_folder)), None):
        return path
    raise ConfigError(f"{run_folder} has no checkpoints.")


def read_weights(path: Path) -> dict[str, Any]:
    """Return a hookreg checkpoint in full, or any other weights file as {"model": state_dict}."""
    try:
        if path.suffix == ".safetensors":
            return {"model": load_file(path)}
        if path.is_dir() or peek(path):
            return read_checkpoint(path)
        content = read_tensors(path)
    except (CorruptFile, SafetensorError, OSError) as error:
        raise ConfigError(f"{path} cannot be used: {error}.") from error
    for wrapper in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise ConfigError(f"{path} is no checkpoint and no state dict.")
    return {"model": content}


def named_as_in(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return `saved` under the model's keys, without the prefixes of DDP and torch.compile.

    A tied weight that was saved once is listed under all of its names.
    """
    own = live_state(model)
    weights = {plain_name(str(key)): value for key, value in saved.items()}
    if not own.keys() & weights.keys():
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    tied = {id(own[n]): x for n, x in weights.items() if isinstance(own.get(n), Tensor)}
    return weights | {n: tied[id(x)] for n, x in own.items() if id(x) in tied and n not in weights}
