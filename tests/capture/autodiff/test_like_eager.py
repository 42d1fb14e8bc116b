"""What eager autograd allows around a call is allowed around a compiled one, with its gradients."""

import itertools

import pytest
import torch
from pieces_support import assert_in_pieces, expects_pieces, network, training
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from twins import assert_same_story

import wholestep as ws
from support import assert_close


def chain(x, w):
    """Results that feed each other, side by side and in a row, and one that stands apart."""
    first = (x @ w).tanh().t()
    left, right = first.exp(), (first * x.t()).sin()
    return first, left, right, (left * right + first).sum(), w.cos().sum()


def leaves():
    return torch.randn(2, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)


def test_gradients_between_results_of_one_call(lowered_device):
    def story(wrap):
        x, w = leaves()
        results = wrap(chain)(x, w)
        for result, asked in itertools.product((1, 3, 4), ([0], [1], [2, 0], [1, 5, 6])):
            inputs = [(*results, x, w)[index] for index in asked]
            total = results[result].sum() + results[2].square().sum()
            yield list(grad(total, inputs, retain_graph=True, allow_unused=True))

    assert_same_story(story, lowered_device, captures=1)


@pytest.mark.parametrize("watched", [0, 1, 2])
def test_hooks_and_retain_grad_see_a_results_whole_gradient(watched):
    def story(wrap):
        (x, w), seen, compiled = leaves(), [], wrap(chain)
        results = compiled(x, w)
        results[watched].retain_grad()
        results[3].backward()
        yield results[watched].grad, x.grad, w.grad
        results = compiled(x, w)
        results[watched].register_hook(lambda g: seen.append(g) or g.clamp(max=0.1))
        loss = results[3] + results[0].sum()
        del results  # The hook outlives its tensor.
        loss.backward()
        yield seen, x.grad, w.grad

    assert_same_story(story, "ndarray", captures=1)


def test_a_hook_on_an_unused_result_is_not_called():
    def story(wrap):
        (x, w), seen = leaves(), []
        _, left, right, *_ = wrap(chain)(x, w)
        right.register_hook(seen.append)
        left.sum().backward()
        yield len(seen), x.grad

    assert_same_story(story, "ndarray")


def test_the_gradient_of_an_argument_that_the_call_writes_and_then_uses():
    def story(wrap):
        hidden = leaves()[0] * 2
        loss = wrap(lambda h: h.mul_(3).sin().sum())(hidden)
        yield grad(loss + hidden.sum(), hidden)

    assert_same_story(story, "ndarray")


def test_results_with_nothing_in_common_are_differentiated_and_updated_one_after_the_other():
    def story(wrap):
        actor, critic = network(8), network(8)
        both = wrap(lambda x: (actor(x).sum(), critic(x).sum()))
        for loss, model in zip(both(torch.randn(2, 8)), (actor, critic), strict=True):
            loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            yield actor, critic

    assert_same_story(story, "ndarray", captures=1)


@pytest.mark.parametrize("with_base", [True, False])
def test_results_that_are_views_of_one_tensor_are_written_in_place(with_base, lowered_device):
    def story(wrap):
        x, w = leaves()
        views = wrap(lambda x: (h := x @ w, h[:, 1:], h.t()[:2])[not with_base :])(x)
        views[-1].mul_(3)
        views[0].add_(x[0, 0])
        sum(view.square().sum() for view in views).backward()
        yield list(views), x.grad, w.grad

    assert_same_story(story, lowered_device)


def penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().mean() + model(x.detach()).mean()


CRITICS = {
    "plain": network,
    "batch norm": lambda: nn.Sequential(network(), nn.BatchNorm1d(4), nn.Linear(4, 1)),
    "spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(64, 4)), nn.Tanh()),
}


@pytest.mark.parametrize("name", CRITICS)
def test_a_gradient_penalty_through_a_piece(name):
    report = assert_in_pieces(
        training(CRITICS[name], penalty), pieces=2, share=0.1, atol=1e-4, rtol=1e-4
    )
    assert "create_graph=True" in report.splits[-1] and "grad(model(x)" in report.splits[-1]


@expects_pieces
def test_third_derivatives_through_a_module_that_is_applied_twice():
    def story(wrap):
        model, seen = network(4), []
        model[0].bias.register_hook(lambda g: seen.append(1) or g * 2)
        compiled, x = wrap(model), torch.randn(2, 4, requires_grad=True)
        value = compiled(compiled(x.sin()))
        for _ in range(2):
            value, slope = grad(value.square().sum(), (x, model[2].weight), create_graph=True)
            yield value, slope
        value.sum().backward()
        yield model, x.grad, len(seen)

    assert_same_story(story, "ndarray", whole=False)


@expects_pieces
def test_a_call_is_run_again_with_its_own_draws_and_its_own_autocast():
    model = ws.compile(nn.Sequential(nn.Dropout(), nn.Linear(32, 32, bias=False)), "ndarray")
    x = torch.randn(4, 32, requires_grad=True)
    with torch.autocast("cpu"):
        y = model(x)
    model(x.detach())
    state = torch.get_rng_state()
    (compiled,), (again,) = (
        grad(y.square().sum(), x, retain_graph=True, create_graph=flag) for flag in (False, True)
    )
    assert_close(again, compiled, atol=0.05, rtol=0.05)
    assert again.requires_grad and torch.equal(state, torch.get_rng_state())


@expects_pieces
def test_batched_gradients():
    def story(wrap):
        jacobian = torch.autograd.functional.jacobian
        yield jacobian(wrap(network(4)), torch.randn(2, 4), vectorize=True)

    assert_same_story(story, "ndarray", whole=False)


@pytest.mark.parametrize("change", [nn.Module.eval, lambda model: model.shift.add_(1)])
def test_a_call_that_cannot_be_run_again_as_it_was_raises(change):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + self.shift).tanh() * (1 + self.training)

    model, x = Shifted(3, 3), torch.randn(3, requires_grad=True)
    model.shift = torch.zeros(())
    y = ws.compile(model, "ndarray")(x)
    change(model)
    with pytest.raises(ws.errors.DeviceError, match="cannot be run again eagerly"):
        grad(y.sum(), x, create_graph=True)


class Watched(nn.Module):
    def __init__(self, watch):
        super().__init__()
        self.first, self.last, self.watch = network(outputs=64), network(), watch
        self.seen, self.total = [], torch.zeros(())

    def forward(self, x):
        return self.last(self.watch(self, self.first(x)))


def with_hook(module, hidden):
    hidden.register_hook(lambda g: module.seen.append(g.numpy().sum().item()))
    return hidden


def retained(module, hidden):
    hidden.retain_grad()
    module.hidden = hidden
    return hidden


WATCHES = {
    "hook": (with_hook, lambda module: module.seen),
    "retain_grad": (retained, lambda module: module.hidden.grad),
    "reentrant": (lambda m, h: checkpoint(m.first, h, use_reentrant=True), lambda _: None),
    "buffer": (lambda m, h: h + m.total.copy_(h.mean()), lambda module: module.total.detach()),
}


@pytest.mark.parametrize("name", WATCHES)
def test_a_module_whose_backward_pass_cannot_be_recorded_runs_in_pieces(name):
    watch, seen_by = WATCHES[name]

    def story(wrap):
        model = Watched(watch)
        wrap(model)(torch.randn(16, 64)).square().mean().backward()
        yield model, seen_by(model)

    assert_in_pieces(story)
