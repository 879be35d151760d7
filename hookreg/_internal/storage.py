"""How a tensor's values lie in memory."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def is_dense(value: object) -> bool:
    """Return whether a value is a strided `Tensor` or `Parameter`, not a subclass or nested."""
    if type(value) is not Tensor and type(value) is not nn.Parameter:
        return False
    return value.layout is torch.strided and not value.is_nested


def storage_address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which its views share, or 0 if it is sparse."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
