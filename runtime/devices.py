"""Device names, and the order in which one is chosen."""

from __future__ import annotations

import copy
import difflib
import functools
import importlib
import importlib.util
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ..ir.errors import DeviceError
from .backend import Backend
from .releases import moved_names_explained

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENVIRONMENT_VARIABLE = "BURN_DEVICE"
REMOTE_VARIABLE = "WHOLESTEP_REMOTE"
PLUGIN_GROUP = "wholestep.backends"
_HOST_ORDER = ("flex", "cpu", "ndarray")


class _BuiltIn(NamedTuple):
    packages: tuple[str, ...]
    module: str
    """In `backends`. Its `create` takes the device's full name and gives a Backend."""
    device_files: tuple[str, ...] = ()
    """One of these exists where the hardware's driver does. Asking torch would import it."""

    @property
    def is_enabled(self) -> bool:
        has_driver = not self.device_files or any(map(os.path.exists, self.device_files))
        return has_driver and all(map(is_installed, self.packages))

    def create(self, name: str) -> Backend:
        with moved_names_explained():
            return importlib.import_module(f".backends.{self.module}", __package__).create(name)


_BUILT_IN = {
    "flex": _BuiltIn(("jax", "llvmlite", "torch"), "flex"),
    "cpu": _BuiltIn(("llvmlite",), "cpu.backend"),
    "xla": _BuiltIn(("jax",), "xla.backend"),
    "tpu": _BuiltIn(("jax", "libtpu"), "xla.backend"),
    "ndarray": _BuiltIn((), "ndarray"),
    "tch": _BuiltIn(("torch",), "torch.tch"),
    "cuda": _BuiltIn(("triton", "torch"), "triton.backend", ("/dev/nvidiactl", "/dev/dxg")),
    "rocm": _BuiltIn(("triton", "torch"), "triton.backend", ("/dev/kfd", "/dev/dxg")),
    "triton:interpret": _BuiltIn(("triton", "torch"), "triton.backend"),
}
_REMOTE = _BuiltIn(("websockets",), "remote.backend")
"""Its name is reserved too, so a plugin that provides it comes first."""
_VULKAN = ("/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d", "C:/Windows/System32/vulkan-1.dll")
_METAL = ("/System/Library/Frameworks/Metal.framework",)
_ANY_ADAPTER = (*_VULKAN, *_METAL, "C:/Windows/System32/D3D12.dll")
_WGPU = {
    name: _BuiltIn(("wgpu",), "wgpu.backend", files)
    for name, files in zip(
        ("metal", "vulkan", "wgpu", "webgpu"),
        (_METAL, _VULKAN, _ANY_ADAPTER, _ANY_ADAPTER),
        strict=True,
    )
}
"""These names are reserved too. Their files only decide which are listed as enabled."""
_RESERVED = ("remote", *_WGPU, "candle")
_WITH_SUFFIX = re.compile(r"(cuda|rocm):\d+|(xla):[a-z]\w*")


def _plugins() -> dict[str, EntryPoint]:
    import importlib.metadata  # It is slow to import, and a built-in device does without it.

    return {
        entry.name.lower(): entry for entry in importlib.metadata.entry_points(group=PLUGIN_GROUP)
    }


def is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def _feature(name: str) -> str:
    """The name without an index or a platform."""
    match = _WITH_SUFFIX.fullmatch(name)
    return name if match is None else match[1] or match[2]


def not_enabled(name: str, remedy: str) -> DeviceError:
    return DeviceError(
        f"{ENVIRONMENT_VARIABLE}={name} requested, but the '{name}' feature is not enabled. "
        + remedy
    )


