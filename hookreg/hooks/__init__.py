"""The built-in hooks. Importing a hook's file registers it, so every file here is imported."""

import importlib
import pkgutil

from hookreg.core.registry import REGISTERED, YIELDING

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

# No user's hook can have had one of these names.
_RESERVED = {
    *("anomalous_params", "check_nan", "checkpoint", "dominant_params", "early_stopping"),
    *("freeze_params", "grad_clip", "input_skew", "loss_scale", "loss_spike", "metrics"),
    *("progress", "rank_divergence"),
}
YIELDING.update(hook for name, hook in REGISTERED.items() if name not in _RESERVED)
