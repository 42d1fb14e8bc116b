"""Constant folding."""

from __future__ import annotations

import numpy as np

from .. import ops, traits
from ..interpreter import kernel_for
from ..patterns import is_literal
from ..registry import OPS
from ..value import Value
from .rewrite import Rules

# A larger constant costs more to embed in the executable than to compute there.
MAX_FOLDED_ELEMENTS = 1 << 14

rules = Rules()
_PRIMITIVES = {name for name, op in OPS.items() if op.evaluate is not None}


def _array(value: Value) -> np.ndarray:
    return kernel_for(value)(*map(_array, value.operands))


@rules(*(_PRIMITIVES - traits.LITERAL - {"broadcast", "result"}))
def _fold(node: Value) -> Value | None:
    if node.parts or not all(map(is_literal, node.operands)):
        return None
    sizes = [value.size for value in (node, *node.operands)]
    if not all(isinstance(size, int) and size <= MAX_FOLDED_ELEMENTS for size in sizes):
        return None
    with np.errstate(all="ignore"):
        return ops.constant(_array(node), node.dtype)


@rules("constant")
def _repeated_element(node: Value) -> Value | None:
    data = node.attrs["data"]
    if data.ndim == 0 or data.size == 0 or data.tobytes() != data.flat[:1].tobytes() * data.size:
        return None
    return ops.broadcast(ops.constant(data.flat[:1].reshape(())), node.shape)


@rules(*(OPS.keys() - {"constant", "broadcast"}))
def _empty(node: Value) -> Value | None:
    return ops.full_like(node, 0) if not node.parts and 0 in node.shape else None
