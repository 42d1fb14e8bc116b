"""NumPy views of torch's host memory, and tensors on NumPy's."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ir.errors import OutOfMemoryError
from ..ir.ops.strided import Geometry
from ..ir.types import DTYPES, Array, DType, Order, Shape, TensorType

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ALIGNMENT = 64


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    import torch

    return getattr(torch, dtype.name)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return DTYPES[str(dtype).removeprefix("torch.")]


def memory_at(address: int, nbytes: int, owner: object) -> Any:
    """A writable buffer over raw memory, which keeps `owner` alive."""
    memory = (ctypes.c_ubyte * nbytes).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memory


def as_array(tensor: Tensor) -> Array:
    """A view. Unlike `Tensor.numpy`, it takes bfloat16 and leaves the storage resizable."""
    dtype, shape = numpy_dtype(tensor.dtype), tensor.shape
    if tensor.is_contiguous():
        if not (nbytes := tensor.nbytes):
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, memory_at(tensor.data_ptr(), nbytes, tensor))
    return array_at(tensor.data_ptr(), TensorType(dtype, shape), tensor, tensor.stride())


def to_array(value: Tensor | Array) -> Array:
    """An array as it is, a view of a host tensor, or a copy of any other tensor."""
    if isinstance(value, np.ndarray):
        return value
    return as_array(value if value.is_cpu else value.cpu())


def to_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return tensor_at(value.ctypes.data, TensorType(value.dtype, value.shape), value)


def aligned_empty(type: TensorType) -> Array:
    """An uninitialized array that XLA can use in place. It silently copies unaligned memory."""
    raw = np.empty(type.nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(type.shape, type.dtype, raw, offset=-raw.ctypes.data % ALIGNMENT)


def out_of_memory(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"cannot allocate {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB) for this program's "
        "temporaries. Use a smaller batch, checkpoint activations, or make fewer calls at once."
    )


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array, of any element type."""
    return array.reshape(-1).view(np.uint8).data


def array_at(address: int, type: TensorType, owner: object, strides: Shape = ()) -> Array:
    """An array over raw memory, which keeps `owner` alive. Any `strides` count elements."""
    dtype, shape = type
    if not type.size:
        return np.empty(shape, dtype)
    if not strides:
        return np.ndarray(shape, dtype, memory_at(address, type.nbytes, owner))
    memory = memory_at(address, Geometry(shape, strides).span * dtype.itemsize, owner)
    return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in strides])


def state_array(tensor: Tensor, order: Order) -> Array:
    return as_array(tensor) if order is None else as_array(tensor).transpose(order)


def state_tensor(tensor: Tensor, order: Order) -> Tensor:
    """The state as the graph sees it. Drop it after the call: a live view pins the memory."""
    return tensor.detach() if order is None else tensor.detach().permute(order)


def overlapping(tensors: Sequence[Tensor], written: set[int]) -> set[int]:
    """The positions of those that may share memory with another, where one of them is written."""
    spans = []
    for number, x in enumerate(tensors):
        if extent := x.nbytes:
            if not x.is_contiguous():
                extent = Geometry.of(x).span * x.itemsize
            spans.append((x.data_ptr(), extent, number))
    clusters: list[set[int]] = []
    reach = 0
    for start, extent, number in sorted(spans):
        if start >= reach:
            clusters.append(set())
        clusters[-1].add(number)
        reach = max(reach, start + extent)
    return {x for found in clusters if len(found) > 1 and found & written for x in found}


def number_tensor(number: float, dtype: DType) -> Tensor:
    return new_tensor(np.array(number, dtype))


def new_tensor(array: Array) -> Tensor:
    """A copy in memory of torch's own."""
    import torch

    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
    as_array(tensor)[...] = array
    return tensor


def tensor_at(address: int, type: TensorType, owner: object) -> Tensor:
    """A contiguous tensor over raw memory, which keeps `owner` alive."""
    import torch

    dtype = torch_dtype(type.dtype)
    if not type.size:
        return torch.empty(type.shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(memory_at(address, type.nbytes, owner), dtype=dtype)
    return flat.resize_(type.shape)  # `view` would make the result count as a view.
