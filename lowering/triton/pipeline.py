"""From a graph to a program of Triton kernels and library calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...ir import ops, traits
from ...ir.graph import Graph
from ...ir.passes import simplify
from ...ir.passes.checks import (
    drop_settled_checks,
    first_failure,
    gate_on_checks,
    may_end_in_failure,
    split_early_checks,
)
from ...ir.passes.partition import Executor
from ...ir.passes.rewrite import merge_common_subexpressions, rewrite
from ...ir.patterns import inner_graphs
from ...ir.types import Array
from ...ir.value import Value
from ..fusion import kernels, planner
from ..fusion.kernels import HostCall, Library, Nested, Place, Product, Slot, Space, Step
from ..fusion.nested_graphs import Bodies
from ..fusion.pipeline import Pipeline
from . import attention, loops, rules
from .batches import Batcher
from .products import Products
from .program import (
    EARLY_STATUS,
    LATE_STATUS,
    SCRATCH_ALIGNMENT,
    Call,
    Choice,
    LibraryCall,
    Settings,
    count_launches,
)
from .prologues import unless_a_check_failed, with_moving_addresses
from .repeats import Repeats
from .scan import scan

MIN_RECORDED_CALLS = 5
"""Fewer launches do not repay the upload of addresses that a CUDA graph needs."""


@dataclass(frozen=True)
class Program:
    steps: Sequence[Call | Choice]
    constants: Sequence[Array]
    planned_bytes: int
    fallbacks: Sequence[str]
    statuses: Mapping[Slot, Sequence[int]]
    """The checks that each status counts, by their positions among the graph's.

    Nothing has to wait for one that counts none."""

    def calls(self, picks: Mapping[str, str]) -> list[Call]:
        """`picks` has the name of a form, by a choice's key."""
        calls: list[Call] = []
        for step in self.steps:
            if isinstance(step, Choice):
                calls += step.forms.get(picks.get(step.key, "")) or next(iter(step.forms.values()))
            else:
                calls.append(step)
        if EARLY_STATUS in self.statuses:
            calls = unless_a_check_failed(calls, self.planned_bytes)
        return with_moving_addresses(calls) if is_worth_recording(calls) else calls

    def scratch_bytes(self, calls: Iterable[Call]) -> int:
        return self.planned_bytes + max((call.workspace for call in calls), default=0)


def is_worth_recording(calls: Sequence[Call]) -> bool:
    return count_launches(calls) >= MIN_RECORDED_CALLS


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


def _parts(graph: Graph) -> Iterator[tuple[Graph, Slot | None, list[int]]]:
    """Graphs to run in turn. If one has a status of checks, that is its last output."""
    positions = {id(check): position for position, check in enumerate(graph.checks)}
    early, rest = split_early_checks(graph)
    if early:
        first = Graph(graph.inputs, [first_failure(early)])
        yield first, EARLY_STATUS, [positions[id(check)] for check in early]
    if not rest.checks:
        yield rest, None, []
        return
    late = [positions[id(check)] for check in rest.checks] * may_end_in_failure(rest.checks)
    yield gate_on_checks(drop_settled_checks(rest)), LATE_STATUS, late


def lower(graph: Graph, settings: Settings) -> Program:
    batcher = Batcher()
    target = kernels.Target(
        is_library=rules.is_library,
        chunk=loops.partial_sum_length,
        inline_scalars=True,
        result_order=rules.result_order,
        batch=batcher.key,
        alignment=SCRATCH_ALIGNMENT,
        stops_short={"reduce", "scatter", "dot", *traits.ATTENTION},
    )
    batches: list[Sequence[Step]] = []
    constants: list[Array] = []
    fallbacks: list[str] = []
    statuses, planned_bytes = {}, 0
    for part, status, checks in _parts(graph):
        plan = planner.plan(part := _prepare(part, settings), target)
        renamed: dict[Slot, Slot] = {
            (Space.CONSTANT, number): (Space.CONSTANT, len(constants) + number)
            for number in range(len(plan.constants))
        }
        if status is not None:
            renamed[Space.OUTPUT, len(part.outputs) - 1], statuses[status] = status, checks
        batches += _batches([_with_slots(step, renamed) for step in plan.steps], batcher)
        constants += plan.constants
        fallbacks += _fallbacks(part)
        planned_bytes = max(planned_bytes, plan.scratch_bytes)
    workspace = Place(Space.SCRATCH, 0, planned_bytes)
    products = Products(settings, batcher, workspace)
    repeats = Repeats(lambda step: calls_of([step]))

    def calls_of(batch: Sequence[Step]) -> Sequence[Call | Choice]:
        first = batch[0]
        if isinstance(first.kernel, Nested):
            return repeats.lower(first, first.kernel)
        if isinstance(first.kernel, Library | HostCall):
            return _whole_op(first, settings, workspace)
        if isinstance(first.kernel, Product):
            return [products.lower(first)]
        return [batcher.call(batch, constants)]

    steps = [call for batch in batches for call in calls_of(batch)]
    return Program(steps, constants, planned_bytes, list(dict.fromkeys(fallbacks)), statuses)


def _with_slots(step: Step, renamed: Mapping[Slot, Slot]) -> Step:
    places = (Place(*renamed[x[:2]], x.offset) if x[:2] in renamed else x for x in step.places)
    return step._replace(places=tuple(places))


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
    if attention.is_attention(kernel.node):
        return attention.calls(step, kernel, settings, workspace)
    if kernel.node.op == "scan":
        return [scan(kernel.node, operands[0], results[0], work)]
    return [LibraryCall(kernel.node, operands, results, work)]
