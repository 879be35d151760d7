"""The global random generators of torch, Python and NumPy, taken together."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]
CPU = torch.device("cpu")


def torch_state(device: torch.device) -> RandomState:
    """Return the state of torch's generators only, which is cheap enough to take at every step."""
    state = {"cpu": torch.default_generator.get_state()}
    if device != CPU and device.type != "cpu":  # the first test is the quicker
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def full_state(device: torch.device) -> RandomState:
    return {**torch_state(device), "python": random.getstate(), "numpy": _numpy_state()}


def _numpy_state() -> tuple[Any, ...]:
    name, words, *rest = np.random.get_state()
    # A tensor, because checkpoints open with weights_only=True and that refuses arrays.
    return name, torch.from_numpy(np.asarray(words, dtype=np.int64)), *rest


def fingerprint() -> int:
    """Return a hash of the CPU generators' states, which changes with every random draw."""
    _, words, *rest = np.random.get_state()
    of_torch = torch.get_rng_state().numpy().tobytes()
    return hash((of_torch, random.getstate(), np.asarray(words).tobytes(), *rest))


def set_state(state: RandomState, device: torch.device) -> None:
    """Restore whichever generators `state` holds."""
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "python" in state:
        random.setstate(state["python"])
        name, words, *rest = state["numpy"]
        np.random.set_state((name, words.numpy().astype(np.uint32), *rest))


@contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Restore the states of the global random generators after the block."""
    state = full_state(device)
    try:
        yield
    finally:
        set_state(state, device)


def derive_seed(*parts: object) -> int:
    """Hash `parts` to a 32-bit seed, which is all that torch's CPU generator reads of a seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_host(seed: int) -> None:
    # Not torch.manual_seed, which visits every device and is too slow to call for each sample.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def seed_device(seed: int, device: torch.device) -> None:
    """Seed the CPU generators and the device's: only those that `preserved(device)` restores."""
    seed_host(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    seed_host(seed)
