"""Threads, Ctrl-C, copies, worker processes and lifetimes."""

import copy
import gc
import io
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from twins import assert_same_story

import wholestep as ws
from support import (
    assert_close,
    assert_same_state,
    batch,
    compile_whole,
    small_model,
    state_of,
    trainer,
)
from wholestep.compilation import MAX_CAPTURES_KEPT
from wholestep.errors import WholestepWarning


def test_inference_from_several_threads(lowered_device):
    model = small_model()
    compiled, inputs = ws.compile(model, lowered_device), [batch(2 + i % 2)[0] for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compiled, inputs)), list(map(model, inputs)))
    assert ws.explain(compiled).captures == 2


def test_steps_from_several_threads_run_one_after_another(lowered_device):
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step = ws.compile(ours.step, lowered_device)
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda _: step(x, y), range(12)))
    assert_close(sorted(losses, reverse=True), [eager.step(x, y) for _ in range(12)])
    assert_same_state(ours, eager)


def interrupted(call, after_lines):
    """Raises SIGINT in this process at the given line of the call. False if it had fewer."""
    left = after_lines

    def count(frame, event, arg):
        nonlocal left
        left -= event == "line"
        if left == 0:
            sys.settrace(None)
            left = -1
            # Not `raise_signal`: the handler must be given the traced frame, and not this one.
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return count

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(count)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    return False


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals")
def test_ctrl_c_leaves_the_state_wholly_before_or_after_the_step(lowered_device):
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step = ws.compile(ours.step, lowered_device)
    step(x, y), eager.step(x, y)
    lines, outcomes = 1, set()
    while interrupted(lambda: step(x, y), lines):
        counts = [int(t.optimizer.state[t.model[0].bias]["step"]) for t in (ours, eager)]
        outcomes.add(counts[0] - counts[1])
        if counts[0] != counts[1]:
            eager.step(x, y)
        assert_same_state(ours, eager)
        lines += 1 + lines // 4
    assert outcomes == {0, 1}


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals")
def test_ctrl_c_during_capture_changes_nothing():
    eager, ours, (x, y) = trainer(), trainer(), batch()
    ws.trace(ours.step, x, y)
    before, lines = state_of(ours), 1
    while interrupted(lambda: ws.trace(ours.step, x, y), lines):
        assert_close(state_of(ours), before)
        assert "item" not in vars(torch.Tensor)
        lines += 1 + lines // 2
    assert_close(ws.compile(ours.step, "ndarray")(x, y), eager.step(x, y))


def reloaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_independent_of_the_trained_model(lowered_device, duplicate):
    def story(wrap):
        twin = trainer()
        step, predict, (x, y) = wrap(twin.step), wrap(twin.model), batch()
        step(x, y), predict(x)
        model, optimizer, compiled = map(duplicate, (twin.model, twin.optimizer, predict))
        step(x, y)
        yield model.state_dict(), optimizer, compiled(x), predict(x)

    assert_same_story(story, lowered_device)


def test_converting_the_model_between_calls(lowered_device):
    def story(wrap):
        twin = trainer(lambda p: torch.optim.SGD(p, 0.1))
        step, (x, y) = wrap(twin.step), batch()
        for dtype in torch.float32, torch.float64, torch.float32:
            twin.model.to("cpu", dtype)
            yield step(x.to(dtype), y), twin.model

    assert_same_story(story, lowered_device, captures=2, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_beside_a_compiled_step():
    def story(wrap):
        twin = trainer()
        step, data = wrap(twin.step), torch.utils.data.TensorDataset(*batch(16))
        for _ in range(2):
            for x, y in torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=1):
                yield step(x, y), twin.model

    assert_same_story(story, "cpu", captures=1)


def test_dropping_a_compiled_function_frees_it_and_leaves_the_model_usable(lowered_device):
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step = ws.compile(ours.step, lowered_device)
    for _ in range(2):
        step(x, y), eager.step(x, y)
    (caller,) = step.variants.callers
    held = [weakref.ref(thing) for thing in (step, caller, caller.program)]
    del step, caller
    gc.collect()
    assert [ref() for ref in held] == [None] * 3
    assert_close(ours.step(x, y), eager.step(x, y))
    assert_same_state(ours, eager)


def test_nothing_keeps_a_dropped_model_or_an_old_argument_alive(lowered_device):
    twin, (x, y) = trainer(), batch()
    step = ws.compile(twin.step, lowered_device)
    step(x, y)
    argument, weight = weakref.ref(x), weakref.ref(twin.model[0].weight)
    del x
    step(*batch())
    gc.collect()
    assert argument() is None
    del step, twin
    gc.collect()
    assert weight() is None


def test_recurring_captures_warn_once_and_are_not_all_kept():
    f = compile_whole(torch.sum, "ndarray", dynamic=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [f(torch.ones(size)) for size in range(60)] == list(range(60))
    (warning,) = caught
    assert warning.category is WholestepWarning and warning.filename == __file__
    assert "shape of argument 0" in str(warning.message)
    assert len(f.variants.callers) == MAX_CAPTURES_KEPT


def test_a_long_chain_meets_no_recursion_limit():
    def chain(x):
        for _ in range(sys.getrecursionlimit()):
            x = x.sin()
        return x

    def f(x):
        return torch.autograd.grad(chain(x).sum(), x)

    x = torch.ones(2, requires_grad=True)
    assert_close(ws.compile(f, "ndarray")(x), f(x))
