"""Saving and loading a model's weights under names without torch.compile's prefixes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookreg._internal import torch_internals
from hookreg._internal.modules import named_buffers, named_modules, plain_name, source_name
from hookreg._internal.pruning import pruned_tensors
from hookreg._internal.quantization import quantizer_buffers
from hookreg.core.errors import some


def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    plain = OrderedDict((plain_name(key), value) for key, value in state.items())
    metadata = torch_internals.state_dict_metadata(state).items()
    torch_internals.set_state_dict_metadata(plain, {plain_name(key): x for key, x in metadata})
    return plain


def live_state(model: nn.Module) -> dict[str, Any]:
    """Return `state_dict(keep_vars=True)`, without torch.compile's `_orig_mod` in its keys."""
    return {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load weights with plain names into a model that may have compiled parts.

    Missing and unexpected keys are ignored, so the caller has to check for them.
    """
    for name, buffer in _growing_buffers(model, weights).items():
        buffer.resize_(weights[name].shape)
    own = model.state_dict()
    state = OrderedDict(
        (key, weights[name])
        for key, value in own.items()
        # A lazy tensor is saved as an empty one, and stays lazy.
        if (name := plain_name(key)) in weights
        and not (is_lazy(value) and not weights[name].numel())
    )
    # Modules such as spectral norm read their version here, and the keys are this model's.
    torch_internals.set_state_dict_metadata(state, torch_internals.state_dict_metadata(own))
    model.load_state_dict(state, strict=False)
    for pruned in pruned_tensors(model).values():
        pruned.refresh()


def _growing_buffers(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the placeholder buffers that must be resized to their saved shape before loading."""
    of_quantizers, growing = quantizer_buffers(model), {}
    for name, own in named_buffers(model).items():
        saved = weights.get(name)
        if isinstance(saved, Tensor) and not is_lazy(own) and own.shape != saved.shape:
            is_unused = name in of_quantizers and min(own.numel(), saved.numel()) <= 1
            if is_unused or not own.numel() or (own.numel() == 1 and own.isinf()):
                growing[name] = own
    return growing


def match_order(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Put each module's parameters in the order that they have in `weights`.

    Pruning moves a parameter to its layer's end, and a sum over gradients follows that order.
    """
    places = {name: place for place, name in enumerate(weights)}
    for prefix, module in named_modules(model).items():
        own = torch_internals.parameter_dict(module)
        keys = own if isinstance(own, dict) else ()  # a scripted module's cannot be moved
        names = {f"{prefix}.{key}".lstrip("."): key for key in keys}
        saved = {places[name]: key for name, key in names.items() if name in places}
        if list(saved) != sorted(saved):
            for place in sorted(saved):
                own[saved[place]] = own.pop(saved[place])


def misfits(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """Describe each key that only the model or only `weights` has, or whose shapes differ."""
    own = live_state(model)
    problems = {name: "not in the file" for name in own if name not in weights}
    growing = _growing_buffers(model, weights)
    for name, saved in weights.items():
        if name in growing:
            continue
        if name not in own:
            problems[name] = "not in the model"
        elif isinstance(saved, Tensor) and not is_lazy(own[name]):
            was, now = list(saved.shape), list(own[name].shape)
            if was != now:
                problems[name] = f"{was} in the file, {now} in the model"
    return problems


def how_to_prepare(problems: Mapping[str, str]) -> str:
    """Return advice if the mismatched keys show that the run pruned or parametrized the model."""
    for name in (name for name, problem in problems.items() if problem == "not in the model"):
        source = source_name(name)
        if source != name and problems.get(source) == "not in the file":
            layer, _, key = source.rpartition(".")
            if f"{source}_mask" in problems:
                how = f"torch.nn.utils.prune.identity(model.get_submodule({layer!r}), {key!r})"
                return f".\nThe run pruned it. First prepare each such tensor, as in {how}"
            return f".\nThe run parametrized {source}. First do the same to the model"
    return ""


def describe(problems: Mapping[str, str]) -> str:
    return some(f"{name} ({problem})" for name, problem in problems.items())
