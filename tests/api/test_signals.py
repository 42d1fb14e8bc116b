"""A signal's handler sees the state wholly before or wholly after a step, and can end any loop."""

import functools
import io
import os
import signal
import sys
import threading
import traceback

import jax
import pytest
import torch
from torch._higher_order_ops import scan

import wholestep as ws
from support import assert_close, assert_same_state, batch, state_of, trainer, unseen
from wholestep.ir.interrupts import Uninterrupted
from wholestep.runtime.artifact import weights
from wholestep.runtime.backends.cpu import kept, llvm
from wholestep.runtime.backends.cpu.loaded import Frame
from wholestep.runtime.backends.cpu.workers import Workers
from wholestep.runtime.backends.xla import stoppable

pytestmark = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals"
)


@pytest.fixture
def handle():
    before = {}

    def handle(number, handler):
        before.setdefault(number, signal.signal(number, handler))

    yield handle
    for number, handler in before.items():
        signal.signal(number, handler)


def leave(number, frame):
    sys.exit(number)


@pytest.mark.parametrize("warm_calls", [0, 2])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGALRM", "SIGUSR1", "SIGRTMAX"])
def test_a_handler_that_raises_finds_the_step_whole(handle, monkeypatch, name, warm_calls):
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step, number, run = ws.compile(ours.step, "cpu"), getattr(signal, name), Frame.call
    for _ in range(warm_calls):
        step(x, y), eager.step(x, y)
    eager.step(x, y)
    handle(number, handler := lambda *given: (assert_same_state(ours, eager), leave(*given)))
    monkeypatch.setattr(Frame, "call", lambda *given: (run(*given), signal.raise_signal(number)))
    with pytest.raises(SystemExit):
        step(x, y)
    assert_same_state(ours, eager)
    assert signal.getsignal(number) is handler


def test_a_handler_may_end_a_call_that_only_reads_and_the_next_one_works(handle, monkeypatch):
    compiled, execute = ws.compile(torch.neg, "xla:cpu"), jax.stages.Compiled.__call__
    compiled(torch.ones(2))
    handle(signal.SIGALRM, lambda *_: 1 / 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        interrupt = functools.partial(signal.raise_signal, signal.SIGALRM)
        patch.setattr(jax.stages.Compiled, "__call__", lambda *x: (execute(*x), interrupt()))
        compiled(torch.ones(2))
    assert compiled(torch.ones(2)).tolist() == [-1, -1]


def test_each_held_handler_runs_once_even_if_another_raises(handle):
    seen = []
    handle(signal.SIGUSR1, leave), handle(signal.SIGUSR2, lambda number, _: seen.append(number))
    with pytest.raises(SystemExit), Uninterrupted():
        with Uninterrupted():
            for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR2:
                signal.raise_signal(number)
        seen.append("the end of the block")
    assert seen == ["the end of the block", signal.SIGUSR2]


def test_a_handler_that_the_block_sets_stays(handle):
    handle(signal.SIGUSR1, leave)
    with Uninterrupted():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN


def time_out(*_):
    raise TimeoutError("too late")


def strike(monkeypatch, owner, name):
    """A signal arrives at the next call of that function."""
    original = getattr(owner, name)

    def struck(*given):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGALRM)
        return original(*given)

    monkeypatch.setattr(owner, name, struck)


def struck_in_capture(twin, catches=()):
    signals = [signal.SIGALRM]

    def send():
        while signals:
            signal.raise_signal(signals.pop())

    def step(x, y):
        loss = twin.step(x, y)
        try:
            unseen(send)
            return loss + 0
        except catches:
            return -loss

    return ws.compile(step, "ndarray")


@pytest.mark.parametrize("warm_calls", [0, 1])
def test_a_handler_saves_a_checkpoint_during_a_capture(handle, warm_calls):
    eager, ours, (x, y), file = trainer(), trainer(), batch(), io.BytesIO()
    for _ in range(warm_calls):
        ours.step(x, y), eager.step(x, y)
    before = state_of(ours)
    handle(signal.SIGALRM, lambda *_: torch.save(state_of(ours), file))
    assert_close(struck_in_capture(ours)(x, y), eager.step(x, y))
    assert_close(torch.load(io.BytesIO(file.getvalue())), before)
    assert_same_state(ours, eager)


@pytest.mark.parametrize("catches", [(), Exception, BaseException])
def test_a_handlers_error_is_not_taken_for_the_captures(handle, catches):
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step = struck_in_capture(ours, catches)
    handle(signal.SIGALRM, time_out)
    with pytest.raises(TimeoutError, match="too late"):
        step(x, y)
    assert_same_state(ours, eager)
    assert_close(step(x, y), eager.step(x, y))
    assert ws.explain(step).captures == 1


