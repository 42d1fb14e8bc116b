"""Offloading frees a tensor's storage and leaves its shape. No kernel may then touch it."""

import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, trainer
from wholestep.errors import CheckFailedError


def freed(name):
    return pytest.raises(CheckFailedError, match=f"the storage of .*{name}.* freed or shrunk")


def resized(tensor, nbytes):
    """Returns a function that gives the tensor its memory and contents back."""
    storage = tensor.untyped_storage()
    contents = storage.clone()
    storage.resize_(nbytes)
    return lambda: storage.resize_(contents.nbytes()).copy_(contents)


@pytest.mark.parametrize("left", [0, 60])
@pytest.mark.parametrize("name", ["weight", "input"])
def test_a_call_raises_until_the_memory_is_back(device, name, left):
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(4, 4)
    compiled, expected = ws.compile(model, device), model(x)
    for _ in ("first call", "warm call"):
        restore = resized(model.weight if name == "weight" else x, left)
        with freed(name):
            compiled(x)
        restore()
        for _ in range(3):
            assert_close(compiled(x), expected)
    assert ws.explain(compiled).captures == 1


@pytest.mark.parametrize("view", [lambda x: x[6:], lambda x: x[::3], lambda x: x[9].expand(2)])
def test_the_offset_and_the_strides_count(view):
    base, double = torch.arange(12.0), ws.compile(lambda x: x * 2, "cpu")
    x = view(base)
    end = max(x.tolist()) * 4 + 4
    base.untyped_storage().resize_(int(end))
    assert_close(double(x), x * 2)
    base.untyped_storage().resize_(int(end) - 1)
    with freed("x"):
        double(x)


def test_a_smaller_storage_at_the_old_address_is_noticed(monkeypatch):
    weight, x = torch.ones(64), torch.ones(64)
    monkeypatch.setattr("wholestep.capture.binding.state._data_ptr", lambda _: 1 << 20)
    compiled = ws.compile(lambda x: x * weight, "cpu")
    compiled(x), compiled(x)
    weight.untyped_storage().resize_(8)
    with freed("weight"):
        compiled(x)


def test_offloaded_optimizer_state_changes_nothing():
    eager, ours, (x, y) = trainer(), trainer(), batch()
    step = ws.compile(ours.step, "cpu")
    step(x, y), eager.step(x, y)
    restore = resized(ours.optimizer.state[ours.model[0].weight]["exp_avg"], 0)
    with freed("exp_avg"):
        step(x, y)
    restore()
    ours.model[0].weight.grad.untyped_storage().resize_(0)  # The step makes a new one.
    assert_close(step(x, y), eager.step(x, y))
    assert_same_state(ours, eager)


def test_a_tensor_of_which_only_the_shape_is_used_needs_no_memory():
    like, empty = torch.ones(3), torch.ones(8)[5:5]
    like.untyped_storage().resize_(0), empty.untyped_storage().resize_(0)
    assert ws.compile(lambda x, y: x.sum() + len(y), "cpu")(empty, like) == 3


def test_a_weight_that_is_freed_before_the_backward_pass():
    model, x = nn.Linear(4, 4), torch.randn(4, 4, requires_grad=True)
    loss = ws.compile(model, "cpu")(x).sum()
    model.weight.untyped_storage().resize_(0)
    with freed("backward pass"):
        loss.backward()


def test_saving_and_loaded_programs(tmp_path):
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(4, 4)
    ws.save(graph := ws.trace(model, x), path := tmp_path / "f.wstep", targets=[])
    x.untyped_storage().resize_(0), model.weight.untyped_storage().resize_(0)
    with freed("weight"):
        ws.save(graph, path)
    with freed("input"):
        ws.load(path, "ndarray")(x)
