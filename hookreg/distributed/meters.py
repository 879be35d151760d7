"""Combining the ranks' meters at the end of a phase."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from hookreg._internal import rng
from hookreg._internal.meters import is_torchmetric, load_meter, meter_state
from hookreg._internal.trees import to_device
from hookreg.core.errors import ConfigError


def keep_local(name: str, meter: Any, patches: ExitStack) -> None:
    parts = _torchmetrics(meter)
    if not (parts or hasattr(meter, "merge_state")):
        raise ConfigError(
            f"The meter {name} cannot be combined across ranks. Give it merge_state(others), or "
            "use one from torchmetrics."
        )
    # Their own gathering aborts the process when a rank has had no batch.
    for part in parts:
        if (own := part.distributed_available_fn) is not _never:
            patches.callback(setattr, part, "distributed_available_fn", own)
            part.distributed_available_fn = _never


def combine(
    meter: Any, gather: Callable[[Any], list[Any]], device: torch.device, undo: ExitStack
) -> None:
    """Merge all ranks' state into `meter`.

    Closing `undo` gives a torchmetrics metric its local state back. Otherwise it would count the
    other ranks twice when it syncs by itself.
    """

    def gathered(state: Any) -> list[Any]:
        return [to_device(each, device) for each in gather(to_device(state, rng.CPU))]

    if parts := _torchmetrics(meter):
        for part, *states in zip(parts, *gathered([p.metric_state for p in parts]), strict=True):
            undo.callback(vars(part).update, part.metric_state)
            for name, reduce in part._reductions.items():  # noqa: SLF001 (torchmetrics')
                setattr(part, name, _reduced([state[name] for state in states], reduce))
            vars(part).update(_computed=None, _update_count=max(part.update_count, 1))
        return
    states = gathered(meter_state(meter))
    copies = [meter, *(copy.deepcopy(meter) for _ in states[1:])]
    for twin, state in zip(copies, states, strict=True):
        load_meter(twin, state)
    meter.merge_state(copies[1:])


def _reduced(by_rank: list[Any], reduce: Any) -> Any:
    if isinstance(by_rank[0], list):
        return [item for items in by_rank for item in items]
    stacked = torch.stack(torch.broadcast_tensors(*by_rank))  # an idle rank's may be a scalar
    return stacked if reduce is None else reduce(stacked)


def _torchmetrics(meter: Any) -> list[Any]:
    return list(filter(is_torchmetric, meter.modules())) if isinstance(meter, nn.Module) else []


def _never() -> bool:
    return False
