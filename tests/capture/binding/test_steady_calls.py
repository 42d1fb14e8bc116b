"""Repeated calls take shortcuts. Each change here comes after those have been taken."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import assert_same_story

import wholestep as ws
from support import compile_whole
from wholestep.capture.binding.fields import CELL
from wholestep.capture.binding.slots import Unchanged, keeps_length, keeps_value
from wholestep.errors import CaptureError, GuardError
from wholestep.ir.program.origins import Slot

KEPT = {
    "itself": lambda p: p.grad,
    "view": lambda p: p.grad[0],
    "detached": lambda p: p.grad.detach(),
    "numpy": lambda p: torch.from_numpy(p.grad.numpy()),
}
CHANGED = {
    "transposed": lambda p: p.grad.t_(),
    "data": lambda p: setattr(p.grad, "data", torch.ones(4, 4)),
    "replaced": lambda p: setattr(p, "grad", torch.ones(4, 4)),
    "dropped": lambda p: setattr(p, "grad", None),
    "scaled": lambda p: p.grad.mul_(3),
}


def backward_step(wrap, zeroing):
    model = nn.Linear(4, 4)

    def step(x):
        if zeroing == "inside":
            model.zero_grad()
        (model(x) * x.flip(1)).square().sum().backward()

    compiled = wrap(step)

    def call():
        if zeroing == "outside":
            model.zero_grad()
        compiled(torch.randn(3, 4))

    for _ in range(4):
        call()
    return model, call


@pytest.mark.parametrize("zeroing", ["inside", "outside", "never"])
@pytest.mark.parametrize("act", [*KEPT.values(), *CHANGED.values()], ids=[*KEPT, *CHANGED])
def test_a_gradient_that_the_user_keeps_or_changes_fares_as_in_eager(zeroing, act):
    def story(wrap):
        model, call = backward_step(wrap, zeroing)
        kept = act(model.weight)
        for _ in range(3):
            call()
            yield model, kept

    assert_same_story(story, "ndarray")


@pytest.mark.parametrize("zeroing", ["inside", "outside", "never"])
def test_gradients_that_nobody_keeps_stay_in_their_memory(zeroing):
    model, call = backward_step(lambda step: ws.compile(step, "ndarray"), zeroing)
    model.weight.grad.note = "the same tensor"
    address = model.weight.grad.data_ptr()
    call()
    assert (model.weight.grad.data_ptr(), model.weight.grad.note) == (address, "the same tensor")


def test_two_graphs_take_turns_with_the_same_gradients(lowered_device):
    def story(wrap):
        model, kept = nn.Linear(4, 4), []
        step = wrap(lambda x: (model.zero_grad(), model(x).square().sum().backward()))
        for turn in range(10):
            step(torch.randn(2 + turn % 2, 4))
            if turn in (5, 6):
                kept.append(model.weight.grad)
            yield model, kept

    assert_same_story(story, lowered_device, captures=2)


def test_a_negated_view_is_refused_after_plain_arguments():
    double = compile_whole(lambda x: x * 2, "ndarray")
    numbers = torch.randn(3, dtype=torch.complex64)
    double(numbers.imag)
    with pytest.raises(CaptureError, match="resolve_neg"):
        double(numbers.conj().imag)


def test_an_argument_of_another_kind_is_named():
    program = ws.compile(ws.trace(F.relu, torch.ones(2)), "ndarray")
    with pytest.raises(GuardError, match="argument 0 changed from a tensor to a NumPy array"):
        program(np.ones(2))


class Plain:
    def __init__(self):
        self.watched, self.other = object(), 0


def test_a_store_that_the_interpreter_has_specialized_is_seen():
    def store(thing, value):
        thing.watched = value

    things = [Plain() for _ in range(200)]
    for thing in things:
        unchanged = Unchanged(keeps_value(Slot(vars(thing), "watched", "watched")))
        assert unchanged.holds()
        store(thing, object())
        assert not unchanged.holds() and not unchanged.holds()


def test_only_the_watched_part_of_a_dict_counts():
    thing = Plain()
    guards = list(keeps_value(Slot(vars(thing), "watched", "watched")))
    unchanged = Unchanged(guards)
    thing.other, thing.new = 1, 2
    assert unchanged.holds()
    unchanged = Unchanged([*guards, keeps_length(vars(thing), "thing")])
    assert unchanged.holds()
    del thing.new
    assert not unchanged.holds()
    assert unchanged.violation() == "thing changed from 3 entries to 2"


def test_a_deleted_variable_is_a_change():
    variable = object()
    (cell,) = (lambda: variable).__closure__
    unchanged = Unchanged(keeps_value(Slot(cell, CELL, "variable")))
    assert unchanged.holds()
    del cell.cell_contents
    assert not unchanged.holds()
