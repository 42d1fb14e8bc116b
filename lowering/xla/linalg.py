"""The factorizations as `jax.lax.linalg`, which calls LAPACK on a CPU."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...ir.ops import EXP_TERMS
from .primitives import LOWERINGS, lowers

LOWERINGS |= {
    "lu": lambda a: lax.linalg.lu(a)[:2],
    "row_order": lambda swaps, *, rows: lax.linalg.lu_pivots_to_permutation(swaps, rows),
    "reflector_product": lax.linalg.householder_product,
    "eigh": lambda a: lax.linalg.eigh(a, symmetrize_input=False)[::-1],
    "eig": lambda a: lax.linalg.eig(a, compute_left_eigenvectors=False),
    "svd": lambda a, *, complete: lax.linalg.svd(a, full_matrices=complete),
    "singular_values": lambda a: lax.linalg.svd(a, compute_uv=False),
    "triangular_solve": lambda a, b, *, lower, unit: lax.linalg.triangular_solve(
        a, b, left_side=True, lower=lower, unit_diagonal=unit
    ),
}


@lowers("reflectors")
def _reflectors(a: Array) -> tuple[Array, Array]:
    transposed, scales = jnp.linalg.qr(a, "raw")
    return transposed.mT, scales


@lowers("cholesky")
def _cholesky(a: Array) -> tuple[Array, Array]:
    """XLA reports only that a matrix failed, so bisection finds the first minor that does."""
    size = a.shape[-1]
    counter = jnp.arange(size)

    def factor(matrix: Array) -> tuple[Array, Array]:
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return lower, jnp.isnan(jnp.diagonal(lower, 0, -2, -1)).any(-1)

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        inside = jnp.maximum(counter[:, None], counter) < middle[..., None, None]
        failed = factor(jnp.where(inside, a, jnp.eye(size, dtype=a.dtype)))[1]
        return jnp.where(failed, good, middle), jnp.where(failed, middle, bad)

    lower, failed = factor(a)
    bad = failed.astype(jnp.int32) * size
    bounds = lax.while_loop(lambda b: (b[1] - b[0] > 1).any(), halve, (jnp.zeros_like(bad), bad))
    return jnp.tril(jnp.where(failed[..., None, None], jnp.nan, lower)), bounds[1]


@lowers("matrix_exp")
def _matrix_exp(a: Array) -> Array:
    norm = jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = jnp.where(jnp.isfinite(norm), jnp.maximum(jnp.ceil(jnp.log2(norm)), 0), 0)
    small = a * jnp.exp2(-halvings).astype(a.dtype)
    eye = jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)

    def add_term(done: Any, power: Array) -> Array:
        product = jnp.matmul(small, power, precision="highest")
        return eye + product / jnp.asarray(EXP_TERMS - done, a.dtype)

    def square(done: Any, power: Array) -> Array:
        squared = jnp.matmul(power, power, precision="highest")
        return jnp.where(done < halvings.astype(done.dtype), squared, power)

    power = lax.fori_loop(0, EXP_TERMS, add_term, eye)
    power = lax.fori_loop(0, halvings.max().astype(jnp.int32), square, power)
    return jnp.where(jnp.isfinite(norm), power, jnp.nan)
