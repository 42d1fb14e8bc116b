"""The table of patches is all that a capture changes in torch, Python and NumPy."""

import math
import runpy
import sys
import threading

import pytest
import torch

import wholestep as ws
from support import batch, trainer
from wholestep.capture import internals
from wholestep.capture.patches.kinds import Callee, Kernel
from wholestep.capture.patches.table import PATCHES

LIBRARIES = ("torch", "numpy", "math", "random", "builtins")
KERNELS = [op for patch in PATCHES if isinstance(patch, Kernel) for op in patch.ops]
CALLEES = [x for patch in PATCHES if isinstance(patch, Callee) for x in patch.targets()]
ATTRIBUTES = [
    x for patch in PATCHES if not isinstance(patch, Kernel | Callee) for x in patch.targets()
]
# torch's own bookkeeping: the flags that any dispatch mode sets, and a counter of hooks.
BOOKKEEPING = (torch.utils._python_dispatch, torch.utils.hooks.RemovableHandle)


def namespaces():
    """Every loaded module of the libraries, and every class that one of those holds."""
    modules = [x for name, x in list(sys.modules.items()) if name.split(".")[0] in LIBRARIES]
    held = (x for module in modules for x in list(vars(module).values()))
    classes = [x for x in held if issubclass(type(x), type)]
    return {id(x): x for x in (*modules, *classes) if x not in BOOKKEEPING}.values()


class Snapshot:
    def __init__(self):
        self.tables = [(owner, dict(vars(owner))) for owner in namespaces()]

    def changes(self):
        found, absent = set(), object()
        for owner, before in self.tables:
            now = dict(vars(owner))
            names = before.keys() | now.keys()
            found |= {(owner, x) for x in names if before.get(x, absent) is not now.get(x, absent)}
        return found


@pytest.fixture
def snapshot():
    ws.trace(trainer().step, *batch())  # torch imports and caches some things on first use.
    return Snapshot()


def test_every_entry_gives_its_reason_in_a_sentence():
    assert [x for x, why in PATCHES.items() if len(why.split()) < 5 or why[-1] != "."] == []


def test_nothing_is_patched_twice():
    for targets in (ATTRIBUTES, CALLEES, KERNELS):
        assert targets and len(set(targets)) == len(targets)


def test_a_capture_changes_exactly_the_listed_attributes_and_restores_them(snapshot):
    with ws.CaptureDevice().capture_scope() as scope:
        scope.complete(inputs=[], outputs=[])
        assert snapshot.changes() == set(ATTRIBUTES)
    assert snapshot.changes() == set()


def test_only_torchs_tensors_and_symbolic_numbers_are_patched_for_the_whole_process():
    owners = {owner for owner, name in ATTRIBUTES if name != "div_rtn"}  # Before torch 2.14.
    assert owners == {torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool}


def test_a_step_changes_no_more_than_an_empty_scope(snapshot):
    step, (x, y) = trainer().step, batch()
    with ws.CaptureDevice().capture_scope() as scope:
        step(x, y)
        scope.complete(inputs=[], outputs=[])
        assert snapshot.changes() == set(ATTRIBUTES)
    assert snapshot.changes() == set()


def test_a_callee_is_replaced_under_any_name():
    namespace = {"__name__": __name__, "root": math.sqrt}
    exec("def step(x): return root(x.item())", namespace)
    before = dict(namespace)
    compiled = ws.compile(ws.trace(namespace["step"], torch.ones(())), "ndarray")
    assert compiled(torch.tensor(9.0)) == 3
    assert namespace == before


def test_all_is_restored_after_an_error(snapshot):
    step = trainer().step
    with pytest.raises(ws.errors.UninitializedValueError):
        ws.trace(lambda x, y: float(step(x, y)), *batch())
    assert snapshot.changes() == set()


def test_the_patches_stay_until_the_last_capture_ends(snapshot):
    started, may_end = threading.Event(), threading.Event()

    def capture():
        with ws.CaptureDevice().capture_scope() as scope:
            scope.complete(inputs=[], outputs=[])
            started.set()
            may_end.wait()

    thread = threading.Thread(target=capture)
    thread.start()
    try:
        assert started.wait(60)
        ws.trace(torch.neg, torch.ones(3))
        assert snapshot.changes() == set(ATTRIBUTES)
    finally:
        may_end.set()
        thread.join()
    assert snapshot.changes() == set()


def test_the_kernels_are_the_listed_ones_and_apply_only_during_a_capture():
    key = torch._C._dispatch_key_parse(internals.SPARE_KEY)
    with ws.CaptureDevice().capture_scope() as scope:
        scope.complete(inputs=[], outputs=[])
        assert torch._C._dispatch_tls_is_dispatch_key_included(key)
    assert not torch._C._dispatch_tls_is_dispatch_key_included(key)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(internals.SPARE_KEY)
    assert set(registered) == {op.name() for op in KERNELS}


def test_the_table_prints_with_every_target_and_reason(capsys):
    runpy.run_module("wholestep.capture.patches")
    printed = capsys.readouterr().out
    targets = [f"{owner.__name__}.{name}" for owner, name in (*ATTRIBUTES, *CALLEES)]
    assert [x for x in (*targets, *map(str, KERNELS), *PATCHES.values()) if x not in printed] == []
