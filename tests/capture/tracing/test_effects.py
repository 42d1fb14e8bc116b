"""Each call's effects happen once, in order and with real values, at whichever level it runs."""

import contextlib
import io
import logging
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import wholestep as ws
from support import (
    assert_same_state,
    batch,
    compile_whole,
    needs_torchscript,
    state_of,
    trainer,
    unseen,
)
from wholestep import errors


def effects(out):
    items, draws, array, lock = iter(range(99)), random.Random(0), np.zeros(2), threading.Lock()
    logger = logging.Logger("effects")
    logger.addHandler(logging.StreamHandler(out))

    def locked(x):
        with lock:
            return 1

    return {
        "calls print": lambda x: print("step", file=out),
        "calls out.write": lambda x: out.write("step"),
        "tensor": lambda x: out.write(f"{x}"[:7] + repr(x.sum().item())[:3]),
        "logs a message": lambda x: logger.warning("step"),
        "calls time.time": lambda x: time.time() > 0,
        "from an iterator": lambda x: next(items),
        "from an iterator, the range_iterator": lambda x: next(zip(items, "a", strict=False)),
        "random generator": lambda x: draws.random(),
        "writes to a NumPy array": lambda x: np.add(array, 1, out=array).tolist(),
        "enters lock": locked,
        "calls print, which": lambda x: list(map(print, ["a"])) and None,
        "calls print, which has": lambda x: x.register_hook(print) and x.sum().backward(),
        "leaves a mode on": lambda x: (
            torch.set_grad_enabled(True) and torch.set_default_dtype(torch.float64)
        ),
    }


@pytest.fixture(autouse=True)
def _default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("cause", effects(io.StringIO()))
def test_an_effect_moves_the_step_down_and_happens_once(told_twice, cause):
    def story(wrap):
        out, log = io.StringIO(), []
        effect = effects(out)[cause]

        @wrap
        def step(x):
            log.append("before")
            try:
                return effect(x * 2)
            finally:
                log.append("after")

        for _ in range(3):
            yield step(torch.ones(2, requires_grad=True)), log, out.getvalue()
            torch.set_default_dtype(torch.float32)

    told_twice(story, split=cause)


@pytest.mark.parametrize("cause", effects(io.StringIO()))
def test_with_whole_it_raises_and_nothing_has_happened(cause, capsys):
    out, log = io.StringIO(), []
    effect = effects(out)[cause]
    step = compile_whole(lambda x: (log.append(1), effect(x * 2)), "ndarray")
    with pytest.raises(errors.CaptureError, match=cause):
        step(torch.ones(2, requires_grad=True))
    assert (log, out.getvalue(), capsys.readouterr().out) == ([], "", "")
    assert torch.get_default_dtype() is torch.float32


def swallowed(x):
    try:
        scale = x.tolist()[0]
    except Exception:
        scale = 1.0
    return x / scale


def suppressed(x):
    with contextlib.suppress(BaseException):
        return x[x > 0].numpy()
    return x


def retried_for_ever(x):
    while True:
        try:
            return x * x.tolist()[0]
        except Exception:
            continue


@pytest.mark.parametrize("function", [swallowed, suppressed, retried_for_ever])
def test_no_handler_swallows_a_refusal(told_twice, function):
    x = torch.tensor([2.0, -4.0])
    for capture in (lambda: ws.trace(function, x), lambda: compile_whole(function, "ndarray")(x)):
        with pytest.raises(errors.CaptureError):
            capture()
    with pytest.raises(errors.CaptureError), ws.CaptureDevice().capture_scope() as scope:
        function(scope.input(x))
        scope.complete(inputs=[], outputs=[])
    told_twice(lambda wrap: [torch.as_tensor(wrap(function)(x))], split="is not one graph")


