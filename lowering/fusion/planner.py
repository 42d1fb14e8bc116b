"""A graph to a plan: kernels in order, and where their buffers lie."""

from __future__ import annotations

import graphlib
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from ...ir import cost, ops, verifier
from ...ir.graph import Graph
from ..ranges.liveness import find_liveness
from .closing import Closed, close
from .kernels import HostCall, Kernel, Plan, Step, Target, Work
from .planning.bodies import Body, build_bodies
from .planning.building import Builder
from .planning.grouping import group_pieces
from .planning.memory import plan_memory
from .verifier import verify_plan


def plan(graph: Graph, target: Target) -> Plan:
    """Plans a graph that `Pipeline.prepare` has made ready."""
    graph, live = find_liveness(graph, target.stops_short)
    draft = Builder(graph, target, live, lambda inner: plan(inner, target)).build()
    frozen = (draft.reader.held[x.value].buffer for x in graph.inputs if x.value in target.frozen)
    bodies = build_bodies(group_pieces(draft.pieces, frozen))
    shared: dict[Hashable, Kernel] = {}
    closed = [close(body, shared) for body in bodies]
    numbers = {body.group: number for number, body in enumerate(bodies)}
    after = [{numbers[x] for x in body.group.before if x in numbers} for body in bodies]
    order, times = list(range(len(bodies))), list(range(len(bodies)))
    if target.batch is not None:
        order, times = _batched([x.kernel for x in closed], after, target.batch)
    scratch_bytes = plan_memory([bodies[i] for i in order], times, target)
    position = {old: new for new, old in enumerate(order)}
    steps = [_step(bodies[i], closed[i], sorted(position[x] for x in after[i])) for i in order]
    planned = Plan(steps, draft.reader.constants, scratch_bytes)
    if verifier.ENABLED:
        verify_plan(planned, graph, target.alignment)
    return planned


def _batched(
    kernels: Sequence[Kernel], after: Sequence[set[int]], key_of: Callable[[Kernel], object]
) -> tuple[list[int], list[int]]:
    """An order in which ready steps with equal keys are adjacent, and each one's time."""
    keys = [key_of(kernel) for kernel in kernels]
    # No step waits until after a collective, which would start late and overlap with nothing.
    sends = [isinstance(x, HostCall) and ops.is_collective(x.graph.nodes[0]) for x in kernels]
    stages = [2 * count - x for x, count in zip(sends, itertools.accumulate(sends), strict=True)]
    sorter = graphlib.TopologicalSorter(dict(enumerate(after)))
    sorter.prepare()
    queue: list[tuple[int, bool, int]] = []
    ready: defaultdict[object, list[int]] = defaultdict(list)
    times: dict[int, int] = {}
    while sorter.is_active():
        for number in sorter.get_ready():
            # Steps that can be batched run last, so that as many as possible are ready together.
            heapq.heappush(queue, (stages[number], keys[number] is not None, number))
            ready[keys[number]].append(number)
        *_, number = heapq.heappop(queue)
        if number not in times:
            batch = [number] if keys[number] is None else sorted(ready.pop(keys[number]))
            times |= dict.fromkeys(batch, len(times))
            sorter.done(*batch)
    return list(times), list(times.values())


def _step(body: Body, closed: Closed, after: list[int]) -> Step:
    places = []
    for buffer, element in closed.arguments:
        assert buffer.place is not None
        places.append(buffer.place.shifted(element, buffer.dtype))
    pieces = [body.main, *(piece for _, piece, _ in body.group.pieces)]
    nodes = [node for piece in pieces for node in piece.nodes]
    shown = nodes[0].attrs["graph"].nodes if body.main.is_host_call else nodes
    shown = [*shown, *(x for p in body.main.plans for step in p.steps for x in step.work.nodes)]
    rows, length, _ = body.group.domain
    flops = sum(
        rows * length if x.op == "reduce" else math.prod(axis.size for axis in x.axes)
        for x in body.exprs
        if x.args and x.op != "load"
    )
    if body.main.results:
        flops += cost.flops(body.main.nodes[0])
    if body.main.product is not None:
        flops += 2 * rows * math.prod(body.main.product[3])
    names = tuple(dict.fromkeys(node.op for node in shown))
    sources = tuple(dict.fromkeys(node.source for node in nodes if node.source))
    work = Work(names, sources, flops, body.bytes_moved(), tuple(dict.fromkeys(nodes)))
    buffers = tuple(buffer for buffer, _ in closed.arguments)
    return Step(closed.kernel, tuple(places), buffers, tuple(after), work)
