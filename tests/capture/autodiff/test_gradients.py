"""Gradients through a compiled call, inside an eager loop, equal eager's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from support import assert_close, batch, small_model


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def weighted_sum(results):
    """Each element gets a gradient of its own."""
    terms = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    return sum((x * torch.arange(1.0, x.numel() + 1).sin().view(x.shape)).sum() for x in terms)


def assert_same_gradients(function, inputs, device, use=lambda f, *x: weighted_sum(f(*x))):
    """`use` is the eager code around the call. It runs twice: to capture, and to replay."""
    found = []
    for side in (function, compiled := ws.compile(function, device)):
        copies = copy.deepcopy(inputs)
        for _ in range(2):
            loss = use(side, *copies)
            loss.backward()
        found.append((loss, [x.grad for x in copies], [x.requires_grad for x in copies]))
    assert_close(found[1], found[0])
    assert any(grad is not None for grad in found[0][1])
    return compiled


def assert_same_training(make_model, device, loop):
    found = []
    for compiles in (False, True):
        torch.manual_seed(0)
        model = make_model()
        result = loop(ws.compile(model, device) if compiles else model)
        found.append((result, model.state_dict(), [p.grad for p in model.parameters()]))
    assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)


def test_a_module_trains_in_an_eager_loop(any_device, checkpointing):
    def make_model():
        return nn.Sequential(small_model(), nn.BatchNorm1d(3), nn.GELU())

    def loop(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for _ in range(3):
            optimizer.zero_grad()
            # Several forward calls before one backward.
            losses.append(sum(F.cross_entropy(model(x), y) for x, y in (batch(), batch())))
            losses[-1].backward()
            optimizer.step()
        return losses

    assert_same_training(make_model, ws.Autodiff(any_device, checkpointing), loop)


def test_dropout_uses_one_mask_in_both_passes(any_device, checkpointing):
    drop = ws.compile(lambda x: F.dropout(x, 0.5), ws.Autodiff(any_device, checkpointing))
    inputs = [torch.ones(200, requires_grad=True) for _ in range(2)]
    first, second = map(drop, inputs)
    (first + second).sum().backward()
    assert_close([x.grad for x in inputs], [first, second])
    assert not torch.equal(first, second) and set(first.tolist()) == {0, 2}


def test_unused_results_and_retain_graph(any_device):
    def use(f, x, y, z):
        a, b, _ = f(x, y, z)
        a.sum().backward(retain_graph=True)
        assert y.grad is None or y.grad.any()
        return (a * b).sum()

    # The unused result's derivative is infinite, and zero times that is NaN.
    def function(x, y, z):
        hidden = x.tanh()
        return hidden * 2, hidden * y, (hidden * 0).sqrt() + z

    assert_same_gradients(function, leaves(3, 3, 3), any_device, use)


def test_it_needs_no_asking_and_compiles_each_pass_once():
    model, (x, _) = ws.compile(small_model(), "ndarray"), batch()
    assert "Wholestep" in type(model(x).grad_fn).__name__
    assert ws.explain(model).compilations == 1
    for _ in range(3):
        model(x).sum().backward()
    assert (ws.explain(model).captures, ws.explain(model).compilations) == (1, 2)
    with torch.no_grad():
        assert not model(x).requires_grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Affine(torch.autograd.Function):
    """Its backward is not linear in the gradients."""

    @staticmethod
    def forward(ctx, x):
        return x + 1, x + 2

    @staticmethod
    def backward(ctx, a, b):
        return (a + 1) * (b + 2)


def hooked(x, y):
    hidden = x * y
    hidden.register_hook(lambda grad: grad.clamp(-0.5, 0.5) + 1)
    return hidden.sin(), x.exp()


def inner_gradient(x, y):
    u = (x * y).sin()
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return u, slope.square()


def enables_grad(x, y):
    with torch.no_grad():
        scale = y.abs()
        with torch.enable_grad():
            return x * scale


def view_of_what_is_written_later(x, y):
    hidden = x * 2
    row = hidden[1]
    hidden.mul_(y)
    return row


FUNCTIONS = {
    "view_of_what_is_written_later": view_of_what_is_written_later,
    "nested_results": lambda x, y: {"a": [x * y, (x.argmax(), 3)], "b": x.sum().item()},
    "one_result_twice": lambda x, y: [x * y] * 2,
    "an_argument_itself": lambda x, y: (x, x * y),
    "a_view_of_an_argument": lambda x, y: (x.t()[1], y.view(-1).cos()),
    "a_custom_view_of_an_argument": lambda x, y: (Reversed.apply(x), Reversed.apply(y.t())[0]),
    "views_of_one_result": lambda x, y: (h := x * y, h[0], h.t(), *h.chunk(2, 1)),
    "transposed": lambda x, y: (x.t() * y.t()).exp(),
    "expanded": lambda x, y: (x * y).sum(0).expand(5, 4),
    "one_gradient_for_two": lambda x, y: x + y,
    "constant_gradient": lambda x, y: x.floor() + y.detach(),
    "empty": lambda x, y: (x[:0] * 2, y + 1),
    "complex": lambda x, y: torch.view_as_real(torch.complex(x, y).exp()),
    "float64": lambda x, y: (x.double() / y.double().exp()).sum(),
    "indexing": lambda x, y: (x * y).sort().values[torch.tensor([0, 0, 2])],
    "hook": hooked,
    "custom_function": lambda x, y: Affine.apply(x * y),
    "inner_gradient": inner_gradient,
    "enables_grad": enables_grad,
    "checkpoint": lambda x, y: checkpoint(lambda: (x @ y.t()).tanh() @ y, use_reentrant=False),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        *(z[None, None] for z in (x, y, x * y)), is_causal=True
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_equal_eagers(name, autodiff):
    assert_same_gradients(FUNCTIONS[name], leaves((3, 4), (3, 4)), autodiff)


@pytest.mark.parametrize("name", ["hook", "custom_function", "views_of_one_result"])
@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_result_runs_none_of_its_backward(name, used):
    def use(f, *inputs):
        return weighted_sum(f(*inputs)[used])

    assert_same_gradients(FUNCTIONS[name], leaves((3, 4), (3, 4)), "ndarray", use)


def test_eager_code_before_and_after_the_call(autodiff):
    def use(f, x, y):
        hidden = x.t().exp()
        result = f(hidden, f(hidden, y.t()))
        return weighted_sum(result.mul_(2).relu_())

    assert_same_gradients(lambda a, b: a.sin() * b, leaves((3, 4), (3, 4)), autodiff, use)


def test_an_argument_is_written_in_place(autodiff):
    def use(f, x, y):
        hidden, plain = x * 2, torch.zeros(4)
        row, result = f(hidden[1:], plain, y)
        return weighted_sum((hidden, plain, row, result))

    def function(part, plain, y):
        plain.add_(y.sin())
        return part.relu_()[0], part * y

    assert_same_gradients(function, leaves((3, 4), 4), autodiff, use)


def test_an_argument_that_eager_would_not_save_may_change_before_backward(autodiff):
    def use(f, x):
        noise = torch.ones(3)
        result = f(x, noise)
        noise.zero_()
        return result.sum()

    assert_same_gradients(lambda x, noise: x * noise.clone(), leaves(3), autodiff, use)


def test_a_leaf_that_the_call_makes_gets_its_gradient():
    def function(x, y):
        probe = x.detach().requires_grad_()
        return probe, probe.sin() * y.requires_grad_()

    x, y = torch.randn(3), torch.randn(3)
    probe, result = ws.compile(function, "ndarray")(x, y)
    result.sum().backward()
    assert_close((probe.grad, y.grad), (x.cos() * y, x.sin()))


def test_a_gradient_through_time_crosses_a_rebound_attribute(autodiff):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.RNNCell(3, 3), torch.zeros(2, 3)

        def forward(self, x):
            self.state = self.cell(x, self.state)
            return self.state.sum()

    def loop(model):
        for _ in range(4):
            loss = model(torch.randn(2, 3))
        loss.backward()
        return loss

    assert_same_training(Recurrent, autodiff, loop)


def test_a_closure_over_a_tensor_with_a_history_is_differentiated_once():
    (weight,), calls = leaves(3), []
    derived = weight.exp()
    derived.register_hook(calls.append)
    derived.retain_grad()
    ws.compile(lambda: derived * weight, "ndarray")().sum().backward()
    assert_close((weight.grad, derived.grad), (weight.exp() * (weight + 1), weight))
    assert len(calls) == 1


def test_hooks_on_parameters_and_arguments_run_eagerly_once():
    def loop(model):
        (x,), seen = leaves((8, 40)), []
        x.register_hook(lambda grad: seen.append(grad) or grad * 3)
        model[0].weight.register_hook(lambda grad: seen.append(grad) or grad * 2)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for _ in range(2):
            model(x).square().sum().backward()
        return x.grad, sorted(seen, key=lambda grad: grad.shape)

    assert_same_training(small_model, "ndarray", loop)


def test_tied_frozen_and_channels_last_weights(lowered_device):
    def make_model():
        model = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(3)))
        model[2].weight = model[0].weight
        model[1].requires_grad_(False)
        return model.to(memory_format=torch.channels_last)

    def loop(model):
        loss = weighted_sum(model(torch.randn(2, 2, 4, 4)))
        return [(x, x.stride()) for x in torch.autograd.grad(loss, model[0].weight)]

    assert_same_training(make_model, lowered_device, loop)


def test_a_buffer_that_the_backward_pass_reads_is_written_by_each_call(autodiff):
    def loop(model):
        loss = weighted_sum([model(torch.randn(2, 3)) for _ in range(3)])
        loss.backward()

    assert_same_training(lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), autodiff, loop)


def test_the_backward_pass_of_an_autocast_call_is_outside_autocast():
    def use(f, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            result = f(x, y)
        return weighted_sum(result)

    def function(x, y):
        with torch.autocast("cpu", enabled=False):
            exact = x @ y
        return exact, y @ y

    assert_same_gradients(
        function, [torch.randn(3, 3, requires_grad=True), torch.eye(3)], "tch", use
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_call_inside_a_checkpoint(reentrant):
    def use(f, x, y):
        return weighted_sum(checkpoint(f, x, y, use_reentrant=reentrant))

    assert_same_gradients(lambda x, y: (x @ y).tanh(), leaves((3, 3), (3, 3)), "ndarray", use)


def test_one_capture_serves_every_size_of_a_named_dimension(autodiff):
    model = small_model()
    compiled = ws.compile(copy.deepcopy(model), autodiff, dynamic={0: {0: "batch"}})
    for size in (8, 5, 3):
        for side in (model, compiled):
            side(torch.linspace(0, 1, size * 40).view(size, 40)).square().mean().backward()
    assert_close(*([p.grad for p in side.parameters()] for side in (compiled, model)))
    assert ws.explain(compiled).captures == 1


def test_gradcheck():
    inputs = [x.detach().double().requires_grad_() for x in leaves((2, 3), 3)]
    compiled = ws.compile(lambda x, y: ((x * y).softmax(1), y.exp()), "ndarray")
    assert torch.autograd.gradcheck(compiled, inputs)
