"""What lowering gives the runtime: calls in order, over the places of `fusion.kernels`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ...ir.value import Value
from ..fusion.kernels import HostCall, Place, PlacedView, Slot, Space, Work
from .code import Code
from .target import Target

ALIGNMENT = 16
"""In bytes. The runtime gives every buffer an address that is a multiple of this."""
SCRATCH_ALIGNMENT = 256
PER_CALL = (Space.ARGUMENT, Space.OUTPUT)
"""The memory that may lie elsewhere in each call."""
EARLY_STATUS: Slot = Space.STATUS, 0
"""The first to fail of the checks that are made before any other kernel runs."""
LATE_STATUS: Slot = Space.STATUS, 1
"""The first to fail of the others. These select between the old and the new state."""


class Settings(NamedTuple):
    """All that the code depends on, besides the graph."""

    target: Target
    tf32: bool = False
    deterministic: bool = False
    tune: bool = False
    """Whether every product is timed, in every tiling that fits the registers."""


@dataclass(frozen=True, eq=False)
class Table:
    """An array of int64, in which a place stands for its address."""

    entries: Sequence[int | Place]


class Offset(Place):
    """A place that a kernel is given as its distance from the start of its slot."""

    __slots__ = ()


class KernelCall(NamedTuple):
    code: Code
    programs: int
    arguments: tuple[Place | Table, ...]
    written: tuple[Place, ...]
    work: Work
    workspace: int = 0
    """How many bytes it needs past the planned scratch memory."""

    @property
    def name(self) -> str:
        return self.code.name

    @property
    def places(self) -> list[Place]:
        flat = (x for a in self.arguments for x in (a.entries if isinstance(a, Table) else [a]))
        return [x for x in flat if isinstance(x, Place)]


class LibraryCall(NamedTuple):
    """A call that goes through PyTorch."""

    callee: HostCall | Value | None
    """A host call, a convolution's node, or None for a batched product with an optional bias."""
    operands: tuple[PlacedView, ...]
    results: tuple[PlacedView, ...]
    work: Work
    workspace: int = 0
    moves: bool = False
    """Whether it uses an argument or an output, whose address a recording would fix."""

    @property
    def is_host_call(self) -> bool:
        return isinstance(self.callee, HostCall)

    @property
    def name(self) -> str:
        if isinstance(self.callee, HostCall):
            return self.callee.target
        return "product" if self.callee is None else self.callee.op

    @property
    def written(self) -> tuple[Place, ...]:
        return tuple(x.place for x in self.results)

    @property
    def places(self) -> list[Place]:
        return [x.place for x in (*self.operands, *self.results)]


class Repeat(NamedTuple):
    """A loop. With a known number of trips it can be recorded in a CUDA graph."""

    calls: Sequence[Call]
    trips: int | PlacedView
    length: int
    reverse: bool
    rows: Sequence[tuple[Place, Place, int]]
    """A place that the calls use, where its first row lies, and the bytes from row to row."""
    places: tuple[Place, ...]
    written: tuple[Place, ...]
    work: Work

    @property
    def name(self) -> str:
        return "loop"

    @property
    def workspace(self) -> int:
        return max((call.workspace for call in self.calls), default=0)


Call: TypeAlias = KernelCall | LibraryCall | Repeat


def with_bodies(calls: Iterable[Call]) -> Iterator[Call]:
    """The calls, and after each loop those of one trip."""
    for call in calls:
        yield call
        if isinstance(call, Repeat):
            yield from with_bodies(call.calls)


def count_launches(calls: Iterable[Call]) -> int:
    return sum(x.length * count_launches(x.calls) if isinstance(x, Repeat) else 1 for x in calls)


class Choice(NamedTuple):
    """Alternative forms of one step, by name. Unless autotuning times them, the first is taken."""

    key: str
    forms: Mapping[str, Sequence[Call]]


def kernel_call(
    code: Code,
    programs: int,
    arguments: Sequence[Place | Table],
    written: Iterable[Place],
    work: Work,
) -> KernelCall:
    """Also notes in `code` which pointers are not aligned, and the source lines that it runs."""
    pairs = zip(code.parameters, arguments, strict=True)
    unaligned = [name for (name, _), x in pairs if isinstance(x, Place) and x.offset % ALIGNMENT]
    code = replace(code, unaligned=tuple(unaligned), sources=work.sources)
    return KernelCall(code, programs, tuple(arguments), tuple(written), work)
