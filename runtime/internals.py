"""The private names of torch that several back ends use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def version_of(tensor: Tensor) -> int | None:
    """The version counter. A tensor that was made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """For tensors that are known to have one."""
    return [x._version for x in tensors]
