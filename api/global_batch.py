"""With several processes, a sharded call is the call on all of their batches together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .capture import internals
from .capture.binding.trees import Flattened, map_leaves, plain_attributes
from .capture.frames import user_source
from .ir.errors import DeviceError, StateLostError
from .ir.interrupts import Uninterrupted
from .ir.program.effects import refillable
from .runtime.arrays import as_array
from .runtime.devices import Device, host_device
from .runtime.sharding.batch import join_batch
from .runtime.sharding.device import ShardedDevice
from .settings import Settings

if TYPE_CHECKING:
    from .runtime.sharding.cluster import Cluster

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def call_on_global_batch(
    run: Call, settings: Settings, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    assert settings.shard is not None
    peers = _cluster(settings.device, settings.shard).peers
    if peers is None:
        return run(args, kwargs)
    call = Flattened(args, kwargs)
    _require_on_host(call.tensors)
    with Uninterrupted(), torch.inference_mode(False):
        joined = join_batch(call.tensors, peers)
    parts = {id(whole): call.tensors[position] for position, (whole, _) in joined.items()}
    wholes = {id(call.tensors[position]): whole for position, (whole, _) in joined.items()}
    for whole in wholes.values():
        _require_no_gradient(parts[id(whole)])
        vars(whole).update(plain_attributes(parts[id(whole)]))
    versions = {position: internals.version(whole) for position, (whole, _) in joined.items()}
    copies: list[Any] = []

    def widened(value: Any) -> Any:
        return map_leaves(value, lambda leaf: wholes.get(id(leaf), leaf), copies)

    args, kwargs = tuple(map(widened, args)), {name: widened(x) for name, x in kwargs.items()}
    before = [dict(refillable(copy) or {}) for copy in copies]
    result = run(args, kwargs)

    # What the step did to the joined arguments, it has to have done to this process's own.
    with Uninterrupted(), torch.no_grad():
        for position, (whole, own_rows) in joined.items():
            if internals.version(whole) != versions[position]:
                _require_unshared(call.tensors[position], call.tensors)
                call.tensors[position].copy_(whole[own_rows])
        for container, copy, old in zip(call.containers, copies, before, strict=True):
            new, table = refillable(copy), refillable(container)
            if new is not None and table is not None and _differs(old, new):
                table.clear()
                table.update(map_leaves(dict(new), lambda leaf: parts.get(id(leaf), leaf)))
    return result


@functools.cache
def _cluster(device: Device | None, strategy: str) -> Cluster:
    return ShardedDevice(device or host_device(), strategy).cluster


def _differs(old: Any, new: Any) -> bool:
    return list(old) != list(new) or any(map(operator.is_not, old.values(), new.values()))


def _require_on_host(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise DeviceError(
                f"a sharded call cannot reach tensors on {tensor.device}. Keep the model and its "
                "inputs on the host: the call moves each part to its device.",
                user_source(),
            )


def _require_no_gradient(part: Tensor) -> None:
    if part.requires_grad:
        raise DeviceError(
            "a part of the batch requires grad, and no gradient is sent back to the process that "
            "gave it. Detach it, or compute it inside the step.",
            user_source(),
        )


def _require_unshared(written: Tensor, tensors: list[Tensor]) -> None:
    if any(x is not written and np.shares_memory(as_array(x), as_array(written)) for x in tensors):
        raise StateLostError(
            "the state is lost: the step wrote to a part of the batch that overlaps another "
            "argument, which did not see the write once the parts were joined. Pass a .clone() of "
            "one of them, and start again from the last checkpoint.",
            user_source(),
        )
