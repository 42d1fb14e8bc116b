"""A program's units are compiled side by side, and linked as they are loaded."""

import ctypes
import mmap
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

import wholestep as ws
from wholestep.lowering.cpu import program
from wholestep.lowering.cpu.emit.builder import Module
from wholestep.runtime.backends.cpu import workers
from wholestep.runtime.backends.cpu.llvm import Library, compile_object
from wholestep.runtime.backends.cpu.workers import Workers


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(workers, "core_count", lambda: 3)
    yield
    assert "wholestep-llvm" not in [thread.name for thread in threading.enumerate()]


def compiled(compile, units):
    with Workers(compile) as team:
        for unit in units:
            team.add(unit)
    return team.objects()


def test_each_core_takes_a_unit_and_the_results_keep_their_order():
    together = threading.Barrier(3, timeout=120)

    def compile(unit):
        together.wait()
        return unit.encode()

    assert compiled(compile, "abcdef") == [x.encode() for x in "abcdef"]


def test_an_error_in_any_unit_is_raised():
    with pytest.raises(ValueError, match="'c'"):
        compiled(lambda unit: bytes(int(unit)), "12c45")


def test_the_caller_compiles_alone_if_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compiled(str.encode, "abc") == [b"a", b"b", b"c"]


@pytest.fixture
def far_apart(monkeypatch):
    """Each object is loaded beyond the reach of a 32-bit offset from those before it."""
    held, add = [], llvm.ExecutionEngine.add_object_file

    def mapped(nbytes):
        held.append(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, prot=0))
        return np.frombuffer(held[-1], np.uint8).ctypes.data

    def add_elsewhere(engine, code):
        gap = mapped(4 << 30)
        for nbytes in (1 << 24, 1 << 18, mmap.PAGESIZE):  # Fills the holes above the gap.
            while mapped(nbytes) > gap:
                pass
        add(engine, code)

    monkeypatch.setattr(llvm.ExecutionEngine, "add_object_file", add_elsewhere)


def test_a_unit_calls_another_and_the_c_library_from_any_distance(far_apart):
    module, objects = Module(16), []
    for name, callee in ("first", None), ("second", "first"), ("third", "second"):
        f = module.function(name, ["ptr"])
        (numbers,) = f.parameters
        for n in range(1, 600):  # With over a page of code, no two share their memory.
            numbers.at(n, "i64").store(numbers.at(n - 1, "i64").load("i64") * 3 ^ n)
        numbers.store(numbers.load("double").apply("frem", 7.0) + 5)  # LLVM calls `fmod`.
        if callee:
            f.call(callee, [numbers])
        objects.append(compile_object(module.take_unit()))
    library, numbers = Library(objects), np.full(600, 10.0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("third"))(numbers.ctypes.data)
    assert numbers[0] == ((10 % 7 + 5) % 7 + 5) % 7 + 5


def test_a_branch_and_a_product_call_code_in_earlier_units(monkeypatch, tmp_path):
    monkeypatch.setattr(program, "_UNIT_LINES", 1)

    def function(x):
        y = (x @ x).sin()
        return torch.cond(y.sum() > 0, lambda z: (z @ z).sin(), lambda z: (z @ z).cos(), (y,))

    x = torch.randn(24, 24) / 5
    ws.save(ws.trace(function, x), tmp_path / "f.wstep", targets=["cpu"])
    loaded = ws.load(tmp_path / "f.wstep", device="cpu")
    y = (x @ x).sin()
    torch.testing.assert_close(loaded(x), (y @ y).sin() if y.sum() > 0 else (y @ y).cos())
    assert ws.explain(loaded).compilations == 0
