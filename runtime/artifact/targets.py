"""The code that a file stores for each target."""

from __future__ import annotations

import importlib
import re
import warnings
from collections.abc import Sequence

from ...ir.errors import DeviceError, WholestepWarning
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph
from ..backend import Backend
from ..cache.disk import DiskCache
from ..cache.versions import code_key, code_version, disk_key
from ..call.checked import graph_for
from ..call.lock import using
from ..devices import Device, is_installed, requested_device
from .file import Code

STABLEHLO = "stablehlo"
_NAMED_CPU = "cpu:"
_NAMED_GPU = re.compile(r"(cuda|rocm):[a-z]\w*")


def program_device(device: object) -> Device:
    """The device to load onto. The default is not `flex`, as a file has no PyTorch fallbacks."""
    if (chosen := requested_device(device)) is not None:
        return chosen
    try:
        return Device("cpu")
    except DeviceError:
        warnings.warn(
            "the 'cpu' device is not enabled, so the program is for the slow 'ndarray' "
            "interpreter. Install it with: pip install llvmlite",
            WholestepWarning,
            stacklevel=3,
        )
        return Device("ndarray")


def misfit(stored: Sequence[Code], device: Device, version: str) -> str:
    """Why none of this code was used."""
    own = [code.version.split(", ") for code in stored if _is_for(code.target, device)]
    if not own:
        targets = ", ".join(dict.fromkeys(f"'{code.target}'" for code in stored))
        return f"its code is for {targets}, and not for '{device}'"
    there, here = own[0], version.split(", ")
    if here in own:
        return f"its code for '{device}' does not load here"
    was, now = ([x for x in a if x not in b] or a for a, b in ((there, here), (here, there)))
    return f"its code is for {', '.join(was)}, and this is {', '.join(now)}"


def _is_for(target: str, device: Device) -> bool:
    return target == device.name or (device.name == "cpu" and target.startswith(_NAMED_CPU))


def require_jax(purpose: str) -> None:
    if not is_installed("jax"):
        raise DeviceError(f"{purpose} needs JAX. Install it with: pip install jax")


def backend_for(target: str) -> Backend:
    if target.startswith(_NAMED_CPU):
        Device("cpu")  # Raises unless llvmlite is installed.
        from ..backends.cpu.backend import CpuBackend

        return CpuBackend("cpu", instruction_set=target.removeprefix(_NAMED_CPU)).for_files()
    if not _NAMED_GPU.fullmatch(target):
        return Device(target).backend.for_files()
    if missing := [x for x in ("triton", "torch") if not is_installed(x)]:
        raise DeviceError(f"the target '{target}' needs: pip install {' '.join(missing)}")
    return importlib.import_module("..backends.triton.backend", __package__).cross_backend(target)


def compile_targets(graph: Graph, targets: Sequence[str], known: Sequence[Code]) -> list[Code]:
    """Code for each target that stores any, which `ndarray` does not. `known` code is reused."""
    backends = {target: backend_for(target) for target in targets if target != STABLEHLO}
    disk, stored = DiskCache(), {code.key: code.data for code in known}
    found: dict[str, Code] = {}
    for target, backend in backends.items():
        if (version := code_version(backend)) is None:
            continue
        given = graph_for(graph, backend.makes_checks)
        key = code_key(digest := fingerprint(given), version)
        if (data := stored.get(key)) is None and disk.limit:
            data = disk.get(disk_key(digest, version, backend))
        with using(backend):
            data = stored[key] = backend.code_for_file(given, data or None) or b""
        if data:
            found.setdefault(key, Code(target, version, key, data))
    if STABLEHLO in targets:
        require_jax(f"the target '{STABLEHLO}'")
        from .under_jax import portable_stablehlo

        found[STABLEHLO] = Code(STABLEHLO, "portable", "", portable_stablehlo(graph))
    return list(found.values())
