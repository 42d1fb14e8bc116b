"""An identity that XLA does not rewrite or fuse across. Its results wait for all operands."""

from __future__ import annotations

from jax import lax

from ...ir.registry import define
from ...ir.value import Value, apply, results
from .primitives import LOWERINGS

define("barrier", lambda *operands: list(operands), lambda *operands: operands)
LOWERINGS["barrier"] = lambda *operands: lax.optimization_barrier(operands)


def barrier(*values: Value) -> tuple[Value, ...]:
    return results(apply("barrier", *values))
