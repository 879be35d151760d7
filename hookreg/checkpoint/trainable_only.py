"""CHECKPOINT.TRAINABLE_ONLY: leaving out frozen parameters that are as the run found them."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookreg._internal.modules import plain_name
from hookreg._internal.storage import is_dense
from hookreg.checkpoint.weight_files import named_as_in, read_weights
from hookreg.checkpoint.weights import live_state
from hookreg.core.errors import ConfigError, some

ENTRY = "frozen"
_WIDTH, _ROWS = 1024, 4096


def can_fingerprint(buffer: Any) -> bool:
    """Return whether a buffer, or what was saved for one, is a dense tensor with plain values."""
    is_plain = type(buffer) is Tensor and is_dense(buffer)
    return is_plain and not (buffer.is_meta or buffer.is_quantized)


def fingerprint(tensor: Tensor) -> str:
    """Hash a tensor by the row and column sums of its bits, so that little leaves the device."""
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    whole = len(data) - len(data) % (4 * _WIDTH)
    digest = hashlib.blake2b(repr((tensor.dtype, tensor.shape)).encode(), digest_size=8)
    # A copy, because a tensor that NumPy has seen can no longer be resized, as observers' are.
    digest.update(data[whole:].to("cpu", copy=True).numpy().tobytes())
    for rows in data[:whole].view(-1, 4 * _WIDTH).split(_ROWS) if whole else ():
        words = rows.clone().view(torch.int32).long()  # a clone is aligned
        digest.update(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().tobytes())
    return digest.hexdigest()


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    named = live_state(model).items()
    return {name: x for name, x in named if type(x) is nn.Parameter and x.layout is torch.strided}


class BaseModel:
    """Fingerprints of the weights that a run began with, as built or as loaded from `source`."""

    def __init__(self, model: nn.Module, source: Path | None = None) -> None:
        self._model = model
        self._source = source and str(source.absolute())
        self._fingerprints = {name: fingerprint(x) for name, x in _parameters(model).items()}

    def go_on_from(self, state: Mapping[str, Any]) -> None:
        if saved := state.get(ENTRY):
            self._source = saved["source"]
            self._fingerprints |= saved["fingerprints"]

    def leave_out(self, state: dict[str, Any], copies: Collection[str]) -> dict[str, Any]:
        """Return `state` without the frozen parameters that still have their initial values.

        `copies` names the entries that may repeat the model's weights, as a weight average does.
        """
        frozen = {
            name: parameter
            for name, parameter in _parameters(self._model).items()
            if not parameter.requires_grad
            and fingerprint(parameter) == self._fingerprints.get(name)
        }
        repeated = {
            entry: [name for name, x in frozen.items() if _equal(state[entry].get(name), x)]
            for entry in copies
            if isinstance(state[entry], dict)
        }
        for entry, names in {"model": frozen, **repeated}.items():
            state[entry] = copy.copy(state[entry])
            for name in names:
                del state[entry][name]
        fingerprints = {name: self._fingerprints[name] for name in frozen}
        return state | {
            ENTRY: {"fingerprints": fingerprints, "source": self._source, "also_in": repeated}
        }


def _equal(saved: Any, parameter: Tensor) -> bool:
    return isinstance(saved, Tensor) and saved.equal(parameter.detach().to(saved))


def completed(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return the checkpoint with its omitted frozen parameters filled in.

    They come from `model`, or else from the file that the run began from.
    """
    if not (saved := state.get(ENTRY)):
        return dict(state)
    wanted, source = saved["fingerprints"], saved["source"]

    def matching(weights: Mapping[str, Any]) -> dict[str, Tensor]:
        present = {name: weights[name].detach() for name in wanted if name in weights}
        return {name: x for name, x in present.items() if fingerprint(x) == wanted[name]}

    own = _parameters(model)
    found = matching(own)
    # The folder that holds them both may have been moved.
    places = [source, state["config"]["CHECKPOINT"]["INIT_FROM"]] if source else []
    file = next((Path(place) for place in places if place and Path(place).is_file()), None)
    if len(found) < len(wanted) and file:
        weights = named_as_in(model, read_weights(file)["model"])
        found |= matching({n: x.to(own[n].dtype) for n, x in weights.items() if n in own})
    if other := [name for name in wanted if name not in found]:
        if source and file is None:
            raise ConfigError(
                "it leaves out frozen parameters (CHECKPOINT.TRAINABLE_ONLY), whose file is gone. "
                f"Put it back as {' or '.join(dict.fromkeys(filter(None, places)))}"
            )
        origin = f" They came from {source}." if source else ""
        raise ConfigError(
            "it leaves out frozen parameters (CHECKPOINT.TRAINABLE_ONLY), and this base model has "
            f"other values for {some(other)}.{origin} Build the same base model".rstrip(".")
        )
    whole = dict(state)
    order = {plain_name(key): place for place, key in enumerate(model.state_dict())}
    for entry, names in {"model": wanted, **saved["also_in"]}.items():
        weights = {name: found[name] for name in names} | state[entry]
        whole[entry] = dict(sorted(weights.items(), key=lambda item: order.get(item[0], 0)))
    return whole
