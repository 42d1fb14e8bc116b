"""wholestep captures a PyTorch program, a whole training step included, and compiles it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import errors
from .autodiff_device import Autodiff
from .ir.options import Options
from .runtime.devices import Device, default_device, devices
from .runtime.releases import moved_names_explained
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .artifacts import load, save
    from .capture.binding.captured import CapturedGraph
    from .capture.scope import CaptureDevice
    from .capture.spec import Spec
    from .entry_points import compile, trace
    from .report import explain
    from .verification.lockstep import verify

__all__ = [
    "Autodiff",
    "CaptureDevice",
    "CapturedGraph",
    "Device",
    "Options",
    "Spec",
    "compile",
    "default_device",
    "devices",
    "errors",
    "explain",
    "load",
    "save",
    "trace",
    "verify",
]

# These need torch, which `import wholestep` does not load.
_LAZY = {
    "CaptureDevice": ".capture.scope",
    "CapturedGraph": ".capture.binding.captured",
    "Spec": ".capture.spec",
    "compile": ".entry_points",
    "trace": ".entry_points",
    "save": ".artifacts",
    "load": ".artifacts",
    "explain": ".report",
    "verify": ".verification.lockstep",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with moved_names_explained():
        value = globals()[name] = getattr(importlib.import_module(_LAZY[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
