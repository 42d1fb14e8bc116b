"""Where a view lies within a real tensor. `ir/ops/strided.py` reads and writes through views."""

from __future__ import annotations

from ..ir.ops.strided import Geometry, in_memory_order, read, write

__all__ = ["Geometry", "in_memory_order", "packed", "read", "write"]


def packed(view: Geometry, whole: Geometry) -> Geometry | None:
    """`view` within a gapless copy of `whole`, or None if it leaves the elements of `whole`."""
    if 0 in view.shape:
        return view
    if view.is_symbolic(*whole.shape) and whole.is_dense():
        return view._replace(offset=view.offset - whole.offset)  # Bounds are checked later.
    # Runs of memory, outermost first. Axes that are contiguous with each other form one run.
    runs: list[tuple[int, int]] = []
    for axis in whole.moving_axes():
        count, stride = whole.shape[axis], whole.strides[axis]
        if runs and runs[-1][1] == count * stride:
            count *= runs.pop()[0]
        runs.append((count, stride))
    reached = [0] * len(runs)

    def translate(distance: int, times: int) -> int | None:
        result = 0
        for index, (count, stride) in enumerate(runs):
            digit, distance = divmod(distance, stride)
            reached[index] += digit * times
            result = result * count + digit
            if digit < 0 or reached[index] >= count:
                return None
        return None if distance else result

    offset = translate(view.offset - whole.offset, 1)
    steps = zip(view.shape, view.strides, strict=True)
    strides = [translate(stride, n - 1) if n > 1 else 1 for n, stride in steps]
    if offset is None or None in strides:
        return None
    return Geometry(view.shape, tuple(stride or 0 for stride in strides), offset)
