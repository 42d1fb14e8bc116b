"""What differs between a GPU and the interpreter. The rest of the runtime is the same for both."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ....lowering.triton.code import Code
from ....lowering.triton.target import Target

Action = Callable[[], None]
Span = tuple[int, int]


class Machine(ABC):
    device: torch.device
    target: Target
    identity: str | None = None
    """Timings hold wherever this is equal. None for a machine whose timings mean nothing."""
    can_record = False

    def __init__(self) -> None:
        self._scratch: Callable[[], Tensor | None] = lambda: None

    def shared_scratch(self, nbytes: int) -> Tensor:
        """Calls never overlap, so programs share one block."""
        scratch = self._scratch()
        if scratch is None or len(scratch) < nbytes:
            scratch = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            self._scratch = weakref.ref(scratch)
        return scratch

    def reaches(self, tensor: Tensor) -> bool:
        return tensor.device == self.device

    @abstractmethod
    def load(self, codes: Iterable[Code], stored: Any = None) -> dict[str, Any]:
        """What `launch` takes, by digest. `stored` is from `binaries.store`."""

    @abstractmethod
    def session(self) -> AbstractContextManager[Any]:
        """All else happens inside one. It gives the stream that work goes to."""

    @abstractmethod
    def launch(
        self, kernel: Any, programs: int, addresses: Sequence[int], spans: Callable[[], list[Span]]
    ) -> None:
        """`spans` gives the start and the end of each buffer that the kernel may touch."""

    def record(self, action: Action) -> Action:
        """Does not run `action`. The result repeats its launches, on the same addresses."""
        raise NotImplementedError

    def time(self, action: Action) -> float:
        """In seconds. It runs `action` many times."""
        raise NotImplementedError
