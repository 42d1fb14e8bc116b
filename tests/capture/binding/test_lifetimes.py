"""A compiled step keeps no memory alive that eager would free."""

import copy
import gc
import weakref

import torch
import torch.nn.functional as F

import wholestep as ws
from support import assert_close, batch, state_of, trainer
from wholestep.runtime.call.checked import CheckedExecutable


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def test_gradients_that_the_user_kept_die_with_the_users_reference():
    twin, kept = trainer(), []
    step, weight = ws.compile(twin.step, "ndarray"), twin.model[0].weight
    for size in (2, 2, 2, 3, 3, 3, 4, 2, 3):
        step(*batch(size))
        kept += [weight.grad] * (len(kept) > 0 or size == 4)
    memories = list(map(memory_of, kept))
    assert all(memory() is not None for memory in memories)
    del kept
    assert [memory() is None for memory in memories] == [True, True, False]


def test_replaced_optimizer_state_is_not_kept_by_a_graph_that_no_longer_runs():
    twin = trainer()
    step = ws.compile(twin.step, "ndarray")
    step(*batch(2)), step(*batch(2)), step(*batch(3))
    gc.collect(), gc.collect()  # A capture leaves cycles, some of them behind tensors.
    old = memory_of(twin.optimizer.state[twin.model[0].weight]["exp_avg"])
    twin.optimizer.load_state_dict(copy.deepcopy(twin.optimizer.state_dict()))
    step(*batch(3))
    assert old() is None


def test_a_compiled_update_lets_eagers_gradients_die_at_zero_grad():
    eager, ours = trainer(), trainer()
    update = ws.compile(ours.optimizer.step, "ndarray")
    for turn in range(4):
        x, y = batch()
        F.cross_entropy(ours.model(x), y).backward()
        update(), eager.step(x, y)
        assert_close(state_of(ours), state_of(eager))
        if turn == 0:
            gc.collect()  # A capture leaves cycles.
        gradient = memory_of(ours.model[0].weight.grad)
        ours.optimizer.zero_grad()
        assert gradient() is None


def test_eagers_gradients_stay_bound_if_they_stay_in_place(monkeypatch):
    twin, binds, bind = trainer(lambda p: torch.optim.SGD(p, 0.1)), [], CheckedExecutable.bind
    monkeypatch.setattr(CheckedExecutable, "bind", lambda *x: binds.append(1) or bind(*x))
    update = ws.compile(twin.optimizer.step, "ndarray")
    for _ in range(6):
        twin.optimizer.zero_grad(set_to_none=False)
        twin.model(batch()[0]).sum().backward()
        update()
    assert len(binds) == 2


def test_an_argument_that_one_capture_with_named_dimensions_rejects_is_not_kept():
    step = ws.compile(
        lambda x: x * 2 if x.shape[0] > 4 else x + 1, "ndarray", dynamic={0: {0: "n"}}
    )
    step(torch.ones(3)), step(torch.ones(8))
    x = torch.ones(2)
    memory = memory_of(x)
    gc.disable()
    try:
        step(x)
        del x
        assert memory() is None and ws.explain(step).captures == 2
    finally:
        gc.enable()
