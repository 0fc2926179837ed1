"""The kinds of probe. Every module here is imported, so a new kind needs one file and no registration."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
