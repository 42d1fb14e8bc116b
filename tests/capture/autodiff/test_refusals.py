"""With whole=True, what a compiled backward pass cannot do raises, and gives no gradient."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from twins import raises_at

import wholestep as ws
from support import assert_close, compile_whole
from wholestep import errors

NO_GRADIENT = "an enabled float tensor must use an autodiff primitive"


@pytest.fixture
def x():
    return torch.randn(3, requires_grad=True)


def test_autodiff_does_not_nest():
    with pytest.raises(errors.DeviceError, match=r"^Autodiff should not wrap an autodiff device\."):
        ws.Autodiff(ws.Autodiff("ndarray"))


@pytest.mark.parametrize("wrap", [ws.Autodiff, lambda device: compile_whole(abs, device)])
@pytest.mark.parametrize("device", [ws.CaptureDevice(), 3])
def test_what_cannot_run_a_graph_is_refused_bare_and_inside_autodiff(wrap, device):
    with pytest.raises(errors.DeviceError) as caught:
        wrap(device)
    assert str(caught.value).startswith(f"unsupported dispatch device: {device!r}")


def test_autodiff_needs_torch():
    script = (
        "import sys; sys.modules['torch'] = None; import wholestep; wholestep.Autodiff('ndarray')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceError: Requires `autodiff` feature" in done.stderr


def test_autodiff_is_a_value(monkeypatch):
    with pytest.raises(errors.DeviceError, match="Give 'disabled' or 'balanced'"):
        ws.Autodiff("ndarray", checkpointing=True)
    device = ws.Autodiff(" NDArray", "balanced")
    assert repr(device) == "Autodiff('ndarray', checkpointing='balanced')"
    assert {pickle.loads(pickle.dumps(device))} == {device} != {ws.Autodiff("ndarray")}
    monkeypatch.setenv("BURN_DEVICE", "tch")
    assert ws.Autodiff().device == ws.Device("tch")


def test_a_traced_graph_has_no_backward_pass(x):
    model = nn.Linear(3, 1)
    program = compile_whole(ws.trace(model, x.detach()), ws.Autodiff("ndarray"))
    with raises_at(errors.DeviceError, NO_GRADIENT, "program(x)"):
        program(x)
    # The weight is also reached by another way, whose share must not pass for the whole.
    loss = program(x.detach()) + model.weight.sum()
    with raises_at(errors.DeviceError, NO_GRADIENT, "autograd.grad"):
        torch.autograd.grad(loss, model.weight)


def test_a_gradient_of_the_gradient_is_refused(x):
    result = compile_whole(torch.sin, "ndarray")(x).sum()
    with raises_at(errors.DeviceError, NO_GRADIENT, "create_graph=True"):
        torch.autograd.grad(result, x, create_graph=True)
    assert_close(torch.autograd.grad(result, x)[0], x.cos())


def test_batched_gradients_are_refused(x):
    result = compile_whole(torch.sin, "ndarray")(x)
    with pytest.raises(errors.DeviceError, match="a batched gradient"):
        torch.autograd.grad(result, x, torch.eye(3), is_grads_batched=True)


def test_a_transform_around_a_compiled_call_is_refused(x):
    compiled, x = compile_whole(lambda x: x.sin().sum(), "ndarray"), x.detach()
    compiled(x)
    with raises_at(errors.DeviceError, NO_GRADIENT, "func.grad"):
        torch.func.grad(compiled)(x)
    with forward_ad.dual_level(), raises_at(errors.DeviceError, NO_GRADIENT, "compiled("):
        compiled(x)
    assert_close(compile_whole(torch.func.grad(compiled), "ndarray")(x), x.cos())


def test_a_second_backward_needs_retain_graph(x):
    result = compile_whole(torch.sin, "ndarray")(x).sum()
    result.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        result.backward()


def test_a_weight_that_changes_before_backward_raises(x):
    model = compile_whole(nn.Linear(3, 1), "ndarray")
    first, second = model(x), model(x)
    weight = model.weight.data
    model.weight.data = weight.double()
    with raises_at(errors.GuardError, "the shape, dtype or device", "first.backward"):
        first.backward()
    model.weight.data = weight
    nn.init.ones_(model.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_results_that_share_memory_are_not_written_in_place(x):
    whole, *_ = compile_whole(lambda x: (h := x * 2, v := h[1:], v.sum()), "ndarray")(x)
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        whole.mul_(3)


def test_a_result_and_its_detached_twin_may_be_written_in_place(x):
    loss, shown = compile_whole(lambda x: (total := x.sum(), total.detach()), "ndarray")(x)
    loss /= 4
    loss.backward()
    assert_close((x.grad, shown), (torch.full((3,), 0.25), x.sum() / 4))


def test_a_buffer_written_with_a_differentiable_value_refuses_only_its_own_gradient(x):
    total = torch.zeros(())

    def function(x):
        loss = x.square().sum()
        total.add_(loss)
        return loss

    compiled = compile_whole(function, "ndarray")
    for _ in range(3):
        compiled(x).backward()
    assert_close((x.grad, total), (6 * x, 3 * x.square().sum()))
    with raises_at(errors.DeviceError, NO_GRADIENT, "total.backward"):
        total.backward()


seen, counter = [], torch.zeros(())
layer = nn.Linear(3, 3)


def with_hook(hook):
    def function(x):
        hidden = x * 2
        hidden.register_hook(hook)
        return hidden.sin()

    return function


def retains_grad(x):
    result = x * 2
    result.retain_grad()
    return result


def overwrites_what_is_saved(x):
    return x.exp().mul_(2)


UNRECORDABLE = {
    "python_write": (with_hook(seen.append), errors.PythonWriteError, "changes hook"),
    "tensor_write": (with_hook(lambda g: g * counter.add_(1)), errors.CaptureError, "writes to"),
    "branch": (
        with_hook(lambda g: g if g.sum() > 0 else -g),
        errors.CaptureError,
        "no initialized",
    ),
    "retain_grad": (retains_grad, errors.CaptureError, "retain_grad"),
    "eagers_own": (overwrites_what_is_saved, RuntimeError, "modified by an inplace operation"),
    "reentrant": (
        lambda x: checkpoint(layer, x, use_reentrant=True),
        RuntimeError,
        "use_reentrant=False",
    ),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_a_backward_pass_that_cannot_be_recorded_raises_when_it_is_needed(name, x):
    function, kind, text = UNRECORDABLE[name]
    result = compile_whole(function, "ndarray")(x)
    assert_close(result, function(x))
    with pytest.raises(kind, match=text):
        torch.autograd.grad(result.sum() + x.sum(), x)
    with pytest.raises(kind, match=text):
        compile_whole(function, ws.Autodiff("ndarray"))(x)
    assert not seen and counter == 0 and layer.weight.grad is None


def test_a_result_with_no_derivative_does_not_hold_up_the_others(x):
    compiled = compile_whole(lambda x: (h := x.exp(), h // 2, h.sum()), ws.Autodiff("ndarray"))
    _, rounded, loss = compiled(x)
    assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], x.exp())
    with pytest.raises(RuntimeError, match="derivative for aten::floor_divide is not implemented"):
        rounded.sum().backward()


def test_a_write_through_one_of_two_overlapping_arguments_is_refused(x):
    hidden = x * 2
    compiled = compile_whole(lambda a, b: a.mul_(3).sum() + b.sum(), ws.Autodiff("ndarray"))
    with pytest.raises(errors.CaptureError, match="two of its inputs share"):
        compiled(hidden[:2], hidden[1:])
    assert_close(hidden, x * 2)
