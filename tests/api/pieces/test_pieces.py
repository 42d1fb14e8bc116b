"""A function that is not one graph has eager's effect, with its modules and optimizer compiled."""

import copy
import inspect
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pieces_support import assert_in_pieces, expects_pieces, network, split, training
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from support import assert_close, compile_whole


def squared(model, x):
    return model(x).square().mean()


def test_a_step_is_two_pieces_on_every_device(device):
    report = assert_in_pieces(training(network, squared, torch.optim.Adam), 2, device=device)
    assert (report.captures, report.compilations, report.device) == (2, 3, device)


def test_one_warning_has_the_cause_the_remedy_and_the_line():
    step = ws.compile(lambda x: x.nonzero(), "ndarray")
    with pytest.warns(ws.errors.WholestepWarning) as caught:
        for size in (2, 3, 2):
            assert_close(step(torch.ones(size)), torch.ones(size).nonzero())
    (warning,), report = caught, ws.explain(step)
    assert (report.pieces, report.compiled_share, warning.filename) == (0, 0, __file__)
    assert report.splits[0] in str(warning.message)
    assert "mask" in report.splits[0] and "x.nonzero()" in report.splits[0]
    with pytest.raises(ws.errors.DataDependentShapeError):
        compile_whole(lambda x: x.nonzero(), "ndarray")(torch.ones(2))


def test_a_whole_call_is_one_piece():
    step = ws.compile(torch.sin, "ndarray")
    assert (ws.explain(step).pieces, ws.explain(step).compiled_share) == (0, 0)
    step(torch.ones(2))
    report = ws.explain(step)
    assert (report.pieces, report.splits, report.compiled_share) == (1, [], 1)


def retried(model, x):
    try:
        factor = torch.linalg.cholesky(x[:2, :2])
    except torch.linalg.LinAlgError:
        factor = torch.eye(2)
    return squared(model, x) * factor.sum()


