"""From ATen to the IR, one module for each family of ops. `table` says how to write a rule."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
