"""The code that a file stores for each target."""

from __future__ import annotations

import importlib
import importlib.util
import re
from collections.abc import Sequence

from ...ir.errors import DeviceError
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph
from ..backend import Backend
from ..checked import without_checks
from ..devices import Device, requested_device
from ..disk_cache import DiskCache
from ..versions import code_key, code_version
from .file import Code

STABLEHLO = "stablehlo"
_NAMED_GPU = re.compile(r"(cuda|rocm):[a-z]\w*")


def program_device(device: object) -> Device:
    """A file holds no op that needs `flex`, so the default is one that needs no torch."""
    if (chosen := requested_device(device)) is not None:
        return chosen
    try:
        return Device("cpu")
    except DeviceError:
        return Device("ndarray")


def require_jax(purpose: str) -> None:
    if importlib.util.find_spec("jax") is None:
        raise DeviceError(f"{purpose} needs JAX. Install it with: pip install jax")


def _backend(target: str) -> Backend:
    if not _NAMED_GPU.fullmatch(target):
        return Device(target).backend
    if missing := [x for x in ("triton", "torch") if importlib.util.find_spec(x) is None]:
        raise DeviceError(f"the target '{target}' needs: pip install {' '.join(missing)}")
    return importlib.import_module("..triton.backend", __package__).cross_backend(target)


def compile_targets(graph: Graph, targets: Sequence[str], known: Sequence[Code]) -> list[Code]:
    """A device that stores no code, such as `ndarray`, gives none. `known` code is used again."""
    backends = {target: _backend(target) for target in targets if target != STABLEHLO}
    unchecked, disk = without_checks(graph), DiskCache()
    digest, stored = fingerprint(unchecked), {code.key: code.data for code in known}
    found: dict[str, Code] = {}
    for target, backend in backends.items():
        if (version := code_version(backend)) is None:
            continue
        key = code_key(digest, version)
        data = stored.get(key) or (disk.get(key) if disk.limit else None)
        data = stored[key] = data or backend.compile(unchecked).serialize() or b""
        if data:
            found.setdefault(key, Code(target, version, key, data))
    if STABLEHLO in targets:
        require_jax(f"the target '{STABLEHLO}'")
        from ..xla.export import portable_stablehlo

        found[STABLEHLO] = Code(STABLEHLO, "portable", "", portable_stablehlo(graph))
    return list(found.values())
