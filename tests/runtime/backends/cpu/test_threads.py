"""The team of threads: each task runs once, whoever calls and whatever threads there are."""

import concurrent.futures
import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import wholestep as ws
from kernel_support import HOST, ROUNDS, Sketch, assert_agree
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.lowering.cpu.emit.scheduler import Board
from wholestep.lowering.cpu.pipeline import plan_for_cpu, prepare
from wholestep.runtime.backends.cpu import loaded
from wholestep.runtime.backends.cpu.code import generate
from wholestep.runtime.backends.cpu.executable import CpuExecutable
from wholestep.runtime.backends.cpu.internals import llvmlite_lock
from wholestep.runtime.backends.cpu.kept import Shelf
from wholestep.runtime.backends.cpu.team import team


class Counter:
    """A program of several shared steps, in which a task that ran twice or never would show."""

    def __init__(self, threads):
        sketch = Sketch(threads)
        x, total = sketch.argument((200, 150)), sketch.state((200, 200))
        square = ops.matmul(x, x, transpose_b=True)
        graph = sketch.graph([ops.reduce_sum(square, [0])], {total: total + square})
        self._x, self._total = sketch.data
        self._expected = run_graph(graph, self._x, np.zeros_like(self._total))
        code = generate(plan_for_cpu(prepare(graph)), HOST._replace(threads=threads))
        assert max(tasks for _, tasks, _ in code.steps) >= threads
        self.executable = CpuExecutable(graph, code, {}, None, Shelf())

    def check(self, calls):
        total = self._total.copy()
        call = self.executable.bind_arrays([total])
        for _ in range(calls):
            assert_agree(call([self._x], []), self._expected[:1])
        assert_agree([total], [self._total + calls * self._expected[1]])


@pytest.fixture(scope="module")
def counters():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loaded, "core_count", lambda: 8)
        return Counter(8), Counter(3)


@pytest.fixture(params=["OpenMP", "own threads"])
def any_pool(request, monkeypatch):
    team.find_openmp()
    if request.param == "own threads":
        monkeypatch.setattr(team, "openmp", (0, 0))
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def test_the_number_of_threads_may_change_between_calls(counters, any_pool):
    for threads in (8, 1, 3, 2, 8) * ROUNDS:
        torch.set_num_threads(threads)
        for counter in counters:
            counter.check(calls=2)


def test_calls_from_several_threads_at_once(counters, any_pool):
    torch.set_num_threads(2)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda counter: counter.check(calls=5 * ROUNDS), counters * 2))


def test_several_threads_may_compile_at_once():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: Counter(2).check(calls=1), range(3)))


@pytest.mark.parametrize(("thread", "tasks"), [(1, [0, 1, 2]), (2, [])])
def test_a_thread_left_over_from_a_larger_team_takes_no_task(counters, thread, tasks):
    """It has no scratch memory of its own in this call."""
    board, done = (ctypes.c_int64 * Board.SIZE)(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    def kernel(pointers, task, scratch):
        done.append(task)
        board[Board.OPEN] = 0

    board[Board.KERNEL] = ctypes.cast(kernel, ctypes.c_void_p).value
    board[Board.OPEN], board[Board.ANNOUNCED] = 2, 256 + 3
    counters[0].executable.loaded.help(board, thread, 8)
    assert sorted(done) == tasks


def assert_in_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(600)
            check()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_call_and_compile_although_its_parent_was_busy(counters, any_pool):
    counters[1].check(calls=1)
    is_held, is_forked = threading.Event(), threading.Event()

    def hold():
        with team._lock:
            is_held.set()
            is_forked.wait()

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    try:
        assert_in_child(lambda: (counters[1].check(calls=2), Counter(2).check(calls=1)))
    finally:
        is_forked.set()
    holder.join()
    counters[1].check(calls=1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("holds_llvm", [False, True])
def test_a_child_binds_new_sizes_although_another_thread_was_doing_so(tmp_path, holds_llvm):
    graph = ws.trace(torch.neg, torch.ones(2), dynamic={0: {0: "n"}})
    ws.save(graph, tmp_path / "f.wstep", targets=[])
    program, is_held, is_forked = (
        ws.load(tmp_path / "f.wstep"),
        threading.Event(),
        threading.Event(),
    )

    def hold():
        with llvmlite_lock() if holds_llvm else program.state.store._lock:
            is_held.set()
            is_forked.wait(0.2)  # The fork may be waiting for us.

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    assert_in_child(lambda: np.testing.assert_equal(program(np.ones(3, "f")), -1))
    is_forked.set()
    holder.join()


def test_calls_need_no_torch_and_go_on_once_it_is_imported():
    script = """
import sys
from kernel_support import Program, Sketch, assert_agree, ops
from wholestep.runtime.backends.cpu.backend import create
sketch = Sketch()
x = sketch.argument((200, 150))
call = create("cpu").compile(sketch.graph([ops.matmul(x, x, transpose_b=True)])).bind_arrays([])
(data,) = sketch.data
assert_agree(call([data], []), [data @ data.T])
assert not {"torch", "jax"} & set(sys.modules)
import torch
sketch.check([x + 1])
assert_agree(call([data], []), [data @ data.T])
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])
