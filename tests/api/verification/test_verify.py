import contextvars
import functools
import itertools
import random
import runpy
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pieces_support import expects_pieces, split
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from support import assert_close, batch, state_of, trainer, unseen
from wholestep.capture.rules import table
from wholestep.ir import ops
from wholestep.ir.passes.pipeline import CLEAN_UP
from wholestep.ir.program.effects import Store
from wholestep.lowering.cpu.emit.functions import VECTOR_FUNCTIONS
from wholestep.lowering.triton.scalars import LIBDEVICE
from wholestep.lowering.xla import products
from wholestep.lowering.xla.primitives import LOWERINGS
from wholestep.pieces.running import running_originals
from wholestep.runtime.backends.torch.kernels import KERNELS


@pytest.fixture(autouse=True)
def _reproducers_are_cleaned_up(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def reproduces(report):
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(report.reproducer))
    return bool(stopped.value.code)


def test_a_right_step_passes_and_nothing_changes():
    twin, (x, y) = trainer(), batch()
    for _ in range(2):  # Without optimizer state and gradients, and then with them.
        before, random_state = state_of(twin), torch.get_rng_state()
        held = [(p.grad, p._version) for p in twin.model.parameters()]
        report = ws.verify(twin.step, x, y, device="ndarray", steps=2)
        assert report.ok and report and str(report).startswith("ok: 'ndarray' agrees"), report
        assert_close(state_of(twin), before, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), random_state)
        for parameter, (grad, version) in zip(twin.model.parameters(), held, strict=True):
            assert parameter.grad is grad and parameter._version == version
        twin.step(x, y)


def test_a_compiled_step_goes_on_training_as_if_it_had_not_been_verified():
    eager, twin, (x, y) = trainer(torch.optim.SGD), trainer(torch.optim.SGD), batch()
    step = ws.compile(twin.step)
    for _ in range(2):
        assert ws.verify(step, x, y, steps=2).ok
        assert_close(step(x, y), eager.step(x, y))
    assert_close(state_of(twin), state_of(eager))
    assert ws.explain(step).captures == 1


def test_python_objects_and_arguments_are_put_back_even_after_an_error():
    log, box, table = [0], types.SimpleNamespace(h=torch.zeros(2), calls=0), np.zeros(2)
    first = box.h

    def step(x, index):
        log.append(len(log))
        box.calls += 1
        table[0] += 1
        box.h = box.h + x.add_(1)
        return x[index]

    x, states = torch.zeros(2), (random.getstate(), np.random.get_state()[1].tolist())
    assert ws.verify(step, x, torch.tensor([0]), device="ndarray").ok
    with pytest.raises(IndexError):
        ws.verify(step, x, torch.tensor([5]), device="ndarray")
    assert (log, box.calls, table.tolist(), x.tolist()) == ([0], 0, [0, 0], [0, 0])
    assert box.h is first
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_counter_agrees_with_eager_and_is_put_back():
    calls = 0

    def warm_up(x):
        nonlocal calls
        calls += 1
        return x.sin() * calls

    report = ws.verify(warm_up, torch.ones(3), device="ndarray")
    assert (report.ok, report.steps, calls) == (True, 3, 0) and "nothing ran" not in str(report)


def test_state_that_cannot_be_put_back_does_not_pass_for_rounding():
    tick = functools.partial(unseen, itertools.count(1).__next__)
    report = ws.verify(lambda x: x * tick(), torch.randn(3), device="ndarray")
    assert not report.ok and "two eager runs" in report.cause and "tick()" in report.source.code


def test_a_small_error_in_an_update_is_found(monkeypatch):
    monkeypatch.setitem(KERNELS, "sqrt", lambda x: x.sqrt() * (1.01 if x.dim() else 1))
    step = ws.compile(trainer(make_model=Net).step, device="tch", options=ws.Options(tune=True))
    report = ws.verify(step, *batch(), steps=1)
    assert "the IR op sqrt" in report.cause and report.source.code == "optimizer.step()"


