"""Tensors in the GPU's buffers, and the copies to and from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu

from ....ir.errors import OutOfMemoryError
from ....ir.types import Array, TensorType, round_up
from ....lowering.wgsl.pipeline import too_large
from .gpu import Gpu

_WORD = 4
"""WebGPU copies only whole words."""
_ALIGNMENT = 16
_PAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READABLE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST


class Region(NamedTuple):
    """Where a tensor starts."""

    page: Any
    offset: int
    """In bytes."""


def new_buffer(gpu: Gpu, nbytes: int, usage: int = _PAGE) -> Any:
    try:
        return gpu.device.create_buffer(size=round_up(max(nbytes, 1), _ALIGNMENT), usage=usage)
    except wgpu.GPUError as error:
        raise OutOfMemoryError(
            f"cannot allocate {nbytes:,} bytes on {gpu.name}. Use a smaller batch or model."
        ) from error


def _pack(gpu: Gpu, sizes: Sequence[int], usage: int) -> tuple[list[Any], list[Region]]:
    """Buffers that hold blocks of these sizes, in order, and where each block lies."""
    filled, places = [0], []
    for nbytes in sizes:
        if nbytes > gpu.target.page_bytes:
            raise OutOfMemoryError(too_large(nbytes, gpu.target))
        if filled[-1] + nbytes > gpu.target.page_bytes:
            filled.append(0)
        places.append((len(filled) - 1, filled[-1]))
        filled[-1] += round_up(nbytes, _ALIGNMENT)
    pages = [new_buffer(gpu, nbytes, usage) for nbytes in filled]
    return pages, [Region(pages[number], offset) for number, offset in places]


def allocate(gpu: Gpu, sizes: Sequence[int]) -> list[Region]:
    return _pack(gpu, sizes, _PAGE)[1]


def upload(gpu: Gpu, region: Region, array: Array) -> None:
    """Takes effect before the next commands that are submitted. `array` may have any strides."""
    if array.size:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if data.size % _WORD:  # The next tensor starts further on.
            data = np.pad(data, (0, -data.size % _WORD))
        gpu.device.queue.write_buffer(region.page, region.offset, data)


class Commands:
    """Kernels that go to the GPU in one command buffer, with the copies of their results."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._encoder = gpu, gpu.device.create_command_encoder()
        self._pass: Any = None

    def dispatch(self, pipeline: Any, bindings: Any, grid: tuple[int, int]) -> None:
        self._pass = self._pass or self._encoder.begin_compute_pass()
        self._pass.set_pipeline(pipeline)
        self._pass.set_bind_group(0, bindings)
        self._pass.dispatch_workgroups(*grid)

    def finish(self, wanted: Sequence[tuple[Region, TensorType]]) -> list[Array]:
        """Submits the commands, waits for them, and gives copies of the `wanted` tensors."""
        if self._pass is not None:
            self._pass.end()
        sizes = [round_up(x.offset % _WORD + type.nbytes, _WORD) for x, type in wanted]
        pages, copies = _pack(self._gpu, sizes, _READABLE)
        for ((page, offset), type), size, copy in zip(wanted, sizes, copies, strict=True):
            if type.size:
                self._encoder.copy_buffer_to_buffer(page, offset & -_WORD, *copy, size)
        self._gpu.device.queue.submit([self._encoder.finish()])
        contents = {}
        for page in pages:
            page.map_sync(wgpu.MapMode.READ)
            contents[page] = page.read_mapped()
            page.destroy()
        return [
            np.ndarray(type.shape, type.dtype, contents[copy.page], copy.offset + x.offset % _WORD)
            for (x, type), copy in zip(wanted, copies, strict=True)
        ]
