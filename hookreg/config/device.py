"""Choose this rank's device, and refuse settings that the device does not support."""

from __future__ import annotations

import os
import warnings
from textwrap import shorten

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hookreg._internal import devices
from hookreg._internal.log import log
from hookreg.config.schema import MachineConfig
from hookreg.config.validation import Config
from hookreg.core.errors import ConfigError, first_line, some
from hookreg.core.settings import AmpConfig
from hookreg.distributed.group import is_distributed


def choose_device(config: Config, model: nn.Module | None) -> torch.device:
    """Choose this rank's device from MACHINE.DEVICE and the model, and make it current."""
    name = config[MachineConfig].DEVICE
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1 and "cpu" not in name:
        log.warning(
            "Notice: MACHINE.DEVICE=%s puts every rank that is given it on one device.", name
        )
    if name == "auto":
        name = _where_it_is(model) or devices.accelerator() or "cpu"
    try:
        device = torch.empty(0, device=_of_this_rank(torch.device(name))).device
        devices.make_current(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(
            f"MACHINE.DEVICE: {name} cannot be used here ({shorten(str(error), 120)}). "
            "Choose auto, cpu, or a device that this machine has, such as cuda or cuda:N."
        ) from None
    if (dtype := config[AmpConfig].autocast_dtype) and device.type != "cpu":
        _check_autocast(device, dtype)
    return device


def has_ddp(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def _where_it_is(model: nn.Module | None) -> str | None:
    placed = next(model.parameters(), None) if model is not None else None
    if model is None or placed is None or placed.is_cpu or placed.is_meta:
        return None
    # A plain .cuda() has put every rank's model on device 0.
    is_default = placed.device.index == 0 and is_distributed() and not has_ddp(model)
    return placed.device.type if is_default else str(placed.device)


def _of_this_rank(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None or "LOCAL_RANK" not in os.environ:
        return device
    rank, count = int(os.environ["LOCAL_RANK"]), devices.module_of(device).device_count()
    if rank >= count > 1:
        raise RuntimeError(f"local rank {rank} needs a device of its own, and there are {count}")
    # A cluster's scheduler may show each rank only its own device.
    return torch.device(device.type, rank if count > 1 else 0)


def _check_autocast(device: torch.device, dtype: torch.dtype) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # torch would only warn, and run in float32
        try:
            torch.autocast(device.type, dtype)
        except (RuntimeError, AssertionError, UserWarning) as error:
            raise ConfigError(
                f"AMP.dtype: {device.type} has no autocast to {dtype} ({first_line(error):.160})."
            ) from None


def move(model: nn.Module, device: torch.device) -> None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    if device.type == "mps" and (wide := [n for n, x in tensors if x.dtype == torch.float64]):
        raise ConfigError(f"MPS has no float64, which {some(wide)} use. Call model.float() first.")
    model.to(device)
