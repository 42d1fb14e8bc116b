"""Code that has only arguments, such as a backward pass, for any number of threads to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir.interrupts import Uninterrupted
from ...ir.program.tensors import require_memory
from ...ir.program.turns import Footprint, holding
from ...ir.types import Order
from ..backend import BoundExecutable
from .bindings import Bindings
from .checked import CheckedExecutable
from .footprints import spans_of
from .lock import ONE_AT_A_TIME


class Stateless(BoundExecutable):
    """It is its own binding, and each run takes a turn as a reader of its arguments."""

    def __init__(self, executable: CheckedExecutable) -> None:
        self.checked = executable
        self._bindings = Bindings(lambda: executable.bind([], []).run)
        self.may_block = not executable.is_thread_safe

    @property
    def flops(self) -> int:
        return self.checked.flops

    def bind(self, state: Sequence[Any], orders: Sequence[Order]) -> Stateless:
        return self

    def footprint(self, run: _Run) -> Footprint:
        return Footprint(
            writes={ONE_AT_A_TIME} if self.may_block else set(),
            find_spans=lambda: spans_of([(x, False) for x in run.arguments]),
        )

    def run(self, arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        with holding(self, _Run(arguments)), Uninterrupted():
            for tensor in arguments:
                require_memory(tensor, "a tensor that the backward pass reads")
            return self._bindings.run(arguments, [*numbers, *self.checked.sizing.numbers])


class _Run:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
