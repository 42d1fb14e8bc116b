"""The block form: what it records, and that recording changes nothing."""

import math
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, state_of, trainer

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.2),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def clipped_step(twin, x, y):
    twin.optimizer.zero_grad()
    loss = F.cross_entropy(twin.model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(twin.model.parameters(), 0.3)
    twin.optimizer.step()
    return loss


def record(twin):
    x0, y0 = batch()
    with ws.CaptureDevice().capture_scope() as scope:
        x, y = scope.input(x0), scope.input(y0)
        return scope.complete(inputs=[x, y], outputs=[clipped_step(twin, x, y)])


@pytest.mark.parametrize("form", ["block", "function", "trace"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scheduled_and_clipped_step_is_captured_and_compiled_once(name, form):
    eager, ours = trainer(OPTIMIZERS[name]), trainer(OPTIMIZERS[name])
    schedulers = [torch.optim.lr_scheduler.StepLR(t.optimizer, 1, 0.7) for t in (eager, ours)]

    def function(x, y):
        return (clipped_step(ours, x, y),)

    targets = {"block": lambda: record(ours), "trace": lambda: ws.trace(function, *batch())}
    step = ws.compile(
        targets.get(form, lambda: function)(), "cpu" if form == "block" else "ndarray"
    )
    for _ in range(4):
        x, y = batch()
        assert_close(step(x, y), (clipped_step(eager, x, y),))
        assert_same_state(ours, eager)
        for scheduler in schedulers:
            scheduler.step()
    assert (ws.explain(step).captures, ws.explain(step).compilations) == (1, 1)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_recording_changes_no_tensor_optimizer_or_generator(steps_before):
    twin = trainer(
        make_model=lambda: nn.Sequential(nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 3))
    )
    for _ in range(steps_before):
        twin.step(*batch())
    x0, y0 = batch()
    tensors = [*twin.model.parameters(), *twin.model.buffers(), x0]

    def identities():
        return [(id(t.grad), t._version, t.data_ptr(), t.grad_fn, type(t)) for t in tensors]

    state, found, generator = state_of(twin), identities(), torch.get_rng_state()
    groups = twin.optimizer.state_dict()["param_groups"]
    with ws.CaptureDevice().capture_scope() as scope:
        x, y = scope.input(x0), scope.input(y0)
        scope.complete(inputs=[x, y], outputs=[clipped_step(twin, x.mul_(2), y)])
    assert_close(state_of(twin), state, rtol=0, atol=0)
    assert identities() == found
    assert twin.optimizer.state_dict()["param_groups"] == groups
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("fails", [False, True])
def test_recording_leaves_no_patch_behind(fails):
    twin = trainer()
    owners = [
        *(torch, torch.Tensor, torch.autograd, torch.random, torch.cuda, torch.compiler),
        *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, nn.BatchNorm1d),
        *(math, random, np.random, torch.optim.swa_utils.AveragedModel),
    ]
    record(trainer())  # The first use of an optimizer makes torch import more of itself.
    before = [dict(vars(owner)) for owner in owners]
    if fails:
        with pytest.raises(ZeroDivisionError), ws.CaptureDevice().capture_scope():
            clipped_step(twin, *batch()) + 1 / 0
    else:
        record(twin)
    for owner, old in zip(owners, before, strict=True):
        assert [k for k, v in vars(owner).items() if old.get(k, None) is not v] == []
    assert not twin.optimizer.state
    assert all(p.grad is None for p in twin.model.parameters())


def never_clear(model):
    pass


def zero_in_place(model):
    model.zero_grad(set_to_none=False)


def zero_by_hand(model):
    for p in model.parameters():
        if p.grad is not None:
            p.grad.zero_()


def drop_by_hand(model):
    for p in model.parameters():
        if p.grad is not None:
            p.grad = None


@pytest.mark.parametrize("clear", [never_clear, zero_in_place, zero_by_hand, drop_by_hand])
def test_the_gradients_of_a_graphs_first_call_do_not_trip_it(clear):
    def step(twin, x, y):
        clear(twin.model)
        F.cross_entropy(twin.model(x), y).backward()
        twin.optimizer.step()

    eager, ours, (x, y) = trainer(), trainer(), batch()
    with ws.CaptureDevice().capture_scope() as scope:
        step(ours, x, y)
        graph = scope.complete(inputs=[], outputs=[])
    program = ws.compile(graph, "ndarray")
    for _ in range(3):
        program(), step(eager, x, y)
        assert_same_state(ours, eager)


def test_a_graph_prints_as_its_ir():
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(ws.Spec((2, 3), torch.float64))
        graph = scope.complete(inputs=[x], outputs=[x.tanh()])
    assert isinstance(graph, ws.CapturedGraph)
    assert "tanh" in str(graph)
    assert "test_scope.py" in str(graph)


def test_inputs_take_the_order_that_complete_gives_them(lowered_device):
    example = torch.ones(3)
    with ws.CaptureDevice().capture_scope() as scope:
        a, b, unused = scope.input(example), scope.input(example), scope.input(example)
        scope.input(example)
        graph = scope.complete(inputs=[unused, b, a], outputs=[a - b, a, (a * b).sum().item()])
    p, q = torch.randn(3), torch.randn(3)
    assert_close(ws.compile(graph, lowered_device)(example, p, q), (q - p, q, (p * q).sum().item()))


def test_a_block_may_have_no_inputs_and_no_outputs(lowered_device):
    count = torch.zeros(2)
    with ws.CaptureDevice().capture_scope() as scope:
        count += 1
        graph = scope.complete(inputs=[], outputs=[])
    program = ws.compile(graph, lowered_device)
    assert program() == program() == ()
    assert count.tolist() == [2, 2]


def test_a_block_can_return_a_parameter_and_its_gradient():
    weight = nn.Parameter(torch.ones(3))
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(ws.Spec((3,)))
        (weight * x).sum().backward()
        graph = scope.complete(inputs=[x], outputs=[weight.grad, weight])
    program = ws.compile(graph, "ndarray")
    for calls in (1, 2):
        grad, same = program(torch.arange(3.0))
        assert_close(grad, torch.arange(3.0) * calls)
        assert same is weight


def test_a_block_can_differentiate_with_respect_to_an_input():
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(torch.ones(3, requires_grad=True))
        x.square().sum().backward()
        graph = scope.complete(inputs=[x], outputs=[x.grad])
    given = torch.arange(3.0, requires_grad=True)
    assert_close(ws.compile(graph, "ndarray")(given), (2 * given.detach(),))
    assert_close(given.grad, 2 * given.detach())


def test_a_block_may_keep_its_intermediate_values_in_its_own_variables():
    parts, named = [], {}
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(ws.Spec((2,)))
        for power in (1, 2):
            parts.append(x**power)
        named["total"] = sum(parts)
        graph = scope.complete(inputs=[x], outputs=[*parts, named["total"]])
    assert ws.compile(graph, "ndarray")(torch.tensor([2.0, 3.0]))[-1].tolist() == [6, 12]


def test_one_graph_can_be_compiled_for_two_devices():
    eager, ours = trainer(), trainer()
    graph = record(ours)
    programs = [ws.compile(graph, name) for name in ("ndarray", "cpu")]
    for program in programs * 2:
        x, y = batch()
        assert_close(program(x, y), (clipped_step(eager, x, y),))
    assert_same_state(ours, eager)


def test_a_graph_goes_on_from_eager_steps_taken_after_its_capture():
    eager, ours = trainer(OPTIMIZERS["momentum"]), trainer(OPTIMIZERS["momentum"])
    program = ws.compile(record(ours), "ndarray")
    for run in (lambda x, y: clipped_step(ours, x, y), program) * 2:
        x, y = batch()
        run(x, y)
        clipped_step(eager, x, y)
    assert_same_state(ours, eager)


def test_a_device_is_reusable_also_after_an_exception():
    recorder = ws.CaptureDevice()
    for factor in (2, 3):
        with pytest.raises(KeyError), recorder.capture_scope():
            raise KeyError
        with recorder.capture_scope() as scope:
            x = scope.input(ws.Spec((1,)))
            graph = scope.complete(inputs=[x], outputs=[x * factor])
        assert ws.compile(graph, "ndarray")(torch.ones(1))[0].item() == factor


def test_two_devices_capture_on_two_threads_while_a_third_runs_eagerly():
    twins, eager = [trainer(), trainer()], trainer()
    x0, y0 = batch()
    together, graphs = threading.Barrier(3, timeout=600), {}

    def work(index):
        with ws.CaptureDevice().capture_scope() as scope:
            x, y = scope.input(x0), scope.input(y0)
            together.wait()
            loss = clipped_step(twins[index], x, y)
            together.wait()
            graphs[index] = scope.complete(inputs=[x, y], outputs=[loss])

    threads = [threading.Thread(target=work, args=(index,)) for index in (0, 1)]
    for thread in threads:
        thread.start()
    together.wait()
    torch.manual_seed(random.randrange(9))
    expected = clipped_step(eager, x0, y0).item()
    together.wait()
    for thread in threads:
        thread.join()
    for index, twin in enumerate(twins):
        assert_close(
            ws.compile(graphs[index], "ndarray")(x0, y0)[0].item(), expected, rtol=1e-5, atol=0
        )
        assert_same_state(twin, eager)
