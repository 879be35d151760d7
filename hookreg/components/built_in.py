"""Importing this registers the built-in components."""

# ruff: noqa: F401
from hookreg.components import (
    data,
    gan,
    gpt,
    losses,
    meters,
    networks,
    optimizers,
    schedules,
    tasks,
)
from hookreg.components.data import collate, samplers
from hookreg.core.registry import REGISTERED, REGISTRIES

for _registry in REGISTRIES:
    if _registry is not REGISTERED:
        _registry.mark_built_in()
