"""Factorizations of the matrices in the last two axes, in 32 or 64 bits, real or complex.

None of them fails. Where there is no answer, as for a matrix with a NaN, the result holds NaNs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..registry import define, require
from ..types import COMPLEX64, INT32, Array, DType, Shape, TensorType, real_dtype
from ..value import Value, apply, broadcast, results
from .creation import full_like, iota
from .elementwise import cast, eq
from .movement import positions

EXP_TERMS = 18
"""The Taylor terms that give exp to 64 bits for a matrix whose norm is at most 1."""


def _sizes(a: TensorType, square: bool = False) -> tuple[Shape, int, int]:
    require(a.ndim >= 2 and a.dtype.kind in "fc" and a.dtype.itemsize >= 4, "not such a matrix")
    require(not square or a.shape[-2] == a.shape[-1], "the matrix is not square")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def _per_diagonal(a: TensorType, dtype: DType, square: bool = False) -> TensorType:
    batch, rows, columns = _sizes(a, square)
    return TensorType(dtype, (*batch, min(rows, columns)))


def _infer_triangular_solve(a: TensorType, b: TensorType, **_: bool) -> TensorType:
    require(_sizes(a, True)[:2] == _sizes(b)[:2] and a.dtype == b.dtype, "the sides do not fit")
    return b


def _infer_reflector_product(packed: TensorType, scales: TensorType) -> TensorType:
    batch, rows, columns = _sizes(packed)
    fits = scales.shape[:-1] == batch and rows >= columns >= scales.shape[-1]
    require(fits and scales.dtype == packed.dtype, "the scales do not fit the reflectors")
    return packed


def _infer_svd(a: TensorType, *, complete: bool) -> list[TensorType]:
    batch, rows, columns = _sizes(a)
    left, right = (rows, columns) if complete else (min(rows, columns),) * 2
    return [
        TensorType(a.dtype, (*batch, rows, left)),
        _per_diagonal(a, real_dtype(a.dtype)),
        TensorType(a.dtype, (*batch, right, columns)),
    ]


def _infer_eig(a: TensorType) -> list[TensorType]:
    dtype = np.promote_types(a.dtype, COMPLEX64)
    return [_per_diagonal(a, dtype, True), TensorType(dtype, a.shape)]


def _infer_square(a: TensorType) -> TensorType:
    _sizes(a, True)
    return a


def _cholesky(a: Array) -> tuple[Array, Array]:
    factor, failed_at = np.tril(a), np.zeros(a.shape[:-2], INT32)
    for j in range(a.shape[-1]):
        known = factor[..., j:, :j] @ factor[..., j, :j, None].conj()
        column = factor[..., j:, j] - known[..., 0]
        pivot = column[..., 0].real
        failed_at[(failed_at == 0) & ~(pivot > 0)] = j + 1
        factor[..., j:, j] = column / np.sqrt(pivot)[..., None]
        factor[..., j, j] = np.sqrt(pivot)
    return np.tril(np.where(failed_at[..., None, None] > 0, np.nan, factor)), failed_at


def _triangular_solve(a: Array, b: Array, *, lower: bool, unit: bool) -> Array:
    x, size = np.array(b), a.shape[-1]
    for row in range(size)[:: 1 if lower else -1]:
        known = slice(0, row) if lower else slice(row + 1, size)
        x[..., row, :] -= (a[..., row, None, known] @ x[..., known, :])[..., 0, :]
        if not unit:
            x[..., row, :] /= a[..., row, row, None]
    return x


def _lu(a: Array) -> tuple[Array, Array]:
    packed, swaps = np.array(a), np.zeros((*a.shape[:-2], min(a.shape[-2:])), INT32)
    for at in np.ndindex(a.shape[:-2]):
        matrix = packed[at]
        for j in range(swaps.shape[-1]):
            column = matrix[j:, j]
            swaps[at][j] = row = j + int(np.argmax(np.abs(column.real) + np.abs(column.imag)))
            matrix[[j, row]] = matrix[[row, j]]
            if column[0] != 0:
                column[1:] /= column[0]
            matrix[j + 1 :, j + 1 :] -= np.outer(column[1:], matrix[j, j + 1 :])
    return packed, swaps


def _row_order(swaps: Array, *, rows: int) -> Array:
    order = np.array(np.broadcast_to(np.arange(rows, dtype=INT32), (*swaps.shape[:-1], rows)))
    for at in np.ndindex(swaps.shape[:-1]):
        for j, row in enumerate(np.clip(swaps[at], 0, rows - 1)):
            order[at][[j, row]] = order[at][[row, j]]
    return order


def _reflectors(a: Array) -> tuple[Array, Array]:
    transposed, scales = np.linalg.qr(a, "raw")
    return transposed.swapaxes(-1, -2), scales


def _reflector_product(packed: Array, scales: Array) -> Array:
    start = np.eye(*packed.shape[-2:], dtype=packed.dtype)
    vectors, product = np.tril(packed, -1) + start, np.broadcast_to(start, packed.shape)
    for j in reversed(range(scales.shape[-1])):
        vector = vectors[..., j, None]
        row = vector.conj().swapaxes(-1, -2) @ product
        product = product - scales[..., j, None, None] * vector * row
    return product


def _define_by_numpy(op: str, infer: Callable[..., Any], factor: Callable[..., Any]) -> None:
    """The op gives NaNs, where NumPy's routine would raise, for a matrix that is not finite."""

    def evaluate(a: Array, **attrs: Any) -> Any:
        finite = np.asarray(np.isfinite(a).all((-2, -1)))
        parts = factor(np.where(finite[..., None, None], a, 0), **attrs)
        types = infer(TensorType(a.dtype, a.shape), **attrs)

        def typed(part: Array, wanted: TensorType) -> Array:
            kept = finite.reshape(finite.shape + (1,) * (part.ndim - finite.ndim))
            return np.where(kept, part, np.nan).astype(wanted.dtype)

        return tuple(map(typed, parts, types)) if isinstance(types, list) else typed(parts, types)

    define(op, infer, evaluate)


