"""Cholesky and LU factors, and the solutions, inverses and determinants that come from them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from ..tensors.memory import current_memory
from .matrices import adjoint, batched_alike, factorable, first_zero_pivot, transposed, triangle
from .operands import require_at_run_time
from .table import aten, equivalent, rule


def _status(info: Value, name: str, checked: bool = True) -> Value:
    """Returns LAPACK's `info`. If `checked`, the call raises unless it reports success."""
    if checked:
        problem = "is not positive-definite" if "cholesky" in name else "is singular"
        require_at_run_time(ops.eq(info, 0), f"{name}: the input matrix {problem}")
    return info


@equivalent(aten._linalg_check_errors)
def check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    _status(current_memory().read(info), name)


def _solve(a: Value, b: Value, lower: bool, unit: bool = False) -> Value:
    return ops.triangular_solve(*batched_alike(a, b), lower, unit)


@rule(aten.linalg_solve_triangular)
def solve_triangular(
    out: TensorType, a: Value, b: Value, upper: bool, left: bool, unit: bool
) -> Value:
    a, b = ops.cast(a, out.dtype), ops.cast(b, out.dtype)
    if left:
        return _solve(a, b, not upper, unit)
    return transposed(_solve(transposed(a), transposed(b), upper, unit))


@rule(aten.triangular_solve.default)
def triangular_solve(
    out: list[TensorType], b: Value, a: Value, upper: bool, transpose: bool, unit: bool
) -> tuple[Value, Value]:
    return _solve(transposed(a) if transpose else a, b, upper == transpose, unit), a


@rule(aten.linalg_cholesky_ex)
def cholesky(out: list[TensorType], a: Value, upper: bool, checked: bool) -> tuple[Value, Value]:
    lower, info = ops.cholesky(adjoint(factorable(a)) if upper else factorable(a))
    return adjoint(lower) if upper else lower, _status(info, "linalg.cholesky_ex", checked)


@rule(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(out: TensorType, b: Value, factor: Value, upper: bool) -> Value:
    lower = adjoint(factor) if upper else factor
    return _solve(adjoint(lower), _solve(lower, b, True), False)


@rule(aten.cholesky_inverse)
def cholesky_inverse(out: TensorType, factor: Value, upper: bool) -> Value:
    _status(first_zero_pivot(factor), "cholesky_inverse")
    return cholesky_solve(out, ops.identity(factor.shape, factor.dtype), factor, upper)


@rule(aten.linalg_lu_factor_ex)
def lu_factor(out: list[TensorType], a: Value, pivot: bool, checked: bool) -> Any:
    if not pivot:
        return NotImplemented
    packed, swaps = ops.lu(factorable(a))
    return packed, swaps + 1, _status(first_zero_pivot(packed), "linalg.lu_factor_ex", checked)


def _row_order(pivots: Value, rows: int) -> Value:
    valid = (pivots >= 1) & (pivots <= rows)
    require_at_run_time(valid, "the pivots of an LU factorization must be from 1 to its row count")
    return ops.cast(ops.row_order(pivots - 1, rows), INT64)


def _permutation(order: Value) -> Value:
    return ops.eq(ops.unsqueeze(ops.iota(order.shape[-1]), 1), ops.unsqueeze(order, -2))


def _triangles(packed: Value) -> tuple[Value, Value]:
    rank = min(packed.shape[-2:])
    lower = triangle(ops.narrow(packed, -1, 0, rank), lower=True, strict=True)
    upper = triangle(ops.narrow(packed, -2, 0, rank), lower=False)
    return lower + ops.identity(lower.shape, lower.dtype), upper


@rule(aten.linalg_lu)
def lu(out: list[TensorType], a: Value, pivot: bool) -> Any:
    if not pivot:
        return NotImplemented
    packed, swaps = ops.lu(factorable(a))
    return _permutation(ops.cast(ops.row_order(swaps, a.shape[-2]), INT64)), *_triangles(packed)


@rule(aten.lu_unpack)
def lu_unpack(
    out: list[TensorType], packed: Value, pivots: Value, wants_data: bool, wants_pivots: bool
) -> list[Value]:
    parts = [ops.full_like(described, 0) for described in out]
    if wants_pivots:
        parts[0] = _permutation(_row_order(pivots, packed.shape[-2]))
    if wants_data:
        parts[1:] = _triangles(packed)
    return parts


def _lu_solve(packed: Value, order: Value, b: Value, left: bool, of_adjoint: bool) -> Value:
    if not left:
        return adjoint(_lu_solve(packed, order, adjoint(b), True, not of_adjoint))
    packed, b = batched_alike(packed, b)
    order = ops.cast(order, INT64)
    if of_adjoint:
        x = _solve(adjoint(packed), _solve(adjoint(packed), b, True), False, unit=True)
        return _rows_in_order(x, ops.argsort(order, -1))
    return _solve(packed, _solve(packed, _rows_in_order(b, order), True, unit=True), False)


def _rows_in_order(x: Value, order: Value) -> Value:
    return ops.take_along(x, ops.broadcast(ops.unsqueeze(order, -1), x.shape), -2)


@rule(aten.linalg_lu_solve)
def lu_solve(
    out: TensorType, packed: Value, pivots: Value, b: Value, left: bool, of_adjoint: bool
) -> Value:
    return _lu_solve(packed, _row_order(pivots, packed.shape[-2]), b, left, of_adjoint)


@rule(aten._linalg_solve_ex)
def solve(out: list[TensorType], a: Value, b: Value, left: bool, checked: bool) -> list[Value]:
    packed, swaps = ops.lu(factorable(a))
    columns = ops.unsqueeze(b, -1) if b.ndim == 1 or b.shape == a.shape[:-1] else b
    x = _lu_solve(packed, ops.row_order(swaps, a.shape[-2]), columns, left, False)
    info = _status(first_zero_pivot(packed), "linalg.solve_ex", checked)
    return [ops.reshape(x, out[0].shape), packed, swaps + 1, info]


@rule(aten.linalg_inv_ex)
def inverse(out: list[TensorType], a: Value, checked: bool) -> tuple[Value, Value]:
    packed, swaps = ops.lu(factorable(a))
    order, eye = ops.row_order(swaps, a.shape[-2]), ops.identity(a.shape, a.dtype)
    info = _status(first_zero_pivot(packed), "linalg.inv_ex", checked)
    return _lu_solve(packed, order, eye, True, False), info


def _determinant_factors(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The LU factors, their pivots, and the sign that the pivots give."""
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise RuntimeError(f"a determinant needs square matrices, but got {tuple(a.shape)}")
    # Autograd's formulas expect the factors of the transpose for a real, contiguous matrix.
    packed, pivots, _ = aten.linalg_lu_factor_ex(
        a.mT if a.is_contiguous() and not a.is_complex() else a
    )
    swaps = (pivots != aten.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    return packed, pivots, 1 - 2 * (swaps % 2)


@equivalent(aten._linalg_det.default)
def det(a: Tensor) -> tuple[Tensor, ...]:
    packed, pivots, sign = _determinant_factors(a)
    return packed.diagonal(0, -2, -1).prod(-1) * sign, packed, pivots


@equivalent(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    packed, pivots, sign = _determinant_factors(a)
    factors = packed.diagonal(0, -2, -1)
    return factors.sgn().prod(-1) * sign, factors.abs().log().sum(-1), packed, pivots
