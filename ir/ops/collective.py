"""A step of torch.distributed: a `foreign` node that the user's own process group runs.

Its last operand is the last result of the one before it, which keeps them in order. The operand
before that is the index of the first of its checks to fail: then it sends nothing, and raises.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ..graph import Check
from ..patterns import producer
from ..value import Value, ancestors
from .foreign import ForeignCall, foreign_nodes


class Phase(StrEnum):
    START = "start"
    """Calls a method of a process group, or a functional collective, on copies of the operands."""
    WAIT = "wait"
    """Waits for a start, and gives what that has received."""
    BROADCAST = "broadcast"
    """Replaces all its operands by one rank's, as DistributedDataParallel does with buffers."""
    FEED = "feed"
    """Hands gradients to the reducer of a DistributedDataParallel, which starts full buckets."""
    FINISH = "finish"
    """Feeds the last gradients, waits for all buckets, and gives every averaged gradient."""


@dataclass(frozen=True, eq=False)
class Held:
    """A live object among a call's arguments. Equal labels stand for objects that act alike."""

    value: Any
    label: str

    def __repr__(self) -> str:
        return self.label


@dataclass(frozen=True)
class TensorRef:
    """Stands for a tensor among a start's arguments."""

    operand: int | None
    """The operand with its contents. None if the collective does not read it."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """A group sends a tensor's memory as it lies, so all ranks have to lay it out as eager does."""
    dtype: Any
    device: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class CollectiveCall(ForeignCall):
    phase: Phase
    position: int
    """Among the graph's collectives."""
    checks: list[Check]
    """Those since the collective before it. Only their errors count, and not their flags."""
    running: threading.local = field(repr=False)
    """Shared by the graph's collectives, for what is in flight during a thread's call."""


def is_collective(value: Value) -> bool:
    """Whether it is a collective, or one of the results of one."""
    return isinstance(producer(value).attrs.get("call"), CollectiveCall)


def change_in_flight(node: Value) -> int:
    """1 for a start, -1 for a wait, and 0 for any other node."""
    phase = node.attrs["call"].phase if is_collective(node) else None
    return (phase is Phase.START) - (phase is Phase.WAIT)


def follows_from_collective(value: Value) -> bool:
    return any(map(is_collective, ancestors([value])))


def fallback_nodes(nodes: Sequence[Value]) -> Iterator[Value]:
    """The foreign ops that run on PyTorch's kernels for want of a lowering."""
    return (node for node in foreign_nodes(nodes) if not is_collective(node))