def _matrix_exp(a: Array) -> Array:
    norm = np.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = np.where(np.isfinite(norm), np.maximum(np.ceil(np.log2(norm)), 0), 0)
    small, eye = a * np.exp2(-halvings), np.eye(a.shape[-1], dtype=a.dtype)
    power = eye
    for term in range(EXP_TERMS, 0, -1):
        power = eye + small @ power / term
    for done in range(int(halvings.max())):
        power = np.where(done < halvings, power @ power, power)
    return np.where(np.isfinite(norm), power, np.nan)


define("cholesky", lambda a: [a, TensorType(INT32, _sizes(a, True)[0])], _cholesky)
define("triangular_solve", _infer_triangular_solve, _triangular_solve)
define("lu", lambda a: [a, _per_diagonal(a, INT32)], _lu)
define("row_order", lambda swaps, *, rows: TensorType(INT32, (*swaps.shape[:-1], rows)), _row_order)
define("reflectors", lambda a: [a, _per_diagonal(a, a.dtype)], _reflectors)
define("reflector_product", _infer_reflector_product, _reflector_product)
_define_by_numpy("eigh", lambda a: [_per_diagonal(a, real_dtype(a.dtype), True), a], np.linalg.eigh)
_define_by_numpy("eig", _infer_eig, np.linalg.eig)
_define_by_numpy("svd", _infer_svd, lambda a, complete: np.linalg.svd(a, complete))
_define_by_numpy("singular_values", lambda a: _infer_svd(a, complete=False)[1], np.linalg.svdvals)
define("matrix_exp", _infer_square, _matrix_exp)


def identity(shape: Shape, dtype: DType) -> Value:
    """Ones on the diagonal of the last two axes."""
    return broadcast(cast(eq(positions(shape[-2:], 0), positions(shape[-2:], 1)), dtype), shape)


def _factors(op: str, a: Value, **attrs: Any) -> tuple[Value, ...]:
    """The op's results. Those of an empty matrix are identities and zeros, and need no kernel."""
    whole = apply(op, a, **attrs)
    if a.size:
        return results(whole) or (whole,)
    return tuple(
        identity(part.shape, part.dtype) if part.ndim == a.ndim else full_like(part, 0)
        for part in whole.parts or [whole.type]
    )


def cholesky(a: Value) -> tuple[Value, ...]:
    """From the lower triangle: the lower factor, and 0 or the first minor that is not positive."""
    return _factors("cholesky", a)


def triangular_solve(a: Value, b: Value, lower: bool, unit: bool = False) -> Value:
    """The x of `a @ x = b`. Reads one triangle of `a`, and with `unit` not even its diagonal."""
    return apply("triangular_solve", a, b, lower=lower, unit=unit) if b.size else b


def lu(a: Value) -> tuple[Value, ...]:
    """L below U in one matrix, and the row that each row was swapped with, as LAPACK's getrf."""
    return _factors("lu", a)


def row_order(swaps: Value, rows: int) -> Value:
    """Which row ends up in each place after `swaps`."""
    if not swaps.size:
        return broadcast(cast(iota(rows), INT32), (*swaps.shape[:-1], rows))
    return apply("row_order", swaps, rows=rows)


def reflectors(a: Value) -> tuple[Value, ...]:
    """Householder vectors below R in one matrix, and their scales, as LAPACK's geqrf."""
    return _factors("reflectors", a)


def reflector_product(packed: Value, scales: Value) -> Value:
    """The first columns of Q, as many as `packed` has."""
    if not scales.size:
        return identity(packed.shape, packed.dtype)
    return apply("reflector_product", packed, scales)


def eigh(a: Value) -> tuple[Value, ...]:
    """From the lower triangle: the ascending eigenvalues, and their vectors as columns."""
    return _factors("eigh", a)


def eig(a: Value) -> tuple[Value, ...]:
    """Complex eigenvalues in no set order, and their unit vectors as columns."""
    return _factors("eig", a)


def svd(a: Value, complete: bool = False) -> tuple[Value, ...]:
    """U, the descending singular values, and the adjoint of V."""
    return _factors("svd", a, complete=complete)


def singular_values(a: Value) -> Value:
    return _factors("singular_values", a)[0]


def matrix_exp(a: Value) -> Value:
    return _factors("matrix_exp", a)[0]
