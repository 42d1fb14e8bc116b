"""The IR's factorizations on PyTorch's kernels. Where those would raise, the IR gives NaNs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg

from ....ir.interpreter import Kernel


def _total(factor: Callable[..., Any]) -> Kernel:
    def kernel(a: Tensor, **attrs: Any) -> Any:
        finite = a.isfinite().all((-2, -1))

        def masked(part: Tensor) -> Tensor:
            kept = finite.reshape(finite.shape + (1,) * (part.ndim - finite.ndim))
            return part.where(kept, torch.nan)

        parts = factor(a.where(finite[..., None, None], 0).contiguous(), **attrs)
        return masked(parts) if isinstance(parts, Tensor) else list(map(masked, parts))

    return kernel


def _cholesky(a: Tensor) -> list[Tensor]:
    factor, failed_at = linalg.cholesky_ex(a)
    return [factor.where(failed_at[..., None, None] == 0, torch.nan).tril(), failed_at]


def _triangular_solve(a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Tensor:
    return linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit).resolve_conj()


def _lu(a: Tensor) -> list[Tensor]:
    packed, pivots, _ = linalg.lu_factor_ex(a)
    return [packed, pivots - 1]


def _row_order(swaps: Tensor, *, rows: int) -> Tensor:
    order = torch.arange(rows, dtype=torch.int32, device="cpu").repeat(*swaps.shape[:-1], 1)
    for j, other in enumerate(swaps.clamp(0, rows - 1).long().split(1, -1)):
        pair = torch.cat([torch.full_like(other, j), other], -1)
        order = order.scatter(-1, pair, order.gather(-1, pair.flip(-1)))
    return order


LINALG_KERNELS: dict[str, Kernel] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "row_order": _row_order,
    "reflectors": torch.geqrf,
    "reflector_product": linalg.householder_product,
    "eigh": _total(linalg.eigh),
    "eig": _total(linalg.eig),
    "svd": _total(lambda a, complete: linalg.svd(a, complete)),
    "singular_values": _total(linalg.svdvals),
    "matrix_exp": _total(linalg.matrix_exp),
}