def test_a_compiled_function_is_tried_with_the_captures_that_it_has():
    settings = {"scale": 2.0}
    scaled = ws.compile(lambda x: x * unseen(settings.get, "scale"), device="ndarray")
    scaled(torch.ones(2))
    assert ws.verify(scaled, torch.ones(2)).ok
    settings["scale"] = 3.0
    assert "fixed at capture" in ws.verify(scaled, torch.ones(2)).cause


def test_random_ops_raise_no_false_alarm():
    layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh())
    optimizer = torch.optim.Adam(layer.parameters())

    def step(x):
        optimizer.zero_grad()
        h = checkpoint(layer, x[torch.randperm(2)] + torch.randn_like(x), use_reentrant=False)
        h = F.scaled_dot_product_attention(h, h, h, dropout_p=0.3)
        F.scaled_dot_product_attention(h, h, h).square().sum().backward()
        optimizer.step()
        return h.detach(), torch.multinomial(h.detach().flatten().softmax(0), 2)

    report = ws.verify(step, torch.randn(2, 2, 4, 8), device="cpu", steps=2)
    assert report.ok, report


def test_rounding_that_adam_magnifies_raises_no_false_alarm():
    """The first bias has a gradient of 0 but for rounding, and takes a full step either way."""
    twin = trainer(make_model=lambda: nn.Sequential(nn.Linear(40, 3), nn.BatchNorm1d(3)))
    report = ws.verify(twin.step, *batch(), device="ndarray", steps=2)
    assert report.ok, report


