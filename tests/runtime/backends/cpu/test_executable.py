"""Generated code on tensors and arrays as callers have them, and in stored form."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import wholestep as ws
from kernel_support import HOST, Program, Sketch, assert_agree
from wholestep.ir import ops
from wholestep.ir.graph import Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import FLOAT32
from wholestep.lowering.cpu.machine import MAX_TASKS
from wholestep.runtime.backends.cpu.backend import create

BACKEND = create("cpu")


@pytest.fixture(scope="module")
def step():
    """With an input in each role, a constant, a temporary and a call of the C library."""
    sketch = Sketch()
    x, weight = sketch.argument((6, 9)), sketch.state((9, 9))
    rate, count = sketch.given(0.5, Role.NUMBER), sketch.given(2**40 + 1, Role.NUMBER)
    hidden = ops.rem(ops.matmul(x, weight), ops.constant(np.arange(2, 11), FLOAT32))
    update = weight - ops.matmul(x, hidden, transpose_a=True) * ops.cast(rate, FLOAT32)
    graph = sketch.graph([ops.matmul(hidden, weight), count + 1], {weight: update})
    return BACKEND.compile(graph), sketch.data, run_graph(graph, *sketch.data)


def test_stored_code_runs_after_the_original_is_gone(step):
    executable, (x, weight, *numbers), expected = step
    original = BACKEND.compile(executable.graph)
    restored = BACKEND.deserialize(executable.graph, original.serialize())
    assert (restored.launches[0].name, restored.listing()) == (
        original.launches[0].name,
        original.listing(),
    )
    call = restored.bind_arrays([weight := weight.copy()])
    del original, restored
    gc.collect()
    assert_agree([*call([x], [number.item() for number in numbers]), weight], expected)


LAYOUTS = {
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "transposed": lambda x: x.T.contiguous().T,
    "with gaps": lambda x: x.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tensors_may_lie_in_any_way(step, layout):
    executable, (*arrays, rate, count), expected = step
    x, weight = (LAYOUTS[layout](torch.tensor(array)) for array in arrays)
    outputs = executable.bind([weight], [None]).run([x], [rate.item(), count.item()])
    assert_agree([tensor.numpy() for tensor in (*outputs, weight)], expected)


def test_a_compiled_step_may_swap_two_tensors():
    a, b = torch.zeros(5), torch.ones(5)

    @ws.compile(device="cpu")
    def swap():
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    for expected in (1, 0, 1):
        swap()
        assert (a.tolist(), b.tolist()) == ([expected] * 5, [1 - expected] * 5)


def test_timing_the_launches_changes_no_state(step):
    executable, (_, weight, *_), _ = step
    executable.bind_arrays([state := weight.copy()])
    assert len(executable.time_launches()) == len(executable.launches) > 1
    assert_agree([state], [weight])


def test_a_huge_machine_gets_no_more_tasks_than_can_be_announced():
    sketch = Sketch()
    x, query = (ops.placeholder(FLOAT32, shape) for shape in ((4000, 4000), (40, 16, 512, 16)))
    sketch.inputs = [Input(value, Role.ARGUMENT, "") for value in (x, query)]
    attended = ops.attention(query, query, query, causal=False, scale=1.0)[0]
    graph = sketch.graph([ops.exp(x), ops.matmul(x, x), attended])
    tasks = [tasks for _, tasks, _ in Program(graph, HOST._replace(threads=1000)).code.steps]
    assert MAX_TASKS // 2 < min(tasks) <= max(tasks) <= MAX_TASKS


def test_kernels_fit_a_small_stack():
    """Each of these rows is worth keeping from one pass to the next."""
    script = """
import concurrent.futures, threading
from kernel_support import Program, Sketch, assert_agree, ops, run_graph
sketch = Sketch()
x = sketch.argument((2, 16384), ops.constant(0.0).dtype)
rows = [ops.exp(x * (n / 10)) for n in range(1, 9)]
graph = sketch.graph([sum(row / ops.reduce_sum(row, [1], keep=True) for row in rows)])
program = Program(graph)
threading.stack_size(256 << 10)
found = concurrent.futures.ThreadPoolExecutor().submit(program.run, *sketch.data).result()
assert_agree(found, run_graph(graph, *sketch.data), 1e-12)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
