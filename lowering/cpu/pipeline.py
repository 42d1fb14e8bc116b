"""The passes that make a graph ready for the CPU's generator, and which graphs it covers."""

from __future__ import annotations

from ...ir import ops
from ...ir.graph import Graph
from ...ir.passes import after_pass, expand_composites
from ...ir.passes.attention_forms import simplify_attention
from ...ir.passes.merge_products import merge_sibling_products, merge_summed_products
from ...ir.passes.pipeline import CLEAN_UP
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.registry import OPS
from ...ir.types import FLOAT16, Shape, is_complex
from ...ir.value import Value
from ..fusion import rules as fusion_rules
from ..fusion.kernels import Plan, Target
from ..fusion.planner import plan
from ..fusion.storage import VIEWS
from . import complex_parts
from .emit import scans, sorting
from .emit.elementwise import SUPPORTED
from .islands import is_island, with_islands
from .machine import Machine
from .passes import attention, convolution, pooling
from .passes.short_axes import widen_short_axes

_COVERED = {*SUPPORTED, *VIEWS, "constant", "iota", "concat", "pad", "update_slice", "stored"}
_COVERED |= {"reduce", "dot", "gather", "scatter", "mosaic", "mix", "input", "result"}
_LONG_ROW, _ROW_CHUNK = 32768, 8192
_LONG_COLUMN, _COLUMN_CHUNK = 256, 128
# Each row of a wide array is a stream of its own, and a processor fetches only so many ahead.
_WIDE, _STREAMS = 512, 16
rules = Rules(fusion_rules.rules, pooling.rules, attention.rules, scans.rules, sorting.rules)


@rules("dot")
def _multiply_widely(node: Value) -> Value | None:
    a, b = (ops.cast(x, node.dtype) for x in node.operands)
    return None if a is node.operands[0] else ops.dot(a, b, **node.attrs)


def _lacks_kernel(node: Value) -> bool:
    """Of a node as it was captured."""
    is_rewritten = node.op in rules.by_op or OPS[node.op].expand is not None
    is_known = node.op in _COVERED or is_rewritten
    return not is_known or any(is_complex(x.dtype) for x in (node, *node.operands))


def prepare(graph: Graph) -> Graph:
    if any(node.op in ("real", "imag") for node in graph.nodes):
        graph = after_pass("complex parts", rewrite(graph, Rules(CLEAN_UP, complex_parts.rules)))
    if (divided := with_islands(graph, _lacks_kernel)) is not graph:
        graph = after_pass("islands for XLA", divided)
    if any(node.op.startswith("conv") for node in graph.nodes):
        graph = after_pass("convolutions as products", rewrite(graph, convolution.rules))
    graph = after_pass("simplify attention", simplify_attention(graph))
    graph = after_pass("expand composites", expand_composites(graph, attention.is_claimed, rules))
    graph = after_pass("merge products", merge_summed_products(merge_sibling_products(graph)))
    return after_pass("widen short axes", widen_short_axes(graph))


def _is_whole(node: Value) -> bool:
    """Whether it has a kernel of its own, into which nothing is fused."""
    return attention.is_claimed(node) or sorting.is_claimed(node) or node.op in ("scan", "island")


def uncovered(graph: Graph, machine: Machine) -> list[Value]:
    """The nodes of a prepared graph that there is no kernel for."""
    own = (node for node in graph.nodes if not is_island(node))
    return [
        node
        for node in (*own, *(root for root in graph.roots if root.op == "input"))
        if (node.op not in _COVERED and not _is_whole(node))
        or any(
            is_complex(x.dtype) or (x.dtype == FLOAT16 and not machine.has_half)
            for x in (node, *node.operands)
        )
        or (node.op == "nextafter" and node.dtype.itemsize == 2)
    ]


def _chunk(rows: int, length: int, is_contiguous: bool) -> int:
    """Partial sums give every thread work, keep columns in cache, and round less."""
    if is_contiguous:
        return length if length <= _LONG_ROW else _ROW_CHUNK
    if rows >= _WIDE and length >= _LONG_COLUMN // 2:
        return _STREAMS
    return length if length <= _LONG_COLUMN else max(_COLUMN_CHUNK, int(length**0.5))


def _result_order(node: Value, number: int) -> Shape | None:
    has_heads = attention.is_claimed(node) and node.parts[number].ndim == 4
    return attention.RESULT_ORDER if has_heads else None


def plan_for_cpu(graph: Graph) -> Plan:
    return plan(graph, Target(_is_whole, _chunk, result_order=_result_order))