@pytest.mark.parametrize(
    ("device", "rules", "wrong"),
    [
        ("xla:cpu", LOWERINGS, lambda x: jax.lax.tanh(x) * 1.002),
        ("cpu", VECTOR_FUNCTIONS, VECTOR_FUNCTIONS["erf"]),
        ("triton:interpret", LIBDEVICE, "erf"),
    ],
    ids=["xla", "cpu", "triton"],
)
def test_a_wrong_lowering_is_named_and_reproduced(monkeypatch, device, rules, wrong):
    if device.startswith("triton"):
        pytest.importorskip("triton")
    twin, (x, y) = trainer(torch.optim.SGD, Net), batch()
    assert ws.verify(torch.tanh, x, device=device, steps=1).ok
    with monkeypatch.context() as planted:
        planted.setitem(rules, "tanh", wrong)
        report = ws.verify(twin.step, x, y, device=device)
        assert not report.ok and report.steps == 1
        assert (
            f"'{device}' device gives wrong results for the IR op tanh, from aten.tanh in model"
            in report.cause
        )
        assert report.source.code == "return self.last(self.first(x).tanh())"
        assert report.reproducer.read_text().count("apply(") == 1 and reproduces(report)
    assert not reproduces(report)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(40, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def drop_double_sine(node):
    return node.operands[0] if node.operands[0].op == "sin" else None


@pytest.mark.parametrize(("rules", "name"), [(CLEAN_UP, "simplify"), (products.rules, "products")])
def test_a_wrong_pass_is_named(monkeypatch, rules, name):
    monkeypatch.setitem(rules.by_op, "sin", [drop_double_sine])
    report = ws.verify(lambda x: x.exp().sin().sin() + 1, torch.randn(5), device="xla:cpu")
    assert not report.ok and "changes the IR op sin" in report.cause
    assert name in report.cause.split("'")[1]
    assert reproduces(report)


def test_a_wrong_capture_rule_in_a_gradient_is_named(monkeypatch):
    op = torch.ops.aten.tanh_backward.default
    wrong = table.Rule(lambda out, grad, y: grad * (1 - ops.absolute(y)), False, None)
    monkeypatch.setitem(table.RULES, op, wrong)
    report = ws.verify(Net().eval(), torch.randn(4, 40), device="ndarray")
    assert not report.ok and all("the gradient of Net.first" in x for x in report.mismatches)
    assert report.cause.startswith(f"{op} is captured wrongly, in the gradient of aten.tanh in Net")
    assert ".tanh()" in report.source.code and reproduces(report)


def test_compiled_parts_and_methods_run_eagerly_on_the_eager_side(monkeypatch):
    monkeypatch.setitem(CLEAN_UP.by_op, "sin", [drop_double_sine])

    class Wave:
        @ws.compile(device="ndarray")
        def twice(self, x):
            return x.sin().sin()

    wave, x = Wave(), torch.randn(5)
    assert not ws.verify(wave.twice, x).ok
    assert not ws.verify(lambda x: wave.twice(x) + 1, kwargs={"x": x}, device="ndarray").ok


def test_misuse_says_what_to_give():
    x = torch.ones(1)
    with pytest.raises(ws.errors.WholestepError, match="positive integer"):
        ws.verify(torch.sin, x, steps=0)
    with pytest.raises(ws.errors.WholestepError, match="own keyword arguments"):
        ws.verify(torch.sin, input=x)
    with pytest.raises(ws.errors.WholestepError, match="needs a function"):
        ws.verify(ws.trace(torch.sin, x), x)


def test_compiled_code_in_the_step_runs_eagerly_only_on_the_verifying_thread():
    runs, call = [], ws.compile(torch.neg).__class__.__call__

    def note_run():
        runs.append(threading.current_thread())

    inner = ws.compile(lambda x: (unseen(note_run), x + 1)[1], "ndarray")
    inner(torch.ones(1))
    runs.clear()
    with running_originals(), ThreadPoolExecutor(1) as pool:
        assert inner(torch.ones(1)) == pool.submit(inner, torch.ones(1)).result() == 2
        assert type(inner).__call__ is call
    assert inner(torch.ones(1)) == 2 and runs == [threading.current_thread()]


def in_pieces(twin, batches):
    def step():
        x, y = next(batches)
        split(x)
        return twin.step(x + random.random() * torch.rand(()), y)

    return step


@expects_pieces
def test_each_piece_is_compared_and_the_python_around_them_runs_once_a_step():
    twin = trainer(make_model=lambda: nn.Sequential(Net(), nn.Dropout()))
    batches = iter([batch() for _ in range(20)])
    step = ws.compile(in_pieces(twin, batches), "ndarray")
    step()
    before, captures = state_of(twin), ws.explain(step).captures
    report = ws.verify(step, steps=2)
    assert report.ok and report.pieces == 2 and "values of 2 pieces" in str(report), report
    assert_close(state_of(twin), before, rtol=0, atol=0)
    assert ws.explain(step).captures == captures


def test_a_fault_in_a_piece_is_named(monkeypatch):
    monkeypatch.setitem(KERNELS, "tanh", lambda x: x.tanh() * 1.01)
    step = in_pieces(trainer(make_model=Net), iter(batch, None))
    report = ws.verify(step, device="tch")
    assert not report.ok and report.mismatches[0].startswith("in Net, result")
    assert "the IR op tanh" in report.cause and reproduces(report)


def test_a_function_with_nothing_compiled_says_so():
    report = ws.verify(split, torch.ones(2), device="ndarray")
    assert report.pieces == 0 and "nothing ran compiled" in str(report)


class Remembers(nn.Module):
    def forward(self, x):
        self.mode = "seen"
        return x + 1


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_python_write_that_a_call_misses_is_found(monkeypatch, is_whole):
    monkeypatch.setattr(Store, "apply", lambda *_: None)
    module = Remembers()
    function = module if is_whole else lambda x: (split(x), module(x))[1]
    report = ws.verify(function, torch.ones(2), device="ndarray")
    assert not report.ok and "mode: None, where 'seen' is expected" in report.mismatches[0]


def test_state_in_thread_locals_context_variables_and_classes_is_put_back():
    local, variable = threading.local(), contextvars.ContextVar("variable")
    local.count = Remembers.count = 0
    variable.set(0)

    def step(x):
        split(x)
        local.count, Remembers.count = local.count + 1, Remembers.count + 1
        variable.set(variable.get() + 1)

    assert ws.verify(step, torch.ones(2), device="ndarray").ok
    assert (local.count, Remembers.count, variable.get()) == (0, 0, 0)
