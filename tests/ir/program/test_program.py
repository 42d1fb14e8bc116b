"""A program's signature, guards and effects are data, which a capture and a file both give."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import wholestep as ws
from wholestep.capture.binding.captured import CapturedGraph
from wholestep.capture.binding.guards import batched
from wholestep.errors import ArtifactError, GuardError
from wholestep.ir.program.guards import Guard
from wholestep.ir.program.program import Program


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.hidden, self.scale = nn.Parameter(torch.ones(2)), torch.zeros(2), 2.0

    def forward(self, x, *, power):
        self.hidden = (self.hidden + x * self.weight * self.scale).detach()
        x.mul_(2)
        return {"total": self.hidden.sum().item(), "x": x**power}


def traced():
    return ws.trace(Recurrent(), torch.ones(2), kwargs={"power": 3})


def lines_of(program):
    return [line.strip() for line in str(program).splitlines()]


def test_a_captured_program_prints_its_signature_guards_and_effects():
    lines = lines_of(traced().program)
    assert lines[0] == "program(arg0, *, power):"
    assert {
        "takes arg0: tensor 0 <torch.float32[2] on cpu>",
        "takes power: 3",
        "takes Recurrent.hidden: tensor 1 <torch.float32[2] on cpu>",
        "written argument x: tensor 0 of the call",
        "state Recurrent.weight: a fixed tensor",
        "guard Recurrent.scale == 2.0",
        "guard Recurrent.weight is the same Parameter",
        "effect Recurrent.hidden = tensor 1",
        "return ('total', 'x')(output 0.item(), tensor 0)",
    } <= set(lines)
    assert any(line.startswith("guard grad mode is True") for line in lines)
    assert any(line.startswith("write x <- output") for line in lines)


def test_a_saved_program_is_the_same_kind_of_data_with_names_for_objects(tmp_path):
    ws.save(traced(), tmp_path / "f.wstep", targets=[])
    program = ws.load(tmp_path / "f.wstep", "ndarray").traced
    assert type(program) is Program and not program.guards and not program.effects
    assert {
        "program(x, *, power):",
        "written state Recurrent.hidden: the saved Recurrent.hidden",
    } <= set(lines_of(program))


def test_an_optimizer_and_its_numbers_print():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9, nesterov=True)
    text = str(ws.trace(lambda: (weight.sum().backward(), optimizer.step())).program)
    assert "number: SGD's group entry 'lr'" in text
    assert "guard SGD has the same parameters and entries" in text and "nesterov is True" in text


@dataclasses.dataclass(eq=False)
class Switch(Guard):
    is_on: bool = True

    def violation(self, leaves):
        return None if self.is_on else "the switch is off"

    def __str__(self):
        return "the switch is on"


def test_a_new_guard_is_written_once_and_serves_calls_saving_and_printing(tmp_path):
    switch, graph = Switch(), ws.trace(lambda x: x + 1, torch.ones(1))
    guards = [*graph.program.guards, switch]
    graph = CapturedGraph(dataclasses.replace(graph.program, guards=guards), batched(guards), [])
    compiled = ws.compile(graph, "ndarray")
    assert compiled(torch.ones(1)) == 2 and "guard the switch is on" in lines_of(graph.program)
    switch.is_on = False
    with pytest.raises(GuardError, match="the switch is off"):
        compiled(torch.ones(1))
    with pytest.raises(GuardError, match="the switch is off"):
        ws.save(graph, tmp_path / "f.wstep")


def test_a_file_refuses_a_result_that_is_the_users_own_list_of_tensors(tmp_path):
    held = [torch.ones(2)]
    graph = ws.trace(lambda x: (x + 1, held), torch.ones(2))
    with pytest.raises(ArtifactError, match=r"list\(tensors\)"):
        ws.save(graph, tmp_path / "f.wstep")


def test_a_changed_attribute_is_reported_before_the_rebound_state_that_changed_with_it():
    model, x = Recurrent(), torch.ones(2)
    step = ws.compile(model, "ndarray")
    step(x, power=1)
    model.scale, model.hidden = 3.0, torch.zeros(1)
    step(x, power=1)
    assert ws.explain(step).causes[1] == "Recurrent.scale changed from 2.0 to 3.0"


def test_an_array_in_place_of_a_dict_is_an_ordinary_mismatch(recwarn):
    step = ws.compile(lambda _: torch.ones(1), "ndarray")
    step({"a": 1, "b": 2}), step(np.ones(2))
    assert ws.explain(step).causes[1] == "argument 0 changed from a container to a NumPy array"
    assert not [x for x in recwarn if "Data type alias" in str(x.message)]
