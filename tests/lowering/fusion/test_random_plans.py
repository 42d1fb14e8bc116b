"""Plans of random graphs compute what the graphs do, without a race, for any kind of target."""

import pytest

from kernel_support import assert_agree, seeds
from plan_support import run_plan
from random_graphs import RandomGraph
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes.partition import Executor, partition
from wholestep.ir.passes.rewrite import Rules, rewrite
from wholestep.lowering.cpu.pipeline import plan_for_cpu, prepare
from wholestep.lowering.fusion import rules as shared
from wholestep.lowering.fusion.kernels import Loops, Target
from wholestep.lowering.fusion.planner import plan

_BATCH = 25
rules = Rules(shared.rules, shared.untiled_products(shared.is_float_matrix_product))


def for_the_cpu(graph):
    return plan_for_cpu(prepare(graph))


def unsimplified_with_short_partial_sums(graph):
    target = Target(lambda node: node.op == "scan", lambda rows, length, is_contiguous: 4)
    return plan(rewrite(graph, rules), target)


def with_a_library_and_batched_launches(graph):
    target = Target(
        lambda node: node.op in ("scan", "dot"),
        lambda rows, length, is_contiguous: length if is_contiguous else 5,
        inline_scalars=True,
        result_order=lambda node, _: tuple(reversed(range(node.ndim))) if node.ndim == 3 else None,
        batch=lambda kernel: len(kernel.inner) if isinstance(kernel, Loops) else None,
    )
    return plan(rewrite(graph, rules), target)


def with_host_calls(graph):
    """Its plans also have to write all state after the last of them, which the verifier checks."""
    graph = rewrite(graph, rules)
    chosen = set(graph.nodes[3::7])
    graph = partition(
        graph, lambda node: Executor.PYTORCH if node in chosen or node.op == "scan" else None
    )
    batch = (lambda kernel: isinstance(kernel, Loops) or None) if len(chosen) % 2 else None
    return plan(graph, Target(lambda node: False, lambda rows, length, _: length, batch=batch))


@pytest.mark.parametrize("batch", seeds(6))
@pytest.mark.parametrize(
    "planner",
    [
        for_the_cpu,
        unsimplified_with_short_partial_sums,
        with_a_library_and_batched_launches,
        with_host_calls,
    ],
)
def test_a_plan_computes_what_its_graph_does(planner, batch):
    for number in range(batch * _BATCH, (batch + 1) * _BATCH):
        seed, steps = [number, len(planner.__name__)], 18 if number % 5 else 100
        sketch = RandomGraph(seed, range(1, 8), most=600, steps=steps)
        graph = sketch.graph(sketch.outputs, sketch.updates)
        try:
            actual = run_plan(planner(graph), graph, *sketch.data)
            assert_agree(actual, run_graph(graph, *sketch.data))
        except Exception as error:
            error.add_note(f"graph number {number}:\n{graph}")
            raise
