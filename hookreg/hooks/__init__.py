"""The built-in hooks. Importing a hook's file registers it, so every file here is imported."""

import importlib
import pkgutil

from hookreg.core.registry import REGISTERED

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
REGISTERED.mark_built_in()
