"""Finds an adapter, opens it, and compiles kernels for it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ....ir.errors import DeviceError
from ....lowering.fusion.index import INT32_LIMIT
from ....lowering.wgsl.target import Target

_APIS = {"vulkan": ("Vulkan",), "metal": ("Metal",)}
_ANY_API = ("Vulkan", "Metal", "D3D12")
_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_FEATURES = {"shader-int64", "shader-f64"}
_KEPT_PIPELINES = 1024
BASELINE_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-uniform-buffer-binding-size": 64 << 10,
    "max-bind-groups": 4,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-workgroups-per-dimension": 65535,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
"""WebGPU's default limits, as far as they concern compute kernels."""


class Gpu:
    """An open adapter. With no `limits`, it has the adapter's own."""

    def __init__(self, adapter: Any, features: set[str], limits: dict[str, int]) -> None:
        self._device = adapter.request_device_sync(
            required_features=sorted(features), required_limits=limits
        )
        self.adapter, self._process = adapter, os.getpid()
        info, limits = adapter.info, self._device.limits
        self.name = f"{info['device']} through {info['backend_type']}"
        self.is_software = info["adapter_type"] == "CPU"
        self.max_pages: int = limits["max-storage-buffers-per-shader-stage"]
        self.max_workgroups: int = limits["max-compute-workgroups-per-dimension"]
        sizes = limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], INT32_LIMIT
        # A float64 comes out of memory by way of a 64-bit integer.
        self.target = Target("shader-int64" in features, features >= _FEATURES, min(sizes) & -256)
        self.pipeline = functools.lru_cache(_KEPT_PIPELINES)(self._pipeline)
        self.layout = functools.cache(self._layout)

    @property
    def device(self) -> Any:
        if os.getpid() != self._process:
            raise _forked()
        return self._device

    def _layout(self, pages: int) -> Any:
        kinds = enumerate(["uniform", *["storage"] * pages])
        stage = wgpu.ShaderStage.COMPUTE
        return self.device.create_bind_group_layout(
            entries=[{"binding": n, "visibility": stage, "buffer": {"type": x}} for n, x in kinds]
        )

    def _pipeline(self, source: str, pages: int) -> Any:
        device = self.device
        return device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[self.layout(pages)]),
            compute={"module": device.create_shader_module(code=source)},
        )


def _forked() -> DeviceError:
    return DeviceError(
        "this process was forked after its parent had opened the GPU, whose driver does not "
        "survive a fork. Start it with multiprocessing's 'spawn' method."
    )


@contextlib.contextmanager
def _without_avx512() -> Iterator[None]:
    """Mesa's software driver reads this variable as it starts.

    With AVX-512, its LLVM 15 miscompiles some selects of bitwise ops, as in `F.mish`.
    """
    name = "GALLIUM_OVERRIDE_CPU_CAPS"
    is_ours = name not in os.environ
    os.environ.setdefault(name, "avx")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


@functools.cache
def _adapters() -> tuple[int, list[Any]]:
    """The process that has asked the drivers, and their adapters, the most capable first."""
    # Mesa's OpenGL driver makes its LLVM's symbols global, and Triton then crashes on import.
    with contextlib.suppress(RuntimeError):  # The program has started wgpu itself.
        set_instance_extras(backends=["Primary"])
    with _without_avx512():
        found = wgpu.gpu.enumerate_adapters_sync()
    ranks = {kind: rank for rank, kind in enumerate(_BEST_FIRST)}
    return os.getpid(), sorted(found, key=lambda x: ranks.get(x.info["adapter_type"], 2))


def find_gpu(name: str, is_baseline: bool) -> Gpu | None:
    """With `is_baseline`, it has only what every WebGPU adapter has."""
    process, adapters = _adapters()
    if process != os.getpid():
        raise _forked()
    fitting = (x for x in adapters if x.info["backend_type"] in _APIS.get(name, _ANY_API))
    return None if (adapter := next(fitting, None)) is None else _opened(adapter, is_baseline)


@functools.cache
def _opened(adapter: Any, is_baseline: bool) -> Gpu:
    if is_baseline:
        return Gpu(adapter, set(), BASELINE_LIMITS)
    return Gpu(adapter, _FEATURES & set(adapter.features), {})
