"""Plain Python values inside a module, and variables that only later hold tensors."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from twins import assert_same_story

import wholestep as ws


class Configured(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.history = factor, []
        self.table, self.weights, self.flags = {"inner": {"rate": 1.0}}, [1.0, 2.0], set()
        self.array, self.config = np.ones(3), SimpleNamespace(loss=SimpleNamespace(scale=1.0))

    def forward(self, x):
        return x * self.factor(self)


@pytest.mark.parametrize(
    ("factor", "change"),
    [
        (lambda m: m.table.get("new", 1), lambda m: m.table.update(new=3)),
        (lambda m: sum(m.table["inner"].values()), lambda m: m.table["inner"].update(rate=3)),
        (lambda m: m.weights[1], lambda m: m.weights.reverse()),
        (lambda m: sum(m.weights), lambda m: m.weights.append(1.0)),
        (lambda m: 1 + ("double" in m.flags), lambda m: m.flags.add("double")),
        (lambda m: float(m.array[0]), lambda m: m.array.fill(3)),
        (lambda m: m.config.loss.scale, lambda m: setattr(m.config.loss, "scale", 3)),
    ],
)
def test_a_change_within_what_a_module_reads_is_seen(factor, change):
    def story(wrap):
        module = Configured(factor)
        compiled = wrap(module)
        for index in range(4):
            yield compiled(torch.ones(2))
            module.history.append(index)  # Never read, so no cause for a capture.
            if index == 1:
                change(module)

    assert_same_story(story, "ndarray", captures=2)


def test_a_variable_that_comes_to_hold_tensors_is_seen():
    def story(wrap):
        previous, extras, named = 0, [], {}
        step = wrap(lambda x: x + previous + sum(extras) + named.get("bias", 0))
        yield step(torch.ones(2))
        previous = torch.randn(2)
        yield step(torch.ones(2))
        extras.append(torch.randn(2))
        yield step(torch.ones(2))
        named["bias"] = torch.randn(2)
        yield step(torch.ones(2))

    assert_same_story(story, "ndarray", captures=4)


def test_a_module_that_the_step_copies_or_makes_takes_one_capture():
    def story(wrap):
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        step = wrap(lambda x: nn.Softmax(0)(copy.deepcopy(model)(x)).detach())
        for _ in range(3):
            yield step(torch.randn(2))

    assert_same_story(story, "ndarray", captures=1)


def test_a_layer_that_the_step_adds_to_its_model_is_refused():
    model = nn.Sequential()
    with pytest.raises(ws.errors.PythonWriteError, match="creates the parameter"):
        ws.trace(lambda x: model.append(nn.Linear(2, 2))(x), torch.ones(2))
    assert not len(model)
