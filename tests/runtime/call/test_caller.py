"""Live objects and a file's arrays go through one caller, and so behave alike."""

import pytest
import torch

import wholestep as ws
from support import assert_close
from wholestep.errors import GuardError
from wholestep.runtime.call.caller import Caller


@pytest.fixture(params=["live objects", "a file's arrays"])
def compiled(request, tmp_path):
    def compile_graph(graph):
        if request.param == "live objects":
            return ws.compile(graph, "ndarray")
        ws.save(graph, tmp_path / "f.wstep", targets=[])
        return ws.load(tmp_path / "f.wstep", "ndarray")

    return compile_graph


def test_each_shape_is_compiled_once_and_the_latest_comes_first(compiled):
    program = compiled(ws.trace(lambda x: x * 2, torch.ones(2), dynamic={0: {0: "n"}}))
    for size in (2, 3, 4, 3, 2, 4, 3):
        assert_close(program(torch.ones(size)), torch.full((size,), 2.0))
    callers = program.variants.callers
    assert all(type(caller) is Caller for caller in callers)
    assert [x.program.tensors[0].metadata.shape for x in callers] == [(3,), (4,), (2,)]
    assert ws.explain(program).compilations == 3


def test_a_call_that_fails_uses_up_no_seed_and_writes_no_argument(compiled):
    def step(x, index):
        return x.add_(1)[index] + torch.rand(1)

    x, good, bad = torch.zeros(2), torch.tensor([1]), torch.tensor([2])
    graph = ws.trace(step, x, good)
    torch.manual_seed(5)
    expected = compiled(graph)(torch.zeros(2), good)
    torch.manual_seed(5)
    program = compiled(graph)
    with pytest.raises(IndexError):
        program(x, bad)
    assert not x.any()
    assert_close(program(x, good), expected)
    assert x.tolist() == [1, 1]


def test_a_branch_on_a_hyperparameter_is_checked_on_every_call(compiled):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.5, weight_decay=0.0)

    def step():
        optimizer.zero_grad()
        (loss := weight.sum()).backward()
        optimizer.step()
        return loss.item()

    program = compiled(ws.trace(step))
    (group,) = getattr(program, "param_groups", optimizer.param_groups)
    assert program() == 2
    group["weight_decay"] = 0.1
    with pytest.raises(GuardError, match="this graph no longer fits"):
        program()
    group["weight_decay"] = 0.0
    assert program() == 1