def test_a_step_that_prints_now_and_then_is_whole_on_its_other_calls(capsys):
    n = 0

    @ws.compile(device="ndarray")
    def step(x):
        nonlocal n
        if n % 10 == 0:
            print(n)
        n += 1
        return x * n

    levels = []
    with pytest.warns(errors.WholestepWarning, match="calls print") as caught:
        for call in range(1, 61):
            assert step(torch.ones(())).item() == call
            levels.append(not ws.explain(step).splits)
    assert levels == [call % 10 != 0 for call in range(60)] and len(caught) == 1
    assert capsys.readouterr().out.split() == ["0", "10", "20", "30", "40", "50"]


def test_a_step_that_keeps_being_captured_stops(told_twice):
    def story(wrap):
        losses = [0.0]
        step = wrap(lambda x: (losses.append(x.sum().item()), x * sum(losses))[1])
        for _ in range(30):
            yield step(torch.randn(2))

    assert told_twice(story, split="keeps being captured").captures <= 11


def test_an_error_of_the_steps_own_changes_nothing_and_is_no_cause_to_split():
    ours, theirs = trainer(), trainer()
    step, (x, y) = ws.compile(ours.step, "ndarray"), batch()
    step(x, y), theirs.step(x, y)
    with pytest.raises(ValueError, match="batch_size"):
        step(x, y[:3])
    assert_same_state(ours, theirs)
    step(x, y), theirs.step(x, y)
    assert_same_state(ours, theirs)
    assert ws.explain(step).pieces == 1


def test_a_step_that_counts_and_raises_has_counted(told_twice):
    def story(wrap):
        twin, calls = trainer(), 0

        @wrap
        def step(x, y):
            nonlocal calls
            calls += 1
            if calls == 3:
                raise KeyError("the third")
            twin.step(x, y)

        for _ in range(5):
            with contextlib.suppress(KeyError):
                step(*batch())
            yield calls, state_of(twin)

    told_twice(story)


def test_a_number_that_cannot_be_symbolic_is_guarded(told_twice):
    def story(wrap):
        n = 0
        step = wrap(lambda x: x * (~n).bit_length() + (n << 1))
        for n in (1, 5, 1, 5):  # noqa: B007
            yield step(torch.ones(2))

    told_twice(story, captures=2)


def on_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def test_another_threads_writes_during_a_capture_are_not_the_steps():
    server = nn.Linear(2, 2).requires_grad_(False)
    server.latest, server.jobs, server.done = torch.zeros(1), [torch.ones(1)], []

    def meddle():
        server.latest = torch.ones(1)
        server.jobs.append(server.jobs.pop() * 2)
        server.done.append("theirs")

    def serve(x):
        server.done.append("ours")
        unseen(on_another_thread, meddle)
        return server(x)

    step = compile_whole(serve, "ndarray")
    step(torch.ones(2))
    server.latest = kept = torch.full((1,), 7.0)
    step(torch.ones(2))
    assert server.latest is kept and server.done == ["theirs", "ours", "ours"]
    assert len(server.jobs) == ws.explain(step).captures == 1


@needs_torchscript
def test_other_threads_see_no_stand_in_and_no_patch_during_a_capture():
    twin, losses, n, seen = trainer(), [], 0, []
    twin.step(*batch())
    weight, draw = twin.model[0].weight, random.random
    grad, moment = weight.grad, twin.optimizer.state[weight]["exp_avg"]

    def look():
        group, state = twin.optimizer.param_groups[0], twin.optimizer.state[weight]
        seen.append([weight.grad is grad, type(group["lr"]), state["exp_avg"] is moment, n])
        seen.append([losses.copy(), hasattr(twin, "last"), random.random is draw])
        seen.append([torch.random.default_generator is torch.default_generator, len(group)])
        seen.append([torch.tensor([1.0]).item(), torch.jit.script(nn.ReLU())(weight).shape])

    def step(x, y):
        nonlocal n
        n += 1
        twin.last = twin.step(x, y)
        losses.append(twin.last.item())
        unseen(on_another_thread, look)

    look()
    compile_whole(step, "ndarray")(*batch())
    assert len(seen) >= 8 and seen == seen[:4] * (len(seen) // 4)
    assert n == len(losses) == 1
