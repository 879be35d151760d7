"""Sorting parameters into groups: by name, and by whether they decay."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat
from torch import nn

from hookreg._internal import torch_internals
from hookreg._internal.modules import named_modules
from hookreg.core.errors import ConfigError, nearest

ParameterGroups = list[dict[str, Any]]
KEY = "OPTIMIZER.param_groups"

_NORM_LAYERS = (torch_internals.NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class GroupConfig:
    """Configures one parameter group: the name patterns that select it, and its settings."""

    match: Annotated[list[str], Field(min_length=1)] | str
    lr_factor: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat | None = None
    frozen: bool = False

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    def matches(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)


class Grouping:
    """Assigns each parameter of the model and the loss to the first group that matches its name.

    A tied parameter has several names, and any of them can match.
    """

    def __init__(self, model: nn.Module, loss: object, groups: Mapping[str, GroupConfig]) -> None:
        self.groups = groups
        roots = {"": model} | ({"loss": loss} if isinstance(loss, nn.Module) else {})
        self._everything = nn.ModuleList(roots.values())
        self._modules = {
            f"{prefix}.{name}".strip("."): module
            for prefix, root in roots.items()
            for name, module in named_modules(root).items()
        }
        self._named = named = [
            (f"{path}.{name}".lstrip("."), parameter)
            for path, module in self._modules.items()
            for name, parameter in module.named_parameters(recurse=False)
        ]
        self._group_of: dict[nn.Parameter, str] = {}
        for name, group in groups.items():
            _check_patterns(f"{KEY}.{name}", group, [key for key, _ in named])
            if not (joining := {p for key, p in named if group.matches(key)} - set(self._group_of)):
                raise ConfigError(
                    f"{KEY}.{name} is empty: earlier groups have taken all that it matches. Put it "
                    "before them."
                )
            self._group_of |= dict.fromkeys(joining, name)

    def matching(self, key: str, match: list[str] | str) -> set[nn.Parameter]:
        """Return the parameters that the patterns of the config key `key` select."""
        _check_patterns(key, group := GroupConfig(match), [name for name, _ in self._named])
        return {parameter for name, parameter in self._named if group.matches(name)}

    def trainable_outside(self, parameters: Container[nn.Parameter]) -> list[str]:
        return [name for name, p in self._named if p.requires_grad and p not in parameters]

    def freeze(self) -> list[nn.Module]:
        """Freeze the frozen groups, and return the layers whose running stats must not move."""
        frozen = {p for p, name in self._group_of.items() if self.groups[name].frozen}
        for parameter in frozen:
            parameter.requires_grad_(False)
        if frozen and not any(
            parameter.requires_grad for parameter in self._everything.parameters()
        ):
            raise ConfigError(f"{KEY} freezes every parameter, which leaves nothing to train.")

        def is_frozen(path: str, layer: nn.Module) -> bool:
            if own := set(layer.parameters(recurse=False)):
                return own <= frozen
            first = next((x for x in self.groups.values() if x.matches(f"{path}.weight")), None)
            return first is not None and first.frozen

        return [
            layer
            for path, layer in self._modules.items()
            if getattr(layer, "track_running_stats", False) and is_frozen(path, layer)
        ]

    def for_optimizer(self, *, regularize_bn: bool, regularize_bias: bool) -> ParameterGroups:
        """Return the optimizer's `param_groups`, starting with the parameters in no named group.

        Each group is split in two, the second for parameters that are exempt from weight decay.
        """
        exempt = {
            parameter
            for module in self._everything.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if (not regularize_bn and _is_norm_layer(module))
            or (not regularize_bias and "bias" in name.split("_"))
        }
        groups: ParameterGroups = []
        for name in (None, *sorted(self.groups, key=lambda name: self.groups[name].frozen)):
            settings: dict[str, Any] = {} if name is None else {"name": name}
            if name is not None and self.groups[name].weight_decay is not None:
                settings["weight_decay"] = self.groups[name].weight_decay
            members = [p for p in self._everything.parameters() if self._group_of.get(p) == name]
            groups += [
                {"params": [p for p in members if p not in exempt]} | settings,
                {"params": [p for p in members if p in exempt]} | settings | {"weight_decay": 0.0},
            ]
        return [group for group in groups if group["params"]]


def _check_patterns(section: str, group: GroupConfig, names: list[str]) -> None:
    for pattern in group.patterns:
        if not any(fnmatchcase(key, pattern) for key in names):
            is_module = any(key.startswith(f"{pattern}.") for key in names)
            hint = (
                f"Write {pattern}.*" if is_module else f"The nearest is {nearest(pattern, names)}."
            )
            raise ConfigError(f"{section}: the pattern {pattern} matches no parameter. {hint}")


def _is_norm_layer(module: nn.Module) -> bool:
    # Model libraries write their own, such as LlamaRMSNorm, with no common base.
    return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith("Norm")
