"""From a graph to a program of Triton kernels and library calls."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from ...ir import traits
from ...ir.graph import Graph
from ...ir.passes import simplify
from ...ir.passes.rewrite import merge_common_subexpressions, rewrite
from ...ir.patterns import inner_graphs
from ..fusion import kernels, planner
from ..fusion.kernels import HostCall, Library, Place, Product, Space, Step
from ..fusion.pipeline import Pipeline
from . import attention, loops, rules
from .batches import Batcher
from .products import Products
from .program import Call, Choice, LibraryCall, Program, Settings
from .scan import scan

_SCRATCH_ALIGNMENT = 256


def _choose_what_to_store(graph: Graph) -> Graph:
    return merge_common_subexpressions(rules.widen_late(rules.store_early(graph)))


def lower(graph: Graph, settings: Settings) -> Program:
    pipeline = Pipeline(
        executor_for=functools.partial(rules.executor_for, deterministic=settings.deterministic),
        is_claimed=rules.is_claimed,
        rules=rules.rules,
        first_passes={"cancel transposes": lambda x: rewrite(simplify(x), rules.views)},
        last_passes={"store early": _choose_what_to_store},
    )
    graph, batcher = pipeline.prepare(graph), Batcher()
    target = kernels.Target(
        is_library=rules.is_library,
        chunk=loops.partial_sum_length,
        inline_scalars=True,
        result_order=rules.result_order,
        batch=batcher.key,
        alignment=_SCRATCH_ALIGNMENT,
        stops_short={"reduce", "scatter", "dot", *traits.ATTENTION},
    )
    plan = planner.plan(graph, target)
    constants, workspace = list(plan.constants), Place(Space.SCRATCH, 0, plan.scratch_bytes)
    products = Products(settings, batcher, workspace)
    steps: list[Call | Choice] = []
    for batch in _batches(plan.steps, batcher):
        if isinstance(batch[0].kernel, Library | HostCall):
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
        for inner in inner_graphs(node).values():
            yield from _fallbacks(inner)


def _batches(steps: Sequence[Step], batcher: Batcher) -> Iterator[Sequence[Step]]:
    """Splits the steps into runs that share a launch. The planner has made those adjacent."""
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
    kernel, work = step.kernel, step.work
    assert isinstance(kernel, Library | HostCall)
    operands, results = step.placed(kernel.operands), step.placed(kernel.results)
    if isinstance(kernel, HostCall):
        return [LibraryCall(kernel, operands, results, work)]
    if kernel.node.op in traits.ATTENTION:
        return attention.calls(step, kernel, settings, workspace)
    if kernel.node.op == "scan":
        return [scan(kernel.node, operands[0], results[0], work)]
    return [LibraryCall(kernel.node, operands, results, work)]
