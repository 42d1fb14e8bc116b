"""From a graph to a program of Triton kernels and library calls."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from ...ir import cost
from ...ir.graph import Graph
from ...ir.ops.attention import ATTENTION_OPS
from ...ir.passes import after_pass, expand_composites, simplify
from ...ir.passes.attention_forms import simplify_attention
from ...ir.passes.merge_products import merge_sibling_products, merge_summed_products
from ...ir.passes.rewrite import Rules, merge_common_subexpressions, rewrite
from ...ir.value import Value
from ..fusion import kernels, planner
from ..fusion import rules as planner_rules
from ..fusion.kernels import Library, Place, Product, Space, Step
from . import attention, loops, rules
from .batches import Batcher
from .products import Products
from .program import Call, Choice, LibraryCall, Program, Settings, Strided, Work, shifted
from .scan import scan

_SCRATCH_ALIGNMENT = 256


def prepare(graph: Graph) -> Graph:
    graph = rewrite(simplify(graph), rules.views)
    graph = after_pass("simplify attention", simplify_attention(graph))
    graph = after_pass("expand", expand_composites(graph, rules.is_claimed, rules.rules))
    graph = after_pass("merge products", merge_summed_products(merge_sibling_products(graph)))
    own = Rules(planner_rules.rules, rules.rules)
    graph = after_pass("prepare for kernels", expand_composites(graph, rules.is_claimed, own))
    graph = merge_common_subexpressions(rules.widen_late(rules.store_early(graph)))
    return after_pass("store early", graph)


def lower(graph: Graph, settings: Settings) -> Program:
    graph, batcher = prepare(graph), Batcher()
    target = kernels.Target(
        is_library=functools.partial(rules.is_whole, deterministic=settings.deterministic),
        chunk=loops.partial_sum_length,
        inline_scalars=True,
        result_order=rules.result_order,
        batch=batcher.key,
        alignment=_SCRATCH_ALIGNMENT,
    )
    plan = planner.plan(graph, target)
    constants, workspace = list(plan.constants), Place(Space.SCRATCH, 0, plan.scratch_bytes)
    products = Products(settings, batcher, workspace)
    steps: list[Call | Choice] = []
    for batch in _batches(plan.steps, batcher):
        if isinstance(batch[0].kernel, Library):
            steps += _whole_op(batch[0], settings, workspace)
        elif isinstance(batch[0].kernel, Product):
            steps.append(products.lower(batch[0]))
        else:
            steps.append(batcher.call(batch, constants))
    return Program(steps, constants, plan.scratch_bytes, list(dict.fromkeys(_fallbacks(graph))))


def _fallbacks(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if rules.is_fallback(node):
            yield node.attrs.get("target") or f"{node.op} ({node.operands[0].dtype.name})"
        for inner in (x for x in node.attrs.values() if isinstance(x, Graph)):
            yield from _fallbacks(inner)


def _batches(steps: Sequence[Step], batcher: Batcher) -> Iterator[Sequence[Step]]:
    """The planner has put side by side the steps that can share a launch."""
    first = 0
    for number, step in enumerate(steps[1:], 1):
        key = batcher.key(step.kernel)
        is_free = max(step.after, default=-1) < first
        if key is None or not is_free or key != batcher.key(steps[first].kernel):
            yield steps[first:number]
            first = number
    if steps:
        yield steps[first:]


def _whole_op(step: Step, settings: Settings, workspace: Place) -> Sequence[Call]:
    kernel = step.kernel
    assert isinstance(kernel, Library)

    def strided(view: kernels.View) -> Strided:
        dtype = kernel.parameters[view.buffer].dtype
        return Strided(shifted(step.places[view.buffer], view.offset, dtype), dtype, *view[1:3])

    node, work = kernel.node, Work.of([step])._replace(flops=_flops(kernel.node))
    operands, results = (tuple(map(strided, side)) for side in (kernel.operands, kernel.results))
    if node.op in ATTENTION_OPS:
        return attention.calls(node, operands, results, work, settings, workspace)
    if node.op == "scan" and not rules.is_fallback(node):
        return [scan(node, operands[0], results[0], work)]
    return [LibraryCall(node, operands, results, work)]


def _flops(node: Value) -> int:
    if node.op == "library_conv":
        return cost.flops(Value(node.attrs["kind"], node.operands, node.attrs, node.type))
    return cost.flops(node)
