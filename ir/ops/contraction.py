"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..registry import define, require
from ..types import BOOL, Array, Shape, TensorType, widened
from ..value import Value, apply

AxisPairs = tuple[Shape, Shape]
"""Axes of the left operand, and the axes of the right one that go with them."""


def free_axes(ndim: int, side: int, contract: AxisPairs, batch: AxisPairs) -> Shape:
    """The axes of the left (0) or right (1) operand that only it has."""
    return tuple(axis for axis in range(ndim) if axis not in contract[side] + batch[side])


def _infer_dot(
    a: TensorType, b: TensorType, *, contract: AxisPairs, batch: AxisPairs
) -> TensorType:
    require(a.dtype == b.dtype != BOOL, "the operands are not of one numeric type")
    for left, right in (contract, batch):
        require([a.shape[i] for i in left] == [b.shape[i] for i in right], "paired axes differ")
    left_shape = (a.shape[axis] for axis in batch[0] + free_axes(a.ndim, 0, contract, batch))
    right_shape = (b.shape[axis] for axis in free_axes(b.ndim, 1, contract, batch))
    return TensorType(widened(a.dtype), (*left_shape, *right_shape))


def _dot(a: Array, b: Array, *, contract: AxisPairs, batch: AxisPairs) -> Array:
    def matrices(x: Array, *groups: Shape) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose(sum(groups, ())).reshape(sizes).astype(widened(x.dtype), copy=False)

    left = matrices(a, batch[0], free_axes(a.ndim, 0, contract, batch), contract[0])
    right = matrices(b, batch[1], contract[1], free_axes(b.ndim, 1, contract, batch))
    types = TensorType(a.dtype, a.shape), TensorType(b.dtype, b.shape)
    return (left @ right).reshape(_infer_dot(*types, contract=contract, batch=batch).shape)


def _flops(
    result: TensorType, a: TensorType, b: TensorType, *, contract: AxisPairs, **_: object
) -> int:
    return 2 * result.size * math.prod(a.shape[axis] for axis in contract[0])


define("dot", _infer_dot, _dot, flops=_flops)


def dot(
    a: Value,
    b: Value,
    contract: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Value:
    """The result has the batch axes, then the free axes of `a`, then those of `b`.

    16-bit floats are multiplied as they are, and the result is their float32 sum.
    """
    return apply(
        "dot",
        a,
        b,
        contract=(tuple(contract[0]), tuple(contract[1])),
        batch=(tuple(batch[0]), tuple(batch[1])),
    )


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """The product over the last two axes of operands whose leading axes are equal."""
    leading = range(a.ndim - 2)
    contract = [a.ndim - 1 - transpose_a], [b.ndim - 2 + transpose_b]
    return dot(a, b, contract, (leading, leading))
