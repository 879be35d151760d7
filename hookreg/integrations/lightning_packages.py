"""Lightning, which is installed as `lightning`, as `pytorch_lightning`, or as both."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

# Each trainer takes only callbacks of its own package.
INSTALLED = [
    import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
] or [import_module("lightning.pytorch")]
if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch.plugins import Precision as Precision
else:
    Callback = type("Callback", tuple(package.Callback for package in INSTALLED), {})
    Precision = INSTALLED[0].plugins.Precision
