"""QR, eigenvalues and singular values, and the functions of a matrix that come from them.

Eigenvectors and singular vectors are unique only up to a sign or phase, which may not be eager's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import ops
from ...ir.types import FLOAT64, INT64, TensorType, is_complex, real_dtype, widened
from ...ir.value import Value
from .matrices import adjoint, batched_alike, factorable, scaled_columns, triangle
from .operands import require_at_run_time
from .table import aten, rule, self_typed


def _columns_of_q(packed: Value, scales: Value, count: int) -> Value:
    padded = ops.pad_axis(factorable(packed), -1, 0, count - packed.shape[-1])
    return ops.reflector_product(padded, scales)


@self_typed(aten.geqrf.default)
def reflectors(a: Value) -> tuple[Value, ...]:
    return ops.reflectors(factorable(a))


@rule(aten.linalg_householder_product)
def householder_product(out: TensorType, packed: Value, scales: Value) -> Value:
    return _columns_of_q(packed, scales, packed.shape[-1])


@rule(aten.ormqr)
def times_q(
    out: TensorType, packed: Value, scales: Value, other: Value, left: bool, of_adjoint: bool
) -> Value:
    q = _columns_of_q(packed, scales, packed.shape[-2])
    q = adjoint(q) if of_adjoint else q
    return ops.matmul(q, other) if left else ops.matmul(other, q)


@rule(aten.linalg_qr)
def qr(out: list[TensorType], a: Value, mode: str) -> tuple[Value, Value]:
    packed, scales = ops.reflectors(factorable(a))
    q = ops.full_like(out[0], 0) if mode == "r" else _columns_of_q(packed, scales, out[0].shape[-1])
    return q, triangle(ops.narrow(packed, -2, 0, out[1].shape[-2]), lower=False)


def _finite(a: Value, name: str) -> Value:
    require_at_run_time(ops.eq(factorable(a) - a, 0), f"{name}: the input has non-finite values")
    return a


def _eigh(a: Value, name: str) -> tuple[Value, ...]:
    return ops.eigh(_finite(triangle(a, lower=True), name))


@rule(aten._linalg_eigh)
def eigh(out: list[TensorType], a: Value, side: str, wants_vectors: bool) -> tuple[Value, Value]:
    values, vectors = _eigh(a if side.upper() == "L" else adjoint(a), "linalg.eigh")
    return values, vectors if wants_vectors else ops.full_like(out[1], 0)


@self_typed(aten.linalg_eig.default)
def eig(a: Value) -> tuple[Value, ...]:
    if factorable(a).shape[-2] != a.shape[-1]:
        raise RuntimeError(f"linalg.eig needs square matrices, but got {a.shape}")
    return ops.eig(_finite(a, "linalg.eig"))


@self_typed(aten._linalg_eigvals.default)
def eigenvalues(a: Value) -> Value:
    return eig(a)[0]


@rule(aten._linalg_svd)
def svd(out: list[TensorType], a: Value, complete: bool, wants_vectors: bool, *_: Any) -> Any:
    a = _finite(a, "linalg.svd")
    if wants_vectors:
        return ops.svd(a, complete)
    return ops.full_like(out[0], 0), ops.singular_values(a), ops.full_like(out[2], 0)


def _largest(values: Value) -> Value:
    return ops.reduce("max", ops.absolute(values), [-1], keep=True)


def _epsilon(a: Value) -> float:
    return float(np.finfo(real_dtype(a.dtype)).eps) * max(a.shape[-2:])


@self_typed(aten.linalg_pinv.atol_rtol_tensor)
def pseudo_inverse(a: Value, atol: Value | None, rtol: Value | None, hermitian: bool) -> Value:
    if any(x is not None and is_complex(x.dtype) for x in (atol, rtol)):
        raise RuntimeError("linalg.pinv: atol and rtol must be real")
    if hermitian:
        values, left = _eigh(factorable(a), "linalg.pinv")
        right = left
    else:
        left, values, right = ops.svd(_finite(a, "linalg.pinv"))
        right = adjoint(right)
    atol = ops.constant(0, FLOAT64) if atol is None else ops.cast(atol, FLOAT64)
    if rtol is None:
        rtol = ops.select(atol > 0, 0, ops.constant(_epsilon(a), FLOAT64))
    absolute, relative = (ops.unsqueeze(ops.cast(x, FLOAT64), -1) for x in (atol, rtol))
    limit = ops.maximum(absolute, relative * ops.cast(_largest(values), FLOAT64))
    inverted = ops.select(ops.cast(ops.absolute(values), FLOAT64) > limit, 1 / values, 0)
    return ops.matmul(*batched_alike(scaled_columns(right, inverted), adjoint(left)))


@self_typed(aten.linalg_lstsq.default)
def least_squares(a: Value, b: Value, rcond: float | None, driver: str | None) -> tuple[Value, ...]:
    """All drivers give the solution of least norm. They differ in what else they report."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"linalg.lstsq has no driver {driver!r}")
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = ops.unsqueeze(b, -1) if is_vector else b
    if a.ndim - b.ndim not in (0, 1) or columns.shape[-2:-1] != factorable(a).shape[-2:-1]:
        raise RuntimeError(f"linalg.lstsq: the shapes {a.shape} and {b.shape} do not fit")
    left, values, right = ops.svd(_finite(a, "linalg.lstsq"))
    if rcond is None or rcond < 0:
        rcond = _epsilon(a) / (1 if rcond is None else max(*a.shape[-2:], 1))
    kept = values > (0 if driver == "gels" else rcond) * _largest(values)
    has_residuals = a.shape[-2] > a.shape[-1] and driver != "gelsy"
    if driver == "gels" or has_residuals:
        # Eager's other drivers would then leave out the residuals, which changes a shape.
        remedy = "linalg.lstsq: use driver='gelsy' for a matrix of low rank"
        require_at_run_time(kept, remedy, is_limit=True)
    projected = ops.matmul(*batched_alike(adjoint(left), columns))
    inverse = scaled_columns(adjoint(right), ops.select(kept, 1 / values, 0))
    x = ops.matmul(*batched_alike(inverse, projected))
    batch, nothing = x.shape[:-2], ops.full((0,), 0, values.dtype)
    error = ops.absolute(ops.matmul(*batched_alike(a, x)) - columns)
    rank = ops.broadcast(ops.reduce_sum(ops.cast(kept, INT64), [-1]), batch)
    return (
        ops.reshape(x, x.shape[:-1]) if is_vector else x,
        ops.reduce_sum(error * error, [-2]) if has_residuals else nothing,
        ops.cast(nothing, INT64) if driver == "gels" else rank,
        ops.broadcast(values, batch + values.shape[-1:])
        if driver in ("gelsd", "gelss")
        else nothing,
    )


@rule(aten.linalg_matrix_exp)
def matrix_exp(out: TensorType, a: Value) -> Value:
    # Each squaring doubles the relative error, which 64 bits leave room for.
    return ops.matrix_exp(ops.cast(a, np.promote_types(widened(a.dtype), FLOAT64)))


def matrix_sqrt(out: TensorType, a: Value) -> Value:
    values, vectors = _eigh(factorable(a), "linalg.matrix_sqrth")
    return ops.matmul(scaled_columns(vectors, ops.sqrt(ops.maximum(values, 0))), adjoint(vectors))


def polar(out: list[TensorType], a: Value) -> tuple[Value, Value]:
    left, values, right = ops.svd(_finite(a, "linalg.polar"))
    stretch = ops.matmul(scaled_columns(adjoint(right), values), right)
    return ops.matmul(left, right), (stretch + adjoint(stretch)) / 2


for _name, _build in (("linalg_matrix_sqrth", matrix_sqrt), ("linalg_polar", polar)):
    if hasattr(aten, _name):  # Older releases of torch lack them.
        rule(getattr(aten, _name))(_build)
