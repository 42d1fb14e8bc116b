"""Which attention nodes get a kernel of their own. The others expand into products."""

from __future__ import annotations

from ....ir import ops
from ....ir.ops.attention import operand_names
from ....ir.passes.rewrite import Rules
from ....ir.types import FLOAT32, widened
from ....ir.value import Value, apply

# Queries lie along the vectors, so fewer would leave most lanes empty.
_MIN_QUERIES = 12
rules = Rules()


def is_claimed(node: Value) -> bool:
    if node.op not in ("attention", "attention_grad"):
        return False
    query = node.operands[operand_names(node).index("query")]
    is_float32 = widened(query.dtype) == FLOAT32
    return is_float32 and query.shape[2] >= _MIN_QUERIES and all(x.size for x in node.operands)


@rules("result")
def _in_float32(node: Value) -> Value | None:
    (whole,) = node.operands
    if not is_claimed(whole) or all(x.dtype == FLOAT32 for x in whole.operands):
        return None
    wide = apply(whole.op, *(ops.cast(x, FLOAT32) for x in whole.operands), **whole.attrs)
    return ops.cast(ops.results(wide)[node.attrs["index"]], node.dtype)
