"""Takes arrays as people have them, and gives what the graph was traced with or says why not."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ...ir.errors import DeviceError, GuardError
from ...ir.program.tensors import require_memory
from ...ir.types import DTYPES, Array, DType, is_integer, kind
from ..arrays import as_array, to_array, torch_dtype


def is_tensor(value: Any) -> bool:
    """Does not import torch: if nobody has, no value can be a tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_tensor(tensor: Any, dtype: DType, name: str, is_differentiated: bool) -> Any:
    """A host tensor becomes an array. torch has every element type, so none is converted."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and not is_differentiated and torch.is_grad_enabled():
        raise DeviceError(
            f"an enabled float tensor must use an autodiff primitive: argument {name} requires "
            "grad, and a saved program has no backward pass for it. Pass its .detach()."
        )
    if tensor.dtype is not torch_dtype(dtype):
        raise GuardError(
            f"the dtype of argument {name} changed from torch.{dtype.name} to {tensor.dtype}. "
            f"Convert it with .to(torch.{dtype.name})."
        )
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        raise GuardError(f"argument {name} is not a dense tensor with memory. Convert it first.")
    require_memory(tensor, f"argument {name}")
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return np.asarray(as_array(tensor), order="C") if tensor.is_cpu else tensor.detach()


def from_array(value: Any, dtype: DType, name: str) -> Array:
    """Takes any order of axes or bytes, and any width of the same kind of number."""
    if type(value) is np.ndarray and value.dtype == dtype and value.flags.carray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise GuardError(f"argument {name} is a masked array. Pass its .filled(value).")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise GuardError(f"argument {name} is not an array: {error}") from None
    given = array.dtype.newbyteorder("=") if array.dtype.kind != "V" else array.dtype
    if given.name not in DTYPES:
        what = f"an array of {array.dtype}" if array is value else f"a {type(value).__name__}"
        raise GuardError(f"argument {name} is {what}. Pass an array of {dtype}.")
    if kind(given) != kind(dtype) and not (is_integer(given) and is_integer(dtype)):
        raise GuardError(
            f"argument {name} is {given}, and the program was traced with {dtype}. If these are "
            f"the numbers that it expects, convert them with .astype('{dtype}')."
        )
    with np.errstate(all="ignore"):
        converted = np.require(array.astype(dtype, order="C", copy=False), requirements="A")
        if given != dtype:
            lost = (
                converted != array if is_integer(dtype) else np.isinf(converted) & ~np.isinf(array)
            )
            if lost.any():
                raise GuardError(
                    f"argument {name} holds {array[lost].flat[0]}, which is out of range for the "
                    f"{dtype} that the program was traced with."
                )
    return converted


def shares_memory(first: Any, second: Any) -> bool:
    if (is_tensor(first) and not first.is_cpu) or (is_tensor(second) and not second.is_cpu):
        storages = [x.untyped_storage().data_ptr() for x in (first, second) if is_tensor(x)]
        return len(storages) == 2 and storages[0] == storages[1]
    first, second = (as_array(x) if is_tensor(x) else x for x in (first, second))
    return np.shares_memory(first, second)


def write_back(target: Any, value: Any) -> None:
    """`value` is a tensor if any of the call's arguments is."""
    if is_tensor(target):
        target.detach().copy_(value)
    else:
        target[...] = to_array(value)
