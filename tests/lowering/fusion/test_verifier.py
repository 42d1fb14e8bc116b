"""The plan verifier refuses plans that are broken on purpose."""

from dataclasses import replace

import pytest

from kernel_support import Sketch
from wholestep.ir import ops, verifier
from wholestep.ir.errors import InvalidGraphError
from wholestep.ir.passes.partition import Executor, partition
from wholestep.lowering.fusion import planner
from wholestep.lowering.fusion.kernels import HostCall, Place, Product, Space, Target
from wholestep.lowering.fusion.verifier import verify_plan

TARGET = Target(lambda node: False, lambda rows, length, is_contiguous: length)


def graph_and_plan():
    """Three products with a host call among them, and then an update."""
    sketch = Sketch()
    x, weight = sketch.argument((8, 8)), sketch.state((8, 8))
    first = ops.matmul(x, weight)
    third = ops.matmul(ops.sin(ops.matmul(first, weight)), first)
    graph = sketch.graph([third], {weight: weight + ops.transpose(third, (1, 0))})
    graph = partition(graph, lambda node: Executor.PYTORCH if node.op == "sin" else None)
    plan = planner.plan(graph, TARGET)
    assert [type(step.kernel) for step in plan.steps[:4]] == [Product, Product, HostCall, Product]
    return graph, plan


def changed(plan, number, **fields):
    steps = list(plan.steps)
    steps[number] = steps[number]._replace(**fields)
    return replace(plan, steps=steps)


def written(step):
    return next(x for x, p in zip(step.buffers, step.kernel.parameters, strict=True) if p.written)


def moved(plan, number, place):
    """Moves what a step writes, for all steps that use it."""
    buffer = written(plan.steps[number])
    buffer.place = place
    for index, step in enumerate(plan.steps):
        places = zip(step.buffers, step.places, strict=True)
        plan = changed(plan, index, places=tuple(place if x is buffer else y for x, y in places))
    return plan


def shifted(plan, number):
    first, *others = plan.steps[number].places
    return changed(plan, number, places=(first._replace(offset=first.offset + 4), *others))


def roomy(plan):
    return replace(plan, scratch_bytes=1 << 20)


BREAKS = {
    "depends on a step that is not earlier": lambda plan: changed(plan, 1, after=(0, 1)),
    "does not depend on the step that wrote": lambda plan: changed(plan, 1, after=()),
    "reads a buffer that nothing has written": lambda plan: changed(
        replace(plan, steps=plan.steps[1:]), 0, after=()
    ),
    "uses a buffer that another has overwritten": lambda plan: moved(
        plan, 2, written(plan.steps[0]).place
    ),
    "has overlapping buffers": lambda plan: moved(plan, 2, written(plan.steps[1]).place),
    "has a buffer outside scratch 0": lambda plan: replace(plan, scratch_bytes=256),
    "points to another buffer": lambda plan: changed(plan, 0, places=plan.steps[0].places[::-1]),
    "not aligned": lambda plan: moved(roomy(plan), 0, Place(Space.SCRATCH, 0, 4100)),
    "reaches outside the buffer of parameter 0": lambda plan: shifted(plan, 0),
    r"\(sin\) reaches outside": lambda plan: shifted(plan, 2),
    "writes argument 0": lambda plan: moved(plan, 1, Place(Space.ARGUMENT, 0)),
    "writes state before a host call": lambda plan: moved(plan, 1, Place(Space.STATE, 0)),
    "never writes state 0": lambda plan: replace(plan, steps=plan.steps[:4]),
    "never writes output 0": lambda plan: moved(roomy(plan), 3, Place(Space.SCRATCH, 0, 4096)),
}


@pytest.mark.parametrize("problem", BREAKS)
def test_a_broken_plan_is_refused(problem):
    graph, plan = graph_and_plan()
    verify_plan(plan, graph, TARGET.alignment)
    with pytest.raises(InvalidGraphError, match=problem):
        verify_plan(BREAKS[problem](plan), graph, TARGET.alignment)


def test_the_planner_verifies_only_under_the_switch(monkeypatch):
    plan_memory = planner.plan_memory
    monkeypatch.setattr(planner, "plan_memory", lambda *arguments: plan_memory(*arguments) - 1)
    monkeypatch.setattr(verifier, "ENABLED", False)
    graph_and_plan()
    monkeypatch.setattr(verifier, "ENABLED", True)
    with pytest.raises(InvalidGraphError, match="outside scratch"):
        graph_and_plan()
