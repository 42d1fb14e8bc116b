"""Calls that share no written state overlap, whatever else is compiling. Others take turns.

A custom op holds a call in mid-run, so no test depends on which thread is faster.
"""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, small_model, trainer, unseen
from wholestep.errors import WholestepError
from wholestep.ir.program import turns
from wholestep.runtime.backends.cpu.backend import CpuBackend
from wholestep.runtime.backends.torch.tch import TchBackend

pytestmark = pytest.mark.filterwarnings("ignore:.*has no lowering")
PATIENCE = 120
_own = threading.local()


def run_own_action():
    """Once, on a thread that `held` has started."""
    vars(_own).pop("action", lambda: None)()


@torch.library.custom_op("side_by_side::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    run_own_action()
    return x.clone()


pause.register_fake(torch.empty_like)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool
    assert not turns.turns and not turns.waiting


@contextlib.contextmanager
def held(pool, function, *args, then=lambda: None):
    """Runs `function` on another thread, which stays in `run_own_action` for the block."""
    arrived, released = threading.Event(), threading.Event()

    def run():
        _own.action = lambda: (arrived.set(), released.wait(PATIENCE), then())
        return function(*args)

    future = pool.submit(run)
    future.add_done_callback(lambda _: arrived.set())
    try:
        assert arrived.wait(PATIENCE) and not future.done(), future.result()
        yield future
    finally:
        released.set()
        future.exception(PATIENCE)


def waits(future):
    """Whether the call stops for its turn, and does not finish."""
    deadline = time.monotonic() + PATIENCE
    while not future.done() and time.monotonic() < deadline:
        if turns.waiting:
            time.sleep(0.02)
            if turns.waiting:
                return not future.done()
        time.sleep(0.001)
    future.result(0)
    return False


def warm(function, *args, device="flex"):
    compiled = ws.compile(function, device)
    compiled(*args)
    return compiled


def test_two_calls_of_one_function_overlap(pool):
    model = small_model().requires_grad_(False)
    first, second = batch()[0], batch()[0] + 1
    f = warm(lambda x: model(pause(x.tanh()) + x.sin()), first)
    with held(pool, f, first) as slow:
        assert_close(pool.submit(f, second).result(PATIENCE), model(second.tanh() + second.sin()))
    assert_close(slow.result(), model(first.tanh() + first.sin()))
    assert ws.explain(f).compilations == 1


def test_steps_of_different_models_overlap(pool):
    (eager, ours, other), (x, y) = (trainer() for _ in range(3)), batch()
    slow, quick = warm(lambda x, y: other.step(pause(x), y), x, y), warm(ours.step, x, y)
    with held(pool, slow, x, y):
        assert not waits(pool.submit(quick, x, y))
    eager.step(x, y), eager.step(x, y)
    assert_same_state(ours, eager)


def _shared_tensor():
    total = torch.zeros(4)
    return lambda x: total.add_(pause(x)), lambda x: total * x, total


def _shared_memory():
    total = torch.zeros(8)
    low, middle = total[:4], torch.from_numpy(total.numpy()[3:7])
    return lambda x: low.add_(pause(x)), lambda x: middle[0] * x, low


def _shared_variable():
    state = {"total": torch.zeros(4)}

    def write(x):
        state["total"] = state["total"] + pause(x)

    return write, lambda x: state["total"] * x, state


def _shared_gradient():
    weight = torch.ones(4, requires_grad=True)
    return lambda x: (weight * pause(x)).sum().backward(), lambda x: weight.grad * x, weight


@pytest.mark.parametrize(
    "make", [_shared_tensor, _shared_memory, _shared_variable, _shared_gradient]
)
def test_a_reader_waits_for_a_writer_in_another_function(pool, make):
    (write, read, _), x = make(), torch.ones(4)
    writer = warm(write, x)
    reader = warm(read, x)
    with held(pool, writer, x):
        reading = pool.submit(reader, x)
        assert waits(reading)
    assert reading.result().tolist() == [2] * 4


def test_a_writer_waits_for_a_reader_and_later_readers_for_it(pool):
    total, x = torch.zeros(4), torch.ones(4)
    writer, reader = warm(lambda x: total.add_(x), x), warm(lambda x: pause(x) * total, x)
    with held(pool, reader, x) as first:
        assert waits(pool.submit(writer, x))
        second = pool.submit(reader, x)
        while len(turns.waiting) < 2:
            assert not second.done()
    assert (first.result()[0], second.result()[0]) == (1, 2)


def test_arguments_count_like_state(pool):
    shared, own = torch.zeros(4), torch.zeros(4)
    bump, double = warm(lambda x: x.add_(pause(x) + 1), own), warm(lambda x: x * 2, own)
    with held(pool, bump, shared):
        assert not waits(pool.submit(bump, own))
        reading = pool.submit(double, shared)
        assert waits(reading)
    assert reading.result().tolist() == [2] * 4


def test_a_backward_pass_waits_for_a_writer_of_what_it_reads(pool):
    layer, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
    forward = ws.compile(layer)
    forward(x).sum().backward()
    writer = warm(lambda y: layer.weight.data.add_(pause(y)), torch.zeros(4))
    loss = forward(x).sum()
    with held(pool, writer, torch.zeros(4)):
        backward = pool.submit(loss.backward)
        assert waits(backward)
    backward.result()
    assert_close(x.grad[0], 2 * layer.weight.sum(0).detach())


def test_a_back_end_that_is_not_thread_safe_gets_one_call_at_a_time(pool, monkeypatch):
    monkeypatch.setattr(TchBackend, "is_thread_safe", False)
    x = torch.ones(4)
    slow, same = warm(pause, x, device="tch"), warm(torch.sin, x, device="tch")
    elsewhere = warm(torch.sin, x)
    with held(pool, slow, x):
        assert not waits(pool.submit(elsewhere, x))
        assert waits(pool.submit(same, x))


@pytest.mark.parametrize("stage", ["capture", "compilation"])
def test_warm_calls_go_on_during_a(pool, monkeypatch, stage):
    (eager, ours), (x, y), model = (trainer(), trainer()), batch(), small_model().eval()
    step, compile = warm(ours.step, x, y), CpuBackend._compile
    in_capture = run_own_action if stage == "capture" else int
    predict = warm(torch.no_grad()(lambda x: (unseen(in_capture), model(x))[1]), x)
    monkeypatch.setattr(CpuBackend, "_compile", lambda *a: (run_own_action(), compile(*a))[1])
    with held(pool, predict, x[:2]) as cold:
        assert not waits(pool.submit(step, x, y))
        same = pool.submit(predict, x)
        assert not waits(same)
    assert_close((cold.result(), same.result()), (model(x[:2]).detach(), model(x).detach()))
    eager.step(x, y), eager.step(x, y)
    assert_same_state(ours, eager)


def test_a_step_waits_for_a_capture_of_its_own_model(pool):
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step = warm(ours.step, x, y)
    with held(pool, ws.trace, lambda: (ours.step(x, y), run_own_action())):
        stepping = pool.submit(step, x, y)
        assert waits(stepping)
    eager.step(x, y)
    assert_close(stepping.result(), eager.step(x, y))
    assert_same_state(ours, eager)


def test_nothing_changes_what_a_capture_has_read_before_its_first_call(pool, monkeypatch):
    (write, read, _), x, compile = _shared_variable(), torch.ones(4), CpuBackend._compile
    writer = warm(write, x)
    monkeypatch.setattr(CpuBackend, "_compile", lambda *a: (run_own_action(), compile(*a))[1])
    with held(pool, ws.compile(read), x) as first:
        assert waits(pool.submit(writer, x))
    assert first.result().tolist() == [1] * 4


def test_a_capture_and_a_save_wait_for_a_step_of_their_model(pool, tmp_path):
    ours, (x, y) = trainer(), batch()
    step = warm(lambda x, y: ours.step(pause(x), y), x, y)
    with held(pool, step, x, y):
        tracing = pool.submit(ws.trace, ours.step, x, y)
        assert waits(tracing)
    with held(pool, step, x, y):
        saving = pool.submit(ws.save, tracing.result(), tmp_path / "f.wstep", [])
        assert waits(saving)
    saving.result()
    assert_close(ws.load(tmp_path / "f.wstep", "ndarray")(x, y), ours.step(x, y).detach())


def test_calls_that_wait_for_each_other_raise_and_do_not_hang(pool):
    a, b, x = torch.zeros(4), torch.zeros(4), torch.ones(4)
    on_a, on_b = warm(lambda x: a.add_(pause(x)), x), warm(lambda x: b.add_(pause(x)), x)
    barrier = threading.Barrier(2)

    def run(outer, inner):
        _own.action = lambda: (barrier.wait(PATIENCE), inner(x))
        outer(x)

    futures = [pool.submit(run, on_a, on_b), pool.submit(run, on_b, on_a)]
    (error,) = filter(None, (future.exception(PATIENCE) for future in futures))
    assert isinstance(error, WholestepError) and "each needs what the other holds" in str(error)
    assert a.tolist() == b.tolist() == [2] * 4


def test_a_failed_call_does_not_rewind_another_threads_draws(pool):
    noisy, x = warm(lambda x: pause(x) + torch.rand(4), torch.ones(4)), torch.ones(4)
    with held(pool, noisy, x, then=lambda: 1 / 0) as failed:
        first = noisy(x)
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert not any(torch.equal(noisy(x), first) for _ in range(2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_its_parents_threads(pool):
    total, x = torch.zeros(4), torch.ones(4)
    writer = warm(lambda x: total.add_(pause(x)), x)
    with held(pool, writer, x):
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PATIENCE)
                os._exit(writer(x).tolist() != [2] * 4)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("device", ["cpu", "xla:cpu"])
def test_many_threads_on_loaded_programs(pool, tmp_path, device):
    """The writer keeps the two halves of its state equal, so a torn read would show."""
    weight, halves = torch.randn(256, 256), torch.zeros(2, 4096)

    def step(x):
        halves.add_(x.sum())
        return halves[0] - halves[1]

    for name, function in (("reader", lambda x: (x @ weight).tanh() @ weight), ("writer", step)):
        graph = ws.trace(function, torch.ones(8, 256), dynamic={0: {0: "n"}})
        ws.save(graph, tmp_path / name, targets=[])
    reader, writer = (ws.load(tmp_path / name, device) for name in ("reader", "writer"))
    inputs = [np.full((8 << i % 2, 256), i % 7 / 256, "float32") for i in range(200)]
    for x, found in zip(inputs, pool.map(reader, inputs), strict=True):
        np.testing.assert_allclose(found, np.tanh(x @ weight.numpy()) @ weight.numpy(), atol=1e-3)
    assert not any(map(np.any, pool.map(writer, inputs)))
    (name,) = writer.state.store.held
    assert (writer.state.read(name) == sum(x.sum() for x in inputs)).all()
    # One piece of code may serve both sizes.
    assert 1 <= ws.explain(reader).compilations == ws.explain(writer).compilations <= 2
