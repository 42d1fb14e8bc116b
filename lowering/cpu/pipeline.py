"""Describes the CPU to the shared pipeline: its own passes, and which ops it has kernels for."""

from __future__ import annotations

import functools

from ...ir import ops, traits
from ...ir.graph import Graph
from ...ir.passes.partition import Executor, has_foreign_op, partition
from ...ir.passes.pipeline import CLEAN_UP
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.registry import OPS
from ...ir.types import FLOAT16, DType, is_complex
from ...ir.value import Value
from ..fusion import complex_numbers
from ..fusion import rules as shared
from ..fusion.kernels import Plan, Target
from ..fusion.nested_graphs import Bodies
from ..fusion.passes import complex_functions, convolution, pairs, pooling, small_images
from ..fusion.pipeline import Pipeline
from ..fusion.planner import plan
from ..fusion.planning.building import is_planned
from .emit import scans, sorting
from .emit.elementwise import SUPPORTED
from .fourier.cropping import lower_transforms
from .passes import attention, winograd
from .passes.loop_weights import pack_loop_weights
from .passes.short_axes import widen_short_axes

_LONG_ROW, _ROW_CHUNK = 32768, 8192
_LONG_COLUMN, _COLUMN_CHUNK, _MAX_COLUMN_CHUNK = 256, 128, 1024
# Each row of a wide array is a stream of its own, and a processor fetches only so many ahead.
_WIDE, _STREAMS = 512, 16
_STOPS_SHORT = "reduce", "scatter", "dot", *traits.ATTENTION
_CONVOLUTIONS = Rules(small_images.rules, winograd.rules, convolution.rules)
_COMPLEX = Rules(complex_numbers.rules, complex_functions.rules)
rules = Rules(_COMPLEX, pooling.rules, attention.rules, scans.rules, sorting.rules)


@rules("dot")
def _multiply_widely(node: Value) -> Value | None:
    a, b = (ops.cast(x, node.dtype) for x in node.operands)
    return None if a is node.operands[0] else ops.dot(a, b, **node.attrs)


def _is_claimed(node: Value) -> bool:
    return node.op == "loop" or attention.is_claimed(node)


def _is_library(node: Value) -> bool:
    """Whether it has a kernel of its own, into which nothing is fused."""
    is_along_lines = node.op in ("scan", "fourier_lines")
    return attention.is_claimed(node) or sorting.is_claimed(node) or is_along_lines


def _is_complex(node: Value) -> bool:
    return any(is_complex(x.dtype) for x in (node, *node.operands))


def _has_kernel(node: Value) -> bool:
    if _is_complex(node) and complex_numbers.lacks_real_form(node):
        return False
    if node.op in traits.ELEMENTWISE and not _is_complex(node):
        return node.op in SUPPORTED and not (node.op == "nextafter" and node.dtype.itemsize == 2)
    return node.op in traits.ELEMENTWISE or is_planned(node) or _is_library(node)


def _will_be_rewritten(node: Value) -> bool:
    has_rule = any(node.op in x.by_op for x in (rules, shared.rules))
    return (OPS[node.op].expand is not None or has_rule) and not _is_complex(node)


def _split_complex_numbers(graph: Graph) -> Graph:
    if not any(map(_is_complex, graph.nodes)):
        return graph
    return lower_transforms(rewrite(pairs.separate_pairs(graph), Rules(CLEAN_UP, _COMPLEX)))


def _convolutions_as_products(graph: Graph) -> Graph:
    has_convolution = any(node.op in traits.CONVOLUTION for node in graph.nodes)
    return rewrite(graph, _CONVOLUTIONS) if has_convolution else graph


def prepare(graph: Graph, has_half: bool = True) -> Graph:
    """`has_half` is whether the processor converts float16. If not, XLA gets the ops on it."""

    def has_type(dtype: DType) -> bool:
        return has_half or dtype != FLOAT16

    bodies = Bodies(lambda body: prepare(body, has_half), pack_loop_weights)

    def executor_for(node: Value, is_final: bool = True) -> Executor | None:
        if has_foreign_op(node):
            return Executor.PYTORCH
        if node.op in traits.CONTROL_FLOW:
            is_known = bodies.have_kernels(node)
        else:
            is_known = _has_kernel(node) or (not is_final and _will_be_rewritten(node))
        has_types = all(has_type(x.dtype) for x in (node, *node.operands))
        return None if is_known and has_types else Executor.XLA

    as_captured = functools.partial(executor_for, is_final=False)
    first_passes = {
        "complex parts": _split_complex_numbers,
        # XLA takes its share first, since it cannot read the ops that later passes build.
        "partition as captured": lambda x: partition(x, as_captured, has_type),
        "convolutions as products": _convolutions_as_products,
    }
    last_passes = {"prepare bodies": bodies.put_in_place, "widen short axes": widen_short_axes}
    pipeline = Pipeline(executor_for, _is_claimed, rules, first_passes, last_passes, has_type)
    return pipeline.prepare(graph)


def _chunk(rows: int, length: int, is_contiguous: bool) -> int:
    """Partial sums give every thread work, keep columns in cache, and round less."""
    if is_contiguous:
        return length if length <= _LONG_ROW else _ROW_CHUNK
    if rows >= _WIDE and length >= _LONG_COLUMN // 2:
        return _STREAMS
    if length <= _LONG_COLUMN:
        return length
    return min(max(_COLUMN_CHUNK, int(length**0.5)), _MAX_COLUMN_CHUNK)


def plan_for_cpu(graph: Graph) -> Plan:
    return plan(graph, Target(_is_library, _chunk, stops_short=_STOPS_SHORT))
