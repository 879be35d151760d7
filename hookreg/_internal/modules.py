"""Seeing through the wrappers that torch puts around a model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from hookreg._internal.torch_internals import COMPILED_CHILD, child_dict

MODULE_INTERNALS = frozenset(vars(nn.Module()))


def wrappers(model: nn.Module) -> list[nn.Module]:
    """Return `model` and each module inside its torch.compile and data-parallel wrappers."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return [model, *wrappers(model.module)]
    compiled = child_dict(model).get(COMPILED_CHILD)
    return [model] if compiled is None else [model, *wrappers(compiled)]


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside any torch.compile, DataParallel and DDP wrappers."""
    return wrappers(model)[-1]


@cache
def plain_name(name: str) -> str:
    """Return a state dict key without the `_orig_mod` that torch.compile adds at any level."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def source_name(name: str) -> str:
    """Return the name that a parameter had before it was pruned or parametrized."""
    return re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name.removesuffix("_orig"))


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules by `plain_name`, with each compiled one in place of its wrapper."""
    return {plain_name(name): module for name, module in model.named_modules()}


def all_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Iterate over the parameters, even if the model overrides `parameters` for its optimizer."""
    return (parameter for _, parameter in model.named_parameters())


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): buffer for name, buffer in model.named_buffers()}
