"""An input described without an example."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ir.errors import CaptureError
from .frames import user_source


class Spec:
    """The shape and type of an input, to capture with in place of an example tensor."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        sizes = isinstance(shape, Sequence) and all(isinstance(n, int) and n >= 0 for n in shape)
        if not sizes or not isinstance(dtype, torch.dtype):
            raise CaptureError(
                f"Spec({shape!r}, {dtype!r}) is not a sequence of sizes and a torch dtype. "
                "Write it as in Spec((8, 3), torch.float32).",
                user_source(),
            )
        self.shape, self.dtype, self.device = tuple(shape), dtype, torch.device(device)

    def example(self) -> Tensor:
        """An uninitialized tensor. Capture never reads it, so its pages are never touched."""
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype})"
