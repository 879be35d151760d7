"""The model's weights under plain names."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hookreg.core import torch_internals
from hookreg.core.errors import some
from hookreg.core.modules import plain_name


def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    plain = OrderedDict((plain_name(key), value) for key, value in state.items())
    metadata = torch_internals.state_dict_metadata(state).items()
    torch_internals.set_state_dict_metadata(plain, {plain_name(key): x for key, x in metadata})
    return plain


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load plain names into a model that may have compiled parts. Checking is the caller's."""
    own = model.state_dict()
    state = OrderedDict((key, weights[name]) for key in own if (name := plain_name(key)) in weights)
    # Modules such as spectral norm read their version here, and the keys are this model's.
    torch_internals.set_state_dict_metadata(state, torch_internals.state_dict_metadata(own))
    model.load_state_dict(state, strict=False)


def misfits(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """The entries that are on one side only or differ in shape."""
    own = {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
    problems = {name: "not in the file" for name in own if name not in weights}
    for name, saved in weights.items():
        if name not in own:
            problems[name] = "not in the model"
        elif isinstance(saved, Tensor) and not nn.parameter.is_lazy(own[name]):
            was, now = list(saved.shape), list(own[name].shape)
            if was != now:
                problems[name] = f"{was} in the file, {now} in the model"
    return problems


def describe(problems: Mapping[str, str]) -> str:
    return some(f"{name} ({problem})" for name, problem in problems.items())
