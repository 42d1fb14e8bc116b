"""From a graph to a program of Triton kernels and library calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...ir import ops, traits
from ...ir.graph import Graph
from ...ir.passes import simplify
from ...ir.passes.partition import Executor
from ...ir.passes.rewrite import merge_common_subexpressions, rewrite
from ...ir.patterns import inner_graphs
from ...ir.value import Value
from ..fusion import kernels, planner
from ..fusion.kernels import HostCall, Library, Nested, Place, Product, Space, Step
from ..fusion.nested_graphs import Bodies
from ..fusion.pipeline import Pipeline
from . import attention, loops, rules
from .batches import Batcher
from .products import Products
from .program import Call, Choice, LibraryCall, Program, Settings
from .repeats import Repeats
from .scan import scan

_SCRATCH_ALIGNMENT = 256


def _choose_what_to_store(graph: Graph) -> Graph:
    return merge_common_subexpressions(rules.widen_late(rules.store_early(graph)))


def _prepare(graph: Graph, settings: Settings) -> Graph:
    bodies = Bodies(lambda body: _prepare(body, settings))

    def executor_for(node: Value) -> Executor | None:
        if node.op == "loop" and bodies.have_kernels(node):
            return None
        return rules.executor_for(node, settings.deterministic)

    pipeline = Pipeline(
        executor_for=executor_for,
        is_claimed=rules.is_claimed,
        rules=rules.rules,
        first_passes={"cancel transposes": lambda x: rewrite(simplify(x), rules.views)},
        last_passes={"prepare bodies": bodies.put_in_place, "store early": _choose_what_to_store},
    )
    return pipeline.prepare(graph)


def lower(graph: Graph, settings: Settings) -> Program:
    graph, batcher = _prepare(graph, settings), Batcher()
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
    repeats = Repeats(lambda step: calls_of([step]))

    def calls_of(batch: Sequence[Step]) -> Sequence[Call | Choice]:
        first = batch[0]
        if isinstance(first.kernel, Nested):
            return [repeats.lower(first, first.kernel)]
        if isinstance(first.kernel, Library | HostCall):
            return _whole_op(first, settings, workspace)
        if isinstance(first.kernel, Product):
            return [products.lower(first)]
        return [batcher.call(batch, constants)]

    steps = [call for batch in _batches(plan.steps, batcher) for call in calls_of(batch)]
    return Program(steps, constants, plan.scratch_bytes, list(dict.fromkeys(_fallbacks(graph))))


def _fallbacks(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if rules.is_fallback(node) and not ops.is_collective(node):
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
