"""Every private name of torch and llvmlite that this back end uses. torch is imported late."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from llvmlite.binding import ffi  # type: ignore[import-untyped]

from ....ir.ops.strided import Geometry
from ....ir.types import Shape
from .team import ask_for_huge_pages, suits_huge_pages

if TYPE_CHECKING:
    import torch


def llvmlite_lock() -> Any:
    """The one that each call into LLVM holds, also when a dropped program's code is freed.

    With a release that keeps it elsewhere, this is a lock that nothing holds.
    """
    return getattr(getattr(ffi.lib, "_lock", None), "_lock", None) or threading.RLock()


def emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object` outside llvmlite's lock. Both, and the context, are this thread's.

    With a release whose wrappers differ, it takes the lock, and units are compiled in turn.
    """
    emit = getattr(getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)
    if emit is None or len(emit.argtypes) != 4:
        return machine.emit_object(module)
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.lru_cache(maxsize=64)  # A growing cache has new shapes in each call, in all its layers.
def allocator(shape: Shape, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """`torch.empty` in a third of the time, since it skips the dispatcher and keeps the GIL."""
    from torch._C._dynamo import guards

    strides = Geometry.contiguous(shape).strides
    new = functools.partial(guards._empty_strided_cpu, shape, strides, dtype)  # type: ignore[attr-defined]
    if not suits_huge_pages(nbytes := math.prod(shape) * dtype.itemsize):
        return new

    def in_huge_pages() -> torch.Tensor:
        ask_for_huge_pages((tensor := new()).data_ptr(), nbytes)
        return tensor

    return in_huge_pages


def holders(storages: Mapping[int, torch.UntypedStorage], key: int) -> tuple[int, int]:
    """The references to one of these from C++, such as each tensor's, and those from Python."""
    import torch

    return torch._C._storage_Use_Count(storages[key]._cdata), sys.getrefcount(storages[key])


def can_move_memory() -> bool:
    import torch

    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def with_memory_of(storage: torch.UntypedStorage, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A tensor with a storage of its own, which leaves `storage` empty."""
    tensor = allocator((0,), dtype)()
    tensor.untyped_storage()._swap_data_ptr_(storage)  # type: ignore[attr-defined]
    return tensor.resize_(shape)
