"""Describes the CPU to the shared pipeline: its own passes, and which ops it has kernels for."""

from __future__ import annotations

import dataclasses
import functools

from ...ir import traits
from ...ir.graph import Graph, Role
from ...ir.passes.partition import Executor, has_foreign_op, partition
from ...ir.passes.pipeline import CLEAN_UP
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.passes.substitute import use_counts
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
from .frozen.jobs import freeze
from .machine import PLAIN, Machine
from .passes import attention, winograd
from .passes.loop_weights import pack_loop_weights
from .passes.operands import Operands
from .passes.short_axes import widen_short_axes

_LONG_ROW, _ROW_CHUNK = 32768, 8192
_LONG_COLUMN, _COLUMN_CHUNK, _MAX_COLUMN_CHUNK = 256, 128, 1024
# Each row of a wide array is a stream of its own, and a processor fetches only so many ahead.
_WIDE, _STREAMS = 512, 16
_STOPS_SHORT = "reduce", "scatter", "dot", *traits.ATTENTION
_CONVOLUTIONS = Rules(small_images.rules, winograd.rules, convolution.rules)
_COMPLEX = Rules(complex_numbers.rules, complex_functions.rules)
rules = Rules(_COMPLEX, pooling.rules, attention.rules, scans.rules, sorting.rules)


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


def _operands(graph: Graph, machine: Machine, spare: float | None) -> Operands:
    weights = {x for x in graph.inputs_of(Role.STATE) if not is_complex(x.dtype)}
    if spare is None:
        return Operands(machine, weights)
    uses = use_counts(graph)  # A weight with a second use stays, so its panels are a second copy.
    packed = {x for x in weights - graph.updates.keys() if uses[x] == 1 or spare >= 1}
    return Operands(machine, weights, packed)


def prepare(graph: Graph, machine: Machine = PLAIN, spare: float | None = None) -> Graph:
    """`spare` is as in `plan_for_cpu`."""

    def has_type(dtype: DType) -> bool:
        return machine.has_half or dtype != FLOAT16

    bodies = Bodies(lambda body: prepare(body, machine), pack_loop_weights)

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
    operands = _operands(graph, machine, spare)
    passes = Rules(rules, operands.rules()), first_passes, last_passes
    return Pipeline(executor_for, _is_claimed, *passes, has_type, operands.is_tiled).prepare(graph)


def _chunk(rows: int, length: int, is_contiguous: bool) -> int:
    """Partial sums give every thread work, keep columns in cache, and round less."""
    if is_contiguous:
        return length if length <= _LONG_ROW else _ROW_CHUNK
    if rows >= _WIDE and length >= _LONG_COLUMN // 2:
        return _STREAMS
    if length <= _LONG_COLUMN:
        return length
    return min(max(_COLUMN_CHUNK, int(length**0.5)), _MAX_COLUMN_CHUNK)


def plan_for_cpu(graph: Graph, machine: Machine = PLAIN, spare: float | None = None) -> Plan:
    """With `spare`, unwritten state is frozen, and that many times its bytes may be kept too."""
    in_products = _operands(graph, machine, None).computed_in
    target = Target(_is_library, _chunk, stops_short=_STOPS_SHORT, computed_in=in_products)
    if spare is None:
        return plan(graph, target)
    frozen = set(graph.inputs_of(Role.STATE)) - graph.updates.keys()
    return freeze(plan(graph, dataclasses.replace(target, frozen=frozen)), graph, machine, spare)
