"""Records the methods of a process group, in which all of torch.distributed's functions end."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ...ir.ops import Held, Phase, TensorRef
from ...ir.ops.strided import Geometry
from ...ir.types import TensorType
from ...ir.value import Value
from ..context import CurrentPart
from ..scalars.numbers import SYMBOLIC
from ..tracing.containers import plain
from ..tracing.state import OuterState
from . import internals
from .order import Collectives, held, refuse

_LITERALS = (type(None), bool, int, float, str, datetime.timedelta, torch.device)
current_collectives: CurrentPart[Collectives] = CurrentPart()


class CapturedWork:
    """What the step gets in place of a `dist.Work`."""

    def __init__(self, position: int) -> None:
        self.position: int | None = position

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self.position is not None:
            if timeout:
                refuse("the step waits for a collective with a timeout. Use the group's own.")
            collectives = current_collectives()
            collectives.memory.recorder.begin_op()
            collectives.wait(self.position)
            self.position = None
        return True

    def is_completed(self) -> bool:
        if self.position is not None:
            refuse("the step asks whether a collective has completed. Call wait() on it.")
        return True

    def get_future(self) -> NoReturn:
        refuse("the step takes the future of a collective. Call wait() on the work handle.")


class Arguments:
    """Turns a collective's arguments into the operands of a node and a template over them."""

    def __init__(self, collectives: Collectives, python: OuterState) -> None:
        self._memory, self._python = collectives.memory, python
        self.operands: list[Value] = []

    def template(self, value: Any, is_read: bool = True) -> Any:
        if isinstance(value, list | tuple):
            return tuple(self.template(item, is_read) for item in value)
        if isinstance(value, Tensor):
            if is_read:
                self.operands.append(self._memory.read(value))
            # A collective's sizes are agreed among the ranks, so named ones are fixed.
            view = Geometry(tuple(map(int, value.shape)), tuple(map(int, value.stride())))
            shape, strides, _ = view if view.is_dense() else Geometry.contiguous(view.shape)
            operand = len(self.operands) - 1 if is_read else None
            return TensorRef(operand, shape, strides, value.dtype, value.device)
        if isinstance(value, SYMBOLIC):
            return plain(value)
        if isinstance(value, _LITERALS):
            return value
        if isinstance(value, dist.ReduceOp):
            return Held(value, _reduction(value))
        return self._options(value)

    def _options(self, options: Any) -> Held:
        cls = type(options)
        if not cls.__name__.endswith("Options") or id(options) in self._python.known:
            refuse(
                f"the step gives a collective a {cls.__name__} that capture cannot look into. "
                "Use the functions of torch.distributed."
            )
        copy, fields = cls(), []
        for name in (x for x in dir(cls) if isinstance(getattr(cls, x), property)):
            if (value := getattr(options, name)) is not None:
                setattr(copy, name, value)
                fields.append(f"{name}={self.template(value)!r}")
        return Held(copy, f"{cls.__name__}({', '.join(fields)})")


def _reduction(op: Any) -> str:
    name = getattr(op, "op", op).name
    if name == "PREMUL_SUM":
        refuse("the step reduces with PREMUL_SUM. Multiply first, and reduce with SUM.")
    return name


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def record_method(
    python: OuterState, name: str, group: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> CapturedWork:
    collectives = current_collectives()
    collectives.memory.recorder.begin_op()
    if tensors_in([*kwargs.values()]):
        refuse(f"the step gives ProcessGroup.{name} a tensor by keyword. Give it by position.")
    arguments, only_receives = Arguments(collectives, python), name in internals.RECEIVING_METHODS
    positional = tuple(
        arguments.template(x, i > 0 or not only_receives) for i, x in enumerate(args)
    )
    keywords = tuple((key, arguments.template(x)) for key, x in kwargs.items())
    writes = name not in internals.SENDING_METHODS
    call = held(group), name, positional, keywords, writes
    label = name.strip("_")
    position = collectives.start(label, arguments.operands, call)
    collectives.expect(position, label, tensors_in(args[:1]) if writes else [])
    return CapturedWork(position)


def record_broadcast(group: Any, tensors: Sequence[Tensor], limit: int, source: int = 0) -> None:
    collectives = current_collectives()
    memory = collectives.memory
    memory.recorder.begin_op()
    values = [*map(memory.read, tensors)]
    types = [TensorType(value.dtype, value.shape) for value in values]
    call = held(group), plain(limit), plain(source), tuple(x.device for x in tensors)
    received = collectives.add("broadcast_coalesced", Phase.BROADCAST, values, call, types)
    for tensor, value in zip(tensors, received, strict=True):
        memory.write(tensor, value)
