"""Whether two tensors of a capture share any element."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from ...ir.types import Array
from .cells import Place


def may_overlap(a: Place, b: Place) -> bool:
    """Exact, unless a size is named."""
    if a.view.is_symbolic() or b.view.is_symbolic():
        return a.cell is b.cell
    starts = [0, 0] if a.cell is b.cell else [_real_start(a), _real_start(b)]
    if starts[0] is None or starts[1] is None:
        return False
    return np.shares_memory(_addresses(a, starts[0]), _addresses(b, starts[1]))


def _real_start(place: Place) -> int | None:
    """The address that the offset of a view of a real tensor counts from."""
    external = place.cell.external
    if external is None or external.span is None:
        return None
    return external.span.start - external.view.offset * external.home.dtype.itemsize


def _addresses(place: Place, start: int) -> Array:
    """An array that lies where `place` does. It has no memory, and must not be read."""
    width = place.dtype.itemsize
    interface = {
        "data": (1 + start + place.view.offset * width, True),  # NumPy refuses address 0.
        "shape": place.view.shape,
        "strides": tuple(stride * width for stride in place.view.strides),
        "typestr": f"|V{width}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
