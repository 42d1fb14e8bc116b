"""The strides of results, where a real kernel's are not the meta kernel's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.sizes import example_of
from ...ir.sizes.expressions import substitute, typical
from ...ir.types import Shape
from ..context import suspended
from ..shapes.meta import Meta
from ..tensors.captured import CapturedTensor
from ..tensors.memory import current_memory


def _is_channels_last(x: Tensor) -> bool:
    """Eager's test, which looks only at the order of the strides and so allows gaps."""
    if x.ndim not in (4, 5):
        return False
    shape, strides = x.shape, x.stride()
    if not all(type(n) is int for n in (*shape, *strides)):
        return 0 != strides[1] < strides[-1]  # More comparisons would restrict the named sizes.
    reach = strides[1]
    for axis in (1, *range(x.ndim - 1, 1, -1)):
        if strides[axis] < reach:
            return False
        reach = strides[axis] * shape[axis]
    # With one element in each image, the strides are ambiguous and count as contiguous.
    return strides[0] >= reach > strides[1] > 0 and x.numel() > 0


def channels_last_like(described: Meta | None, *tensors: Tensor) -> Meta | None:
    """Makes the result channels-last if any of `tensors` is, which the meta kernels fail to do."""
    if described is None or not any(map(_is_channels_last, tensors)):
        return described
    shape = described.view.shape
    return described._replace(view=Geometry.contiguous(shape, (0, *range(2, len(shape)), 1)))


def fourier_layout(is_real: bool, described: Meta, x: Tensor, axes: list[int], *_: Any) -> Meta:
    """MKL leaves the transformed axes innermost. The meta kernels give cuFFT's strides."""
    if not (x.is_cpu and axes):
        return described
    if not torch.backends.mkl.is_available():
        return described._replace(view=Geometry.contiguous(described.view.shape))
    strides = [*map(typical, current_memory().place(x).view.strides)]
    order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
    # A real transform's halved axis comes last.
    last = axes[-1:] if is_real else []
    whole = sorted(axes[: len(axes) - len(last)], key=lambda axis: -strides[axis])
    order = [*(axis for axis in order if axis not in axes), *whole, *last]
    return described._replace(view=Geometry.contiguous(described.view.shape, tuple(order)))


def pointwise_layout(described: Any, *arguments: Any) -> Any:
    """Eager's strides for a binary op. The meta kernels get them wrong after a cast or a scale."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if len(tensors) != 2 or not isinstance(described, Meta):
        return described
    shape = described.view.shape
    if not all(type(n) is int for n in shape):
        return described
    named = [*map(_at_typical_sizes, tensors)]
    if not any(named) and all(x.is_contiguous() for x in tensors):
        return described
    with suspended():
        examples = (torch.empty([1][: x.ndim], dtype=x.dtype, device="meta") for x in tensors)
        common = torch.result_type(*examples)
    operands = []
    for tensor, view in zip(tensors, named, strict=True):
        view = view or Geometry.of(tensor)
        if tensor.is_cpu and tensor.dtype != common:  # Eager casts it into a copy.
            view = Geometry.contiguous(view.shape, _order(view.shape, [view.strides]))
        wanted = shape[len(shape) - len(view.shape) :]
        steps = (step if n == m else 0 for n, step, m in zip(*view[:2], wanted, strict=True))
        operands.append((0,) * (len(shape) - len(view.shape)) + tuple(steps))
    view = Geometry.contiguous(shape, _order(shape, operands))
    is_same = view.moving_axes() == described.view.moving_axes()
    return described if is_same else described._replace(view=view)


def _at_typical_sizes(x: Tensor) -> Geometry | None:
    """Its geometry if that has named sizes, as `x[:, -1]`'s does. Asking torch would fix them."""
    if not (isinstance(x, CapturedTensor) and (view := x.place.view).is_symbolic()):
        return None
    return Geometry(substitute(view.shape, example_of), tuple(map(typical, view.strides)))


def _order(shape: Shape, operands: list[Shape]) -> Shape:
    """Axes from outermost to innermost. The first operand that tells two apart decides."""

    def belongs_outside(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] and strides[b] and (strides[a] != strides[b] or shape[a] > shape[b]):
                return strides[a] >= strides[b]
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for other in reversed(range(start)):
            swaps = belongs_outside(order[other], order[moving])
            if swaps:
                order[other], order[moving], moving = order[moving], order[other], other
            elif swaps is not None:
                break
    return tuple(reversed(order))
