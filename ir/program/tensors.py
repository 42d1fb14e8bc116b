"""The tensors that a program takes and those that it gives.

Element types and devices are those of whoever holds the tensors: torch's, or NumPy's for a file.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import CheckFailedError
from ..ops.strided import Geometry
from ..types import Order, Shape
from .origins import Origin

Overlap: TypeAlias = tuple[int, int, int]
"""The indices of two tensors, the lower first, and the distance in bytes between their starts."""


class Metadata(NamedTuple):
    """What a program assumes of a tensor. A field that is None may have any value."""

    shape: Shape
    dtype: Any
    device: Any = None
    requires_grad: bool | None = None
    strides: Shape | None = None


def require_memory(tensor: Any, name: str) -> None:
    """Offloading frees a torch tensor's storage and leaves its shape, so no guard sees it."""
    needed = tensor.nbytes
    if not tensor.is_contiguous():
        needed = Geometry.of(tensor).span * tensor.itemsize
    if offset := tensor.storage_offset():
        needed += offset * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed and tensor.numel():
        raise CheckFailedError(
            f"the storage of {name} has been freed or shrunk: it has {held:,} bytes, and the "
            f"tensor needs {needed:,}. Give it its memory and its contents back before the call."
        )


@dataclass(frozen=True, eq=False)
class TensorInput:
    """A tensor that the step reaches. The graph may not need its contents."""

    origin: Origin
    name: str
    metadata: Metadata
    order: Order
    """The permutation of its axes that the graph sees."""
    per_call: bool
    """Whether it is looked up on every call. If not, it is state, which has a fixed address."""
    in_graph: bool
    written: bool
    fresh: bool = False
    """Whether it is a gradient that the step makes anew, so that only its memory is an input."""
    is_versioned: bool = True
    """Whether a write raises its version counter."""
    wrappers: Sequence[Any] = ()
    """The tensors that hold it, as a quantized weight does. Their counters show its writes."""

    def __str__(self) -> str:
        role = ("written " * self.written) + ("argument" if self.per_call else "state")
        return f"{role} {self.name}: {self.origin}"


@dataclass(frozen=True)
class TensorRecipe:
    """How to make a tensor that a call returns or stores, with eager's strides and aliasing."""

    base: int | Origin
    """An output of the graph, or one of its inputs."""
    view: Geometry | None = None
    """Counted from the start of the base. None stands for the base itself."""
    dtype: Any = None
    conj: bool = False
    autograd: Literal["none", "leaf", "refuses", "base's"] = "none"
    """Its history: none, that of a new leaf, one whose backward pass raises, or the base's own."""
    wanting: Sequence[Origin] = ()
    """If it refuses: the inputs that require grad. `autograd.grad` only runs what leads to them."""
    device: Any = None
    """Where an output belongs. A back end gives all on one device, but a step may move some."""

    def __str__(self) -> str:
        base = f"output {self.base}" if isinstance(self.base, int) else str(self.base)
        return base if self.view is None else f"a view {tuple(self.view)} of {base}"
