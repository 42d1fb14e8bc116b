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
from ....lowering.triton.program import ALIGNMENT
from ....lowering.triton.target import Target

Action = Callable[[], None]
Span = tuple[int, int]


class Machine(ABC):
    device: torch.device
    target: Target
    identity: str | None = None
    """The GPU's model, under which timings are cached. None if its timings mean nothing."""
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

    def can_address(self, tensor: Tensor) -> bool:
        """Whether kernels can use its memory as it is, without a copy."""
        is_dense = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
        return self.reaches(tensor) and is_dense and not (tensor.is_conj() or tensor.is_neg())

    @abstractmethod
    def load(self, codes: Iterable[Code], stored: Any = None) -> dict[str, Any]:
        """Kernels as `launch` takes, by digest. `stored` is from `binaries.store`."""

    @abstractmethod
    def session(self) -> AbstractContextManager[Any]:
        """Selects the device for launches and recordings, and gives the stream that they go to."""

    @abstractmethod
    def launch(
        self, kernel: Any, programs: int, addresses: Sequence[int], spans: Callable[[], list[Span]]
    ) -> None:
        """`spans` gives the start and the end of each buffer that the kernel may touch."""

    def upload(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy of a host tensor, which is free to change once this returns."""
        target.copy_(source)

    def download_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def download(self, target: Tensor, source: Tensor) -> Action:
        """Queues a copy into a `download_buffer`, and returns what waits for it to arrive."""
        target.copy_(source)
        return lambda: None

    def record(self, action: Action) -> Action:
        """Records the launches of `action` without running them, and returns their replay."""
        raise NotImplementedError

    def time(self, action: Action) -> float:
        """The seconds that `action` takes, found by running it many times."""
        raise NotImplementedError
