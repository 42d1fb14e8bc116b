"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import BOOL, TensorType
from ...ir.value import Value
from ..scalars.numbers import Number
from .operands import Operand, as_value
from .table import aten, equivalent, rule


def _require_one_type(*operands: Value) -> None:
    if len(types := {operand.dtype.name for operand in operands}) > 1:
        raise RuntimeError(
            f"a matrix product needs one dtype, but got {' and '.join(sorted(types))}"
        )
    if types == {"bool"} and all(operand.size for operand in operands):
        raise NotImplementedError("a matrix product is not implemented for 'Bool'")


@rule(aten.mm.default, aten.bmm.default)
def matmul(out: TensorType, a: Value, b: Value) -> Value:
    _require_one_type(a, b)
    if a.dtype == BOOL and not (a.size and b.size):  # Eager allows bools only if empty.
        return ops.full_like(out, False)
    return ops.matmul(a, b)


@rule(aten.mv, aten.dot)
def times_vector(out: TensorType, a: Value, vector: Value) -> Value:
    _require_one_type(a, vector)
    return ops.dot(a, vector, ([a.ndim - 1], [0]))


@rule(aten.vdot)
def vdot(out: TensorType, a: Value, b: Value) -> Value:
    return times_vector(out, ops.conj(a), b)


def _added_to(
    multiply: Callable[[TensorType, Value, Value], Value],
    out: TensorType,
    x: Value,
    a: Value,
    b: Value,
    beta: Operand,
    alpha: Operand,
) -> Value:
    _require_one_type(x, a)
    product = multiply(out, a, b)
    product = product * as_value(alpha, product.dtype)
    # A factor of 0 ignores its term, even where that is NaN.
    if not isinstance(alpha, Number) and alpha == 0:
        product = ops.full_like(product, 0)
    if not isinstance(beta, Number) and beta == 0:
        return product
    return product + ops.cast(x, product.dtype) * as_value(beta, product.dtype)


rule(aten.addmm.default, aten.baddbmm.default)(partial(_added_to, matmul))
rule(aten.addmv)(partial(_added_to, times_vector))
rule(aten.addbmm)(partial(_added_to, lambda out, a, b: ops.dot(a, b, ([0, 2], [0, 1]))))


@rule(aten._int_mm)
def int8_matmul(out: TensorType, a: Value, b: Value) -> Value:
    return ops.matmul(ops.cast(a, out.dtype), ops.cast(b, out.dtype))


@equivalent(aten._trilinear)
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: list[int]) -> Tensor:
    """For `F.bilinear`. `axes` lists the axes that each operand lacks, and then the summed ones."""
    count = a.ndim + len(axes[0])
    left, middle, right, kept = (
        [axis for axis in range(count) if axis not in {i % count for i in missing}]
        for missing in axes[:4]
    )
    return torch.einsum(a, left, b, middle, c, right, kept).contiguous()


@equivalent(aten.addbmm_.default)
def add_products_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Unlike other in-place ops, it grows `x` to the result's shape."""
    result = aten.addbmm.default(x, *args, **kwargs)
    return (x if x.shape == result.shape else x.resize_(result.shape)).copy_(result)