LOSSES = {
    "random": lambda model, x: squared(model, x * random.Random(int(x[0, 0] > 0)).random()),
    "numpy": lambda model, x: squared(model, torch.from_numpy(np.sort(x.numpy()))),
    "unique": lambda model, x: model(x)[x.argmax(1).remainder(16).unique()].sum(),
    "selection": lambda model, x: model(x)[x[:, 0] > 0].flip(0).cumsum(0).mean(),
    "sparse": lambda model, x: (torch.eye(16).to_sparse() @ model(x)).square().mean(),
    "handler": retried,
    "twice": lambda model, x: (model(x) - model(x.flip(0))).square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_eager_code_runs_around_the_model(name):
    assert_in_pieces(training(network, LOSSES[name]), pieces=2)


class Noisy(nn.Module):
    """Its own Python cannot be captured, and that of its layers can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(network(outputs=64) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            split(x := layer(x))
        return x


def test_the_children_of_a_refused_module_are_pieces_and_share_their_code():
    report = assert_in_pieces(training(Noisy, squared), pieces=4)
    # Two passes for the first layer, two for the others, whose input needs a gradient, and SGD.
    assert report.compilations <= 5 and report.captures == 4


def test_a_compiled_module_runs_in_pieces_under_eager_autograd():
    def story(wrap):
        model = wrap(Noisy())
        for _ in range(2):
            squared(model, torch.randn(16, 64)).backward()
            yield model

    assert_in_pieces(story, pieces=3)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(64, 2), nn.ModuleList([network(), network()])

    def forward(self, x):
        weight, chosen = self.gate(x).softmax(-1).max(-1)
        out = x.new_zeros(len(x), 4)
        for index, expert in enumerate(self.experts):
            (tokens,) = torch.where(chosen == index)
            out = out.index_add(0, tokens, expert(x[tokens]) * weight[tokens, None])
        return out


def test_experts_are_compiled_under_eager_routing():
    assert_in_pieces(training(Experts, squared, calls=2), pieces=4)


def test_forward_called_by_name_is_a_piece_and_the_module_is_left_as_it_was():
    models = []

    def by_name(model, x):
        models.append(model)
        return model.forward(x).square().mean()

    assert_in_pieces(training(network, by_name), pieces=2)
    assert "forward" not in vars(models[-1])


def test_hooks_run_their_python_around_a_compiled_forward():
    def story(wrap):
        model, seen = network(), []
        model.register_forward_pre_hook(lambda _, args: (args[0] * len(split(args[0] > 0)) / 500,))
        model.register_forward_hook(lambda module, _, y: seen.append(y.detach().numpy().max()))
        model.register_full_backward_hook(lambda _, __, g: seen.append(g[0].numpy().max()))
        compiled = wrap(model)
        for _ in range(3):
            compiled(torch.randn(16, 64, requires_grad=True)).square().sum().backward()
            yield model, torch.tensor(seen)
        assert "forward" not in vars(model)

    assert_in_pieces(story, pieces=1)


def test_a_lazy_module_is_made_by_its_hook_and_then_compiled():
    def story(wrap):
        model = wrap(nn.Sequential(nn.LazyLinear(64), nn.LazyLinear(8)))
        yield model(torch.randn(16, 64)), model

    assert_in_pieces(story, pieces=2)


def test_a_forward_that_is_replaced_is_another_piece():
    def story(wrap):
        model = network()
        step = wrap(lambda x: (split(x), model(x))[1])
        yield step(torch.randn(16, 64))
        model.forward = lambda x: model[0](x).relu()
        yield step(torch.randn(16, 64))

    assert_in_pieces(story, pieces=1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_is_copied_inside_the_call(duplicate):
    copies = []

    def with_a_copy(model, x):
        loss = model.forward(x).square().mean()
        copies.append(duplicate(model))
        return loss

    assert_in_pieces(training(network, with_a_copy), pieces=2)
    last = copies[-1]
    assert last.forward.__self__ is last and inspect.ismethod(last.forward)


@expects_pieces
def test_modules_that_each_call_makes_anew_stop_being_captured():
    model, x = network(), torch.randn(4, 64)
    step = ws.compile(lambda x: (split(x), copy.deepcopy(model)(x))[1], "ndarray")
    for _ in range(6):
        assert_close(step(x), model(x))
    report = ws.explain(step)
    assert (report.captures, report.pieces) == (3, 0) and "a new Sequential" in report.splits[1]


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop", "Adagrad"])
def test_an_optimizer_with_a_closure_hooks_and_a_scheduler(kind):
    def story(wrap):
        model, events = network(), []
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_pre_hook(lambda *_: events.append(1))
        optimizer.register_step_post_hook(lambda *_: events.append(3))

        @wrap
        def step(x):
            def closure():
                events.append(2)
                optimizer.zero_grad()
                (loss := squared(model, x)).backward()
                return loss

            split(x)
            loss = optimizer.step(closure)
            scheduler.step()
            return loss

        for _ in range(3):
            yield step(torch.randn(16, 64)), model, optimizer, events

    assert assert_in_pieces(story, pieces=2, atol=1e-4, rtol=1e-3).captures == 2


def test_lbfgs_runs_its_own_python_around_the_model():
    def story(wrap):
        model, x = network(outputs=64), torch.randn(256, 64)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x)).backward()
            return loss

        step = wrap(lambda: optimizer.step(closure))
        for _ in range(2):
            yield step(), model

    assert_in_pieces(story, pieces=1, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("is_scheduled_first", [False, True])
def test_a_scheduler_takes_a_compiled_step(is_scheduled_first, recwarn):
    def run(wrap):
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if is_scheduled_first:
            torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        step = optimizer.step = wrap(optimizer.step)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: i / 4)
        for _ in range(3):
            squared(model, torch.randn(4, 64)).backward()
            optimizer.step()
            scheduler.step()
        return step, model.state_dict()

    step, state = run(lambda step: compile_whole(step, "ndarray"))
    assert_close(state, run(lambda step: step)[1])
    assert ws.explain(step).captures == 1 and not recwarn


class Counted(torch.Tensor):
    """It sees each op that it is given to, and gives plain tensors."""

    ops = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.ops += func is torch.mul
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, lambda x: x.as_subclass(Counted)])
def test_an_argument_that_cannot_be_captured(convert):
    def story(wrap):
        model, Counted.ops = network(), 0
        step = wrap(lambda x: model(torch.mul(x, 2).to_dense()))
        for x in torch.randn(2, 16, 64):
            yield step(convert(x)), Counted.ops

    assert_in_pieces(story, pieces=1)


@expects_pieces
def test_a_piece_that_fails_leaves_eagers_error_and_eagers_state():
    model, reached = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 2)), []

    @ws.compile(device="ndarray")
    def step(ids):
        split(ids)
        reached.append(len(ids))
        return model(ids)

    step(torch.tensor([1]))
    with pytest.raises(IndexError, match="out of range in self") as caught:
        step(torch.tensor([9]))
    assert type(caught.value) is IndexError and caught.value.__context__ is None
    assert_close(step(torch.tensor([2])), model(torch.tensor([2])))
    assert (reached, ws.explain(step).pieces) == ([1, 1, 1], 1)


@expects_pieces
def test_the_device_that_was_asked_for_still_refuses_an_op():
    @torch.library.custom_op("wstest::in_a_piece", mutates_args=())
    def unknown(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    class Special(nn.Module):
        def forward(self, x):
            return unknown(x)

    unknown.register_fake(torch.empty_like)
    module = Special()
    with pytest.raises(ws.errors.UnsupportedOpError):
        ws.compile(lambda x: (split(x), module(x)), "cpu")(torch.ones(2))


@expects_pieces
def test_other_threads_and_later_code_run_eagerly():
    model, x, names = network(), torch.randn(4, 64), []

    def note():
        names.append(type(model(x).grad_fn).__name__)

    @ws.compile(device="ndarray")
    def step():
        split(x)
        note()
        (other := threading.Thread(target=note)).start()
        other.join()

    classes = [dict(vars(cls)) for cls in (nn.Module, nn.Sequential, torch.optim.Optimizer)]
    step(), step(), note()
    assert names == ["WholestepBackward", "AddmmBackward0"] * 2 + ["AddmmBackward0"]
    assert classes == [dict(vars(cls)) for cls in (nn.Module, nn.Sequential, torch.optim.Optimizer)]
    assert torch._C._len_torch_dispatch_stack() == 0


@expects_pieces
def test_compiled_code_inside_the_call_counts_as_its_pieces():
    inner, x = ws.compile(Noisy(), "ndarray"), torch.randn(16, 64)
    graph = ws.compile(ws.trace(torch.mm, x, x.T), "ndarray")
    step = ws.compile(lambda: (split(x), inner(x), graph(x, x.T)), "ndarray")
    step()
    assert ws.explain(step).pieces == 4 and ws.explain(step).compiled_share > 0.95


@expects_pieces
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_share_counts_eagers_products_and_follows_the_last_call(mode):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(64, 64)

    @ws.compile(device="ndarray")
    def step(compiled, eager):
        split(x[0, 0])
        return [layer(x) for _ in range(compiled)], [F.linear(x, x) for _ in range(eager)]

    with mode():
        step(1, 3)
        assert ws.explain(step).compiled_share == pytest.approx(0.25, abs=0.01)
        step(0, 3)
        assert ws.explain(step).compiled_share == 0


@expects_pieces
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_draws_of_its_forward_pass(is_reentrant):
    layer = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.5))
    step = ws.compile(
        lambda x: (split(x), checkpoint(layer, x, use_reentrant=is_reentrant))[1], "ndarray"
    )
    for _ in range(2):
        y = step(x := torch.randn(16, 64, requires_grad=True))
        y.sum().backward()
        assert_close(x.grad, 2.0 * (y != 0) @ layer[0].weight)
    assert ws.explain(step).pieces == 1


def test_torch_compile_and_torchscript_work_beside_the_hooks():
    script = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
from wholestep import compile
graphs, x = [], torch.ones(2)
backend = lambda graph, _: graphs.append(graph) or graph
torch.compile(model, backend=backend, fullgraph=True)(x).sum().backward()
torch.compile(optimizer.step, backend=backend)()
assert len(graphs) == 2
if hasattr(torch.jit, "script"):
    assert torch.equal(torch.jit.script(model)(x), model(x))
model.compile(backend=backend)
model(x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_optimizer_of_the_users_own_reads_python_state_and_writes_its_gradients():
    def story(wrap):
        settings = {"sign": 1.0}

        class Signed(torch.optim.Optimizer):
            def __init__(self, parameters, lr):
                super().__init__(parameters, {"lr": lr})

            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.sub_(p.grad.mul_(settings["sign"]) if p.dim() > 1 else p.grad)

        for seen in training(network, squared, Signed, calls=4)(wrap):
            settings["sign"] *= -0.5
            yield seen

    assert_in_pieces(story, pieces=2)
