"""Starting a run from the weights of another."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import nn

from hookreg.core.errors import ConfigError
from hookreg.core.log import log
from hookreg.core.modules import plain_name
from hookreg.core.quantization import quantizer_buffers
from hookreg.core.tensor_files import CorruptFile, read_tensors
from hookreg.core.weights import describe, load_weights, misfits, plain_state_dict


def init_from(model: nn.Module, path: Path, *, need_all: bool) -> Mapping[str, Any]:
    """Take the weights that fit, and return the whole file.

    The rest, such as a new head, keep their initial values.
    """
    try:
        content = whole = read_tensors(path)
    except CorruptFile as error:
        raise ConfigError(f"CHECKPOINT.INIT_FROM: {path} cannot be used: {error}.") from error
    for wrapper in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping):
        raise ConfigError(f"CHECKPOINT.INIT_FROM: {path} is no checkpoint and no state dict.")
    own = plain_state_dict(model)
    weights = {plain_name(str(key)): value for key, value in content.items()}
    if not own.keys() & weights.keys():
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    problems = misfits(model, weights)
    # What was observed of a layer that is not taken does not fit the new one either.
    layers = tuple(f"{name.rpartition('.')[0]}." for name in problems)
    observed = (name for name in quantizer_buffers(model) if name.startswith(layers))
    problems = problems | {name: "of such a layer" for name in observed if name not in problems}
    if own.keys() <= problems.keys() or (problems and need_all):
        raise ConfigError(f"CHECKPOINT.INIT_FROM: {path} does not fit: {describe(problems)}.")
    load_weights(model, {key: value for key, value in weights.items() if key not in problems})
    log.info("Took the weights from %s.", path)
    if problems:
        log.warning("Not taken from %s: %s.", path, describe(problems))
    return cast(Mapping[str, Any], whole)
