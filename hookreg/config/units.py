"""Find the modules that FSDP shards as units and that activation checkpointing recomputes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hookreg._internal.buffers import BufferSnapshot
from hookreg.core.errors import ConfigError, did_you_mean

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # never called


def find_units(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Return the modules that match `patterns`, or else the repeated blocks, outermost first.

    A module that shares a parameter with the rest of the model is left out.
    """
    modules = {
        name: x for name, x in model.named_modules() if name and not isinstance(x, _CONTAINERS)
    }
    for pattern in patterns:
        if not any(_matches(name, module, pattern) for name, module in modules.items()):
            names = [*modules, *(type(module).__name__ for module in modules.values())]
            # A container has no forward.
            if any(name.startswith(f"{pattern}.") for name in modules):
                raise ConfigError(f"FSDP.wrap: {pattern} is a container. Did you mean {pattern}.*?")
            raise ConfigError(
                f"FSDP.wrap: {pattern} matches no module.{did_you_mean(pattern, names)}"
            )
    units = [x for name, x in modules.items() if any(_matches(name, x, p) for p in patterns)]
    if not patterns:
        units = _repeated(model, leaves=False) or _repeated(model, leaves=True)
    uses = _uses(model)
    return [x for x in units if all(count == uses[p] for p, count in _uses(x).items())]


def _matches(name: str, module: nn.Module, pattern: str) -> bool:
    """Return whether `pattern` is the module's class name, or a glob of its name.

    Unless it leads the pattern, a star matches one level, so `blocks.*` skips the blocks' layers.
    """
    is_as_deep = name.count(".") == pattern.count(".") or pattern.startswith("*")
    return type(module).__name__ == pattern or (is_as_deep and fnmatchcase(name, pattern))


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _repeated(parent: nn.Module, *, leaves: bool) -> list[nn.Module]:
    """Return the outermost modules whose class repeats within a ModuleList or Sequential."""
    children = [x for x in parent.children() if next(x.parameters(), None) is not None]
    kinds, units = Counter(map(type, children)), []
    for child in children:
        is_listed = isinstance(parent, nn.ModuleList | nn.Sequential) and kinds[type(child)] > 1
        is_block = leaves or next(child.children(), None) is not None
        if is_listed and is_block and not isinstance(child, _CONTAINERS):
            units.append(child)
        else:
            units += _repeated(child, leaves=leaves)
    return units


def checkpoint_activations(unit: nn.Module) -> None:
    """Checkpoint the module's `forward` in place, so that its parameters keep their names."""
    vars(unit)["forward"] = partial(_checkpointed, unit, unit.forward)


def _checkpointed(unit: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {"use_reentrant": False}
    if next(unit.buffers(), None) is not None:  # or running statistics would take the batch twice
        options["context_fn"] = lambda: (nullcontext(), BufferSnapshot(unit).swapped_in())
    return checkpoint(partial(forward, **kwargs), *args, **options)
