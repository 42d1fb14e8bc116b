"""What this layer needs from a back end, since it may not import `runtime`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...ir.types import Shape


class BoundExecutable(Protocol):
    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]: ...

    def wants_rebinding(self) -> bool: ...


class Executable(Protocol):
    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable: ...
