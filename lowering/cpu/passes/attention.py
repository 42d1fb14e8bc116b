"""Which attention nodes get a kernel of their own. The others expand into products."""

from __future__ import annotations

from ....ir import ops, traits
from ....ir.ops.attention import operand_names
from ....ir.passes.rewrite import Rules
from ....ir.types import BFLOAT16, FLOAT32, is_float, widened
from ....ir.value import Value, apply

# Queries lie along the vectors, so fewer would leave most lanes empty.
_MIN_QUERIES = 12
# With more queries or fewer keys, products are faster than one pass over the keys for each query.
_MAX_DECODED, _MIN_KEYS_DECODED = 4, 32
_WIDEST_VECTOR, _WIDEST_HEAD = 16, 256
rules = Rules()


def is_claimed(node: Value) -> bool:
    if node.op not in traits.ATTENTION:
        return False
    query = node.operands[operand_names(node).index("query")]
    has_kernel = query.shape[2] >= _MIN_QUERIES or is_decoding(node)
    return widened(query.dtype) == FLOAT32 and has_kernel and all(x.size for x in node.operands)


def is_decoding(node: Value) -> bool:
    """Whether it suits the kernel for a few queries."""
    if node.op != "attention":
        return False
    query, key, value = (x.shape for x in node.operands[:3])
    fits = all(x % _WIDEST_VECTOR == 0 and x <= _WIDEST_HEAD for x in (key[3], value[3]))
    return fits and query[2] <= _MAX_DECODED and key[2] >= _MIN_KEYS_DECODED


@rules("result")
def _in_float32(node: Value) -> Value | None:
    (whole,) = node.operands
    if not is_claimed(whole):
        return None
    as_stored = (1, 2) if is_decoding(whole) else ()  # A cache is widened as it is read.
    operands = tuple(
        ops.cast(x, FLOAT32) if is_float(x.dtype) and i not in as_stored else x
        for i, x in enumerate(whole.operands)
    )
    if operands == whole.operands:
        return None
    is_narrow = whole.operands[operand_names(whole).index("query")].dtype == BFLOAT16
    wide = apply(whole.op, *operands, **whole.attrs, **{"was_bfloat16": True} if is_narrow else {})
    return ops.cast(ops.results(wide)[node.attrs["index"]], node.dtype)