def _find_factory(name: str, given: str) -> Callable[[str], Backend]:
    feature = _feature(name)
    if (built_in := _BUILT_IN.get(feature)) is not None:
        if built_in.is_enabled:
            return built_in.create
        if missing := [package for package in built_in.packages if not is_installed(package)]:
            raise not_enabled(name, f"Install it with: pip install {' '.join(missing)}")
        raise not_enabled(
            name,
            "This machine has no driver for such a GPU. 'triton:interpret' runs the same "
            "kernels without one.",
        )
    plugins = _plugins()
    if (plugin := plugins.get(name) or plugins.get(name.partition(":")[0])) is not None:
        return functools.partial(_load_plugin, plugin)
    if name.partition(":")[0] == "remote":
        return _remote_factory(name)
    if (on_wgpu := _WGPU.get(name.removesuffix(":baseline"))) is not None:
        return _wgpu_factory(name, on_wgpu)
    enabled = ", ".join(_enabled_names())
    if feature in _RESERVED:
        raise not_enabled(
            name,
            f"No installed package provides it through the '{PLUGIN_GROUP}' entry point. "
            f"These are enabled: {enabled}.",
        )
    known = list(dict.fromkeys([*_BUILT_IN, "xla:cuda", *_RESERVED, *plugins]))
    spelled = "cuda" if name.startswith("gpu") else name  # Or else wgpu would be nearest.
    (nearest,) = difflib.get_close_matches(spelled, known, n=1, cutoff=0)
    raise DeviceError(
        f"Unknown {ENVIRONMENT_VARIABLE} override: '{given}'. Did you mean '{nearest}'? "
        f"The known names are {', '.join(known)}. These are enabled: {enabled}."
    )


def _wgpu_factory(name: str, built_in: _BuiltIn) -> Callable[[str], Backend]:
    if not is_installed("wgpu"):
        raise not_enabled(name, "Install it with: pip install wgpu")
    if built_in.is_enabled:
        return built_in.create
    # A driver may be installed anywhere, so only the search for an adapter can say there is none.
    backend = built_in.create(name)
    return lambda _: backend


def _remote_factory(name: str) -> Callable[[str], Backend]:
    if not _REMOTE.is_enabled:
        raise not_enabled(name, f"Install it with: pip install {' '.join(_REMOTE.packages)}")
    if name == "remote" and not _remote_address():
        raise not_enabled(name, f"Set {REMOTE_VARIABLE}=HOST:PORT, or give 'remote:HOST:PORT'.")
    # Made now, so that a malformed address is reported now. It connects only when it is used.
    backend = _REMOTE.create(f"remote:{_remote_address()}" if name == "remote" else name)
    return lambda _: backend


def _remote_address() -> str:
    return os.environ.get(REMOTE_VARIABLE, "").strip()


def _load_plugin(plugin: EntryPoint, name: str) -> Backend:
    try:
        backend = plugin.load()(name)
    except ImportError as error:
        raise not_enabled(
            name, f"Its plugin, {plugin.value}, cannot be imported: {error}."
        ) from error
    if not isinstance(backend, Backend):
        raise DeviceError(
            f"unsupported dispatch device: {name!r}. Its plugin, {plugin.value}, returned "
            f"{type(backend).__name__}, and has to return a wholestep.runtime.backend.Backend."
        )
    return backend


def _enabled_names() -> list[str]:
    built_in = [name for name, entry in (_BUILT_IN | _WGPU).items() if entry.is_enabled]
    remote = ["remote"] if _remote_address() and _REMOTE.is_enabled else []
    return list(dict.fromkeys([*built_in, *remote, *_plugins()]))


class Device:
    """A back end that runs graphs, by name. Making one checks that it is enabled."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise _unsupported(name)
        self._name = name.strip().lower()
        self._factory = _find_factory(self._name, name.strip())

    @property
    def name(self) -> str:
        return self._name

    @functools.cached_property
    def backend(self) -> Backend:
        return self._factory(self._name)

    def using(self, backend: Backend) -> Device:
        """This device, with another form of its back end."""
        device = copy.copy(self)
        device.backend = backend
        return device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other._name == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (self._name,)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"


def _unsupported(device: object) -> DeviceError:
    return DeviceError(
        f"unsupported dispatch device: {device!r}. It cannot run a graph. Give a ws.Device, or one "
        f"of these names: {', '.join(_enabled_names())}."
    )


def devices() -> list[Device]:
    """The devices that are enabled here."""
    return [Device(name) for name in _enabled_names()]


def requested_device(device: object) -> Device | None:
    """What `device=` asks for, or else the environment. None leaves the choice to the tensors."""
    if isinstance(device, Device):
        return device
    if device is not None and not isinstance(device, str):
        raise _unsupported(device)
    name = (device or "").strip() or os.environ.get(ENVIRONMENT_VARIABLE, "").strip()
    return Device(name) if name else None


def host_device() -> Device:
    return Device(next(name for name in _HOST_ORDER if _BUILT_IN[name].is_enabled))


def default_device() -> Device:
    """The device that a program with host tensors gets when `device=` is not given."""
    return requested_device(None) or host_device()
