"""Every private jax and torch name that this layer uses."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import jax
from jaxlib import xla_client

from ...ir.types import Array

if TYPE_CHECKING:
    from torch import Tensor


@functools.cache
def host_device() -> Any:
    """A CPU client of our own, which leaves the user's JAX uninitialized and unconfigured.

    It runs a program on the calling thread. Handing it to another costs more than a small step.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def sharding_on(device: Any) -> Any:
    newer = getattr(jax.sharding, "make_single_device_sharding", None)
    return (newer or jax.sharding.SingleDeviceSharding)(device)


def put(array: Array, sharding: Any, copy: bool) -> Any:
    """`jax.device_put`, less its 0.1 ms. Without `copy`, aligned memory is shared."""
    kind = jax.core.ShapedArray(array.shape, array.dtype)
    devices = list(sharding.device_set)
    return xla_client.batched_device_put(
        kind, sharding, [array], devices, True, copy, enable_x64=True
    )


def memory_holders(tensor: Tensor) -> tuple[int, int, int]:
    """Counts of what may keep a pointer into this tensor's memory.

    These are the tensors on its storage, Python's references to the storage, and C++ references to
    the tensor itself, as a DLPack export has. Those of a tensor that requires grad are autograd's.
    """
    import torch

    storage = tensor.untyped_storage()
    in_cpp = 1 if tensor.requires_grad else tensor._use_count()  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), in_cpp
