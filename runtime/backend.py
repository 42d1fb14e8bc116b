"""What a back end is. A plugin implements these same classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..ir.graph import Graph
from ..ir.types import Shape

if TYPE_CHECKING:
    from torch import Tensor


class BoundExecutable(ABC):
    """Compiled code together with the state that it reads and updates."""

    @abstractmethod
    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """Updates the state in place, and returns contiguous tensors that nothing else refers to.

        Arguments may have any strides. They are not written, and do not overlap written state.
        """

    def wants_rebinding(self) -> bool:
        """Whether binding the same state again would now give a faster result."""
        return False


class Executable(ABC):
    fallbacks: Sequence[str] = ()
    """The ops that run on PyTorch's kernels."""

    @abstractmethod
    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        """The graph sees `tensor.permute(order)`. A tensor may be moved to other memory.

        The result is valid while each tensor keeps the address, shape and strides that it has when
        this returns.
        """


class Backend(ABC):
    tensor_devices: Sequence[str] = ("cpu",)
    """The types of torch device whose tensors it can reach."""

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """`graph` has no checks: the runtime has turned them into ordinary values."""