@pytest.mark.parametrize("place", [(weights, "read_tensor"), (llvm, "_target_machine")])
def test_a_handlers_error_is_not_taken_for_a_files(handle, monkeypatch, tmp_path, place):
    weight = torch.ones(3)
    ws.save(ws.trace(lambda x: x * weight, torch.ones(3)), tmp_path / "f.wstep")
    handle(signal.SIGALRM, time_out), strike(monkeypatch, *place)
    with pytest.raises(TimeoutError, match="too late"):
        ws.load(tmp_path / "f.wstep")
    assert signal.getsignal(signal.SIGALRM) is time_out


@pytest.mark.parametrize("place", [(llvm, "_target_machine"), (kept.Results, "lend")])
def test_a_handler_waits_where_a_finalizer_could_drop_its_error(handle, monkeypatch, place):
    """That is within llvmlite, and while frozen weights are packed anew."""
    weight, x, frames = torch.randn(64, 64), torch.randn(4, 64), []
    compiled = ws.compile(lambda x: x @ weight, "cpu", options=ws.Options(frozen=True))
    if place[0] is not llvm:
        compiled(x), weight.add_(1)
    handle(signal.SIGALRM, lambda *_: frames.extend(traceback.extract_stack()))
    strike(monkeypatch, *place)
    assert_close(compiled(x), x @ weight)
    assert frames and "struck" not in [frame.name for frame in frames]


def test_a_handler_saves_a_program_during_a_compilation(handle, monkeypatch, tmp_path):
    x, path = torch.randn(3), tmp_path / "f.wstep"
    graph = ws.trace(torch.cos, x)
    handle(signal.SIGALRM, lambda *_: ws.save(graph, path)), strike(monkeypatch, Workers, "add")
    assert_close([ws.compile(torch.sin, "cpu")(x), ws.load(path)(x)], [x.sin(), x.cos()])


def halved(x):
    """It never ends for a NaN."""
    return torch.while_loop(lambda x: x.sum() != 0, lambda x: (x / 2,), (x,))[0]


def nested(x):
    def body(i, y):
        return i + 1, torch.cond(i > 0, lambda: halved(y), lambda: y + 1)

    return torch.while_loop(lambda i, y: i < 3, body, (torch.tensor(0), x))[1]


def scanned(x):
    return scan(lambda y, row: (halved(y + row), row), x, torch.ones(2, 3))[0]


def soon(number):
    threading.Timer(0.3, os.kill, (os.getpid(), number)).start()


@pytest.mark.parametrize("device", ["cpu", "xla:cpu", "ndarray", "tch"])
@pytest.mark.parametrize("loop", [halved, nested, scanned])
def test_ctrl_c_ends_an_endless_loop_and_nothing_changes(device, loop):
    small, large = torch.zeros(3), torch.zeros(4096)

    def step(x):
        small.add_(1), large.add_(1)
        return loop(x) + 1

    compiled = ws.compile(step, device)
    for calls in 1, 2:
        assert compiled(torch.ones(3)).tolist() == [1] * 3
        with pytest.raises(KeyboardInterrupt):
            soon(signal.SIGINT)
            compiled(torch.tensor([1, 2, torch.nan]))
        assert small.unique().tolist() == large.unique().tolist() == [calls]


def test_a_loop_between_kernels_and_in_stored_code_can_be_ended(handle, tmp_path):
    weight = torch.eye(256)
    graph = ws.trace(lambda x: halved((x @ weight)[0, :2]) + 1, torch.ones(256, 256))
    ws.save(graph, tmp_path / "f.wstep", targets=["cpu", "xla:cpu"])
    handle(signal.SIGTERM, leave)
    for device in "cpu", "xla:cpu":
        program = ws.load(tmp_path / "f.wstep", device)
        with pytest.raises(SystemExit):
            soon(signal.SIGTERM)
            program(torch.full((256, 256), torch.nan))
        assert program(torch.ones(256, 256)).tolist() == [1, 1]
        assert ws.explain(program).compilations == 0 < ws.explain(program).launches


@pytest.mark.parametrize("raises_at_the_end", [False, True])
def test_a_long_loop_updates_the_state_once(handle, monkeypatch, raises_at_the_end):
    """Handlers that return do not disturb it, and one that raises too late leaves it whole."""
    state, calls = {"total": torch.zeros(4096)}, torch.zeros(())

    def step(n):
        count = torch.while_loop(lambda i: i < n, lambda i: (i + 1,), (torch.tensor(0),))[0]
        calls.add_(1)
        state["total"] = state["total"] + count

    compiled, seen = ws.compile(step, "xla:cpu"), []
    handle(signal.SIGUSR1, leave if raises_at_the_end else lambda *_: seen.append(1))
    wait = stoppable.futures.wait

    def wait_and_signal(running, seconds):
        monkeypatch.undo()
        wait(running, None if raises_at_the_end else 0)
        signal.raise_signal(signal.SIGUSR1)
        return wait([], 0)

    monkeypatch.setattr(stoppable.futures, "wait", wait_and_signal)
    try:
        compiled(torch.tensor(1_000_000))
    except SystemExit:
        seen.append(1)
    compiled(torch.tensor(5))
    assert_close((state["total"], calls), (torch.full((4096,), 1_000_005.0), torch.tensor(2.0)))
    assert seen == [1]
