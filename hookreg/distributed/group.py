"""Joining the job's process group, as a launcher has described it in the environment."""

from __future__ import annotations

import atexit
import os
import socket
import threading
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from pydantic import PositiveInt

from hookreg._internal import torch_internals
from hookreg.core.collectives import Alone, Collectives, GroupCollectives
from hookreg.core.errors import ConfigError, first_line

# The watchdog tells a stall from a long checkpoint, so torch's own timer must not come first.
NO_TIMEOUT = timedelta(days=7)
_ARRIVAL_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class DistributedConfig:
    """Holds the keys under DISTRIBUTED, which say how to start the ranks.

    Config:
        NUM_PROC_PER_NODE: Above 1, `hookreg train` starts the ranks itself.
        NUM_NODES: Machines in the job.
        RENDEZVOUS: `HOST:PORT` on one of them, where the nodes meet.
    """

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


def is_distributed() -> bool:
    """Return whether this process is one of several ranks, joined or not."""
    return world_size() > 1


def own_rank() -> int:
    """Return this process's rank, joined or not."""
    is_joined = dist.is_available() and dist.is_initialized()
    return dist.get_rank() if is_joined else int(os.environ.get("RANK", "0"))


def alone() -> Collectives:
    """Return collectives for this rank that never reach the others."""
    return Alone(own_rank(), world_size()) if is_distributed() else Collectives()


def check_rank_count(config: DistributedConfig) -> None:
    """Raise ConfigError if the config asks for other ranks than the job has."""
    if config.ranks not in (1, world_size()):
        raise ConfigError(
            f"DISTRIBUTED asks for {config.ranks} ranks, and this job has {world_size()}. "
            "`hookreg train` starts them itself; a script of yours needs torchrun."
        )


def device_mesh(device: torch.device, *, is_hybrid: bool, shard_size: int | None) -> Any:
    """Return FSDP's mesh: one shard group, or with `is_hybrid` replicas of several."""
    from torch.distributed.device_mesh import init_device_mesh

    ranks = world_size()
    if not is_hybrid:
        return init_device_mesh(device.type, (ranks,))
    size = shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if size < 2 or ranks % size:
        raise ConfigError(
            f"FSDP.shard_size: {ranks} ranks cannot be put in shard groups of {size}."
        )
    return init_device_mesh(
        device.type, (ranks // size, size), mesh_dim_names=("replicate", "shard")
    )


def join(device: torch.device) -> Collectives:
    """Join the default process group, and return its collectives.

    A group that the user has set up is used as it is.
    """
    if world_size() == 1:
        return Collectives()
    if not dist.is_available():
        raise ConfigError("Several ranks need torch.distributed, which this build of torch lacks.")
    if not dist.is_initialized():
        backend = dist.Backend.default_device_backend_map.get(device.type)
        if backend is None or device.type == "mps":
            raise ConfigError(f"torch cannot train on several ranks on {device.type}. Use one.")
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL_TIMEOUT))
        except ValueError as error:
            raise ConfigError(f"WORLD_SIZE is set, but not by torchrun: {error}") from error
        store = dist.PrefixStore(f"hookreg/{_agree_on_token(store, rank, size)}", store)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=NO_TIMEOUT
        )
        atexit.register(_leave)
    return default_collectives(device, NO_TIMEOUT)


def default_collectives(device: torch.device, timeout: timedelta | None) -> GroupCollectives:
    if device.type == "cpu":
        return GroupCollectives(None, device)
    ranks = GroupCollectives(None, device, host_group(timeout))
    # NCCL sets a communicator up on first use, and needs memory for it that training would take.
    ranks.all_reduce(torch.zeros(1, device=device))
    return ranks


def host_group(timeout: timedelta | None) -> Any:
    """Create a gloo process group of all ranks, for CPU tensors."""
    interface = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if interface and interface in (name for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    try:
        return dist.new_group(
            backend="fake" if dist.get_backend() == "fake" else "gloo", timeout=timeout
        )
    except RuntimeError as error:
        raise ConfigError(
            f"The ranks cannot connect through gloo, which carries hookreg's messages: "
            f"{first_line(error)}\nSet GLOO_SOCKET_IFNAME to the network interface that the nodes "
            "share, as `ip addr` names it."
        ) from error


_failed = threading.Event()


def note_failure() -> None:
    _failed.set()


def _leave() -> None:
    """Destroy the process group at exit. After a failure, only abort NCCL's groups.

    An orderly end would then wait for collectives that other ranks never join.
    """
    if dist.is_initialized() and not _failed.is_set():
        dist.destroy_process_group()
    elif dist.is_initialized() and "nccl" in dist.get_backend():
        torch_internals.abort_process_groups()


def _agree_on_token(store: Any, rank: int, size: int) -> str:
    """Return a store prefix that all ranks share, and that is new for this attempt.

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
