"""The private names of torch that this back end uses."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def version_of(tensor: Tensor) -> int | None:
    """The version counter. A tensor that was made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version
