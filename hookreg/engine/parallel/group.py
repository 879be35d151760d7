"""Joining the job's process group, as a launcher has described it in the environment."""

from __future__ import annotations

import atexit
import os
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from pydantic import PositiveInt

from hookreg.core.collectives import Collectives, GroupCollectives
from hookreg.core.errors import ConfigError

# The watchdog tells a stall from a long checkpoint, so torch's own timer must not come first.
NO_TIMEOUT = timedelta(days=7)
_ARRIVAL_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class DistributedConfig:
    NUM_PROC_PER_NODE: PositiveInt = 1
    NUM_NODES: PositiveInt = 1
    RENDEZVOUS: str | None = None

    @property
    def ranks(self) -> int:
        return self.NUM_NODES * self.NUM_PROC_PER_NODE


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def join(device: torch.device) -> Collectives:
    """The default group's collectives. A group that the user has set up is used as it is."""
    if world_size() == 1:
        return Collectives()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL_TIMEOUT))
        except ValueError as error:
            raise ConfigError(f"WORLD_SIZE is set, but not by torchrun: {error}") from error
        store = dist.PrefixStore(f"hookreg/{_agree_on_token(store, rank, size)}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=NO_TIMEOUT
        )
        atexit.register(_leave)
    return GroupCollectives(None, device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _agree_on_token(store: Any, rank: int, size: int) -> str:
    """A name that is new for this attempt.

    The launcher's store outlives a restart, with the dead workers' addresses in it, and the nodes
    may disagree on how many restarts there have been.
    """
    own = uuid.uuid4().hex
    store.set(f"hookreg/hello/{rank}", own)
    if rank:
        token: str = store.get(f"hookreg/reply/{own}").decode()
        store.add(f"hookreg/heard/{token}", 1)
        return token
    deadline = time.monotonic() + _ARRIVAL_TIMEOUT.total_seconds()
    while store.add(f"hookreg/heard/{own}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all of the {size} ranks came within {_ARRIVAL_TIMEOUT}.")
        for other in range(1, size):
            store.set(f"hookreg/reply/{store.get(f'hookreg/hello/{other}').decode()}", own)
        time.sleep(0.02)
    return own
