"""What is read afresh, what makes a function be captured again, and what a graph refuses."""

import copy
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import assert_same_story, raises_at

import wholestep as ws
from support import assert_close, batch, state_of, trainer
from wholestep.errors import GuardError

GLOBAL_SCALE = torch.ones(3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.heads = nn.ModuleList([nn.Linear(8, 3)])
        self.register_buffer("shift", torch.randn(3))
        self.scale, self.extra, self.temperature = torch.rand(3), None, 2.0
        self.activation = torch.sin
        self.config = SimpleNamespace(weights=[torch.rand(3)], gain=1.0)

    def forward(self, x):
        hidden = self.body(x)
        out = sum(head(hidden) for head in self.heads) * self.scale + self.shift
        out = self.activation(out) * self.config.weights[0] * self.config.gain / self.temperature
        return out if self.extra is None else out + self.extra


def net_trainer():
    return trainer(lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.5), Net)


def assign(owner, name, value):
    setattr(owner, name, value)


CHANGES = {
    "eval": (lambda m, o: m.eval(), "training"),
    "submodule_eval": (lambda m, o: m.body[1].eval(), "training"),
    "parameter": (lambda m, o: assign(m.heads[0], "bias", nn.Parameter(torch.ones(3))), "bias"),
    "no_parameter": (lambda m, o: assign(m.heads[0], "bias", None), "bias"),
    "buffer": (lambda m, o: assign(m, "shift", torch.ones(3)), "shift"),
    "attribute": (lambda m, o: assign(m, "scale", torch.ones(3)), "scale"),
    "none_to_tensor": (lambda m, o: assign(m, "extra", torch.randn(3)), "extra"),
    "number": (lambda m, o: assign(m, "temperature", 3.0), "temperature"),
    "function": (lambda m, o: assign(m, "activation", torch.cos), "activation"),
    "nested": (lambda m, o: m.config.weights.insert(0, torch.ones(3)), "weights"),
    "setting": (lambda m, o: assign(m.config, "gain", 3.0), "gain"),
    "submodule": (lambda m, o: m.body.__setitem__(2, nn.ReLU()), "body"),
    "appended": (lambda m, o: m.heads.append(nn.Linear(8, 3)), "heads"),
    "frozen": (lambda m, o: m.body[0].requires_grad_(False), "requires_grad"),
    "forward": (lambda m, o: assign(m.body[2], "forward", torch.abs), "forward"),
    "hook": (lambda m, o: m.body.register_forward_hook(lambda _, a, y: y * 2), "hooks"),
    "pre_hook": (lambda m, o: m.register_forward_pre_hook(lambda _, a: -a[0]), "hooks"),
    "backward_hook": (
        lambda m, o: m.heads[0].register_full_backward_hook(lambda _, g, __: (g[0] * 2,)),
        "hooks",
    ),
    "tensor_hook": (lambda m, o: m.heads[0].bias.register_hook(lambda g: g * 2), "hook"),
    "optimizer_hook": (
        lambda m, o: o.register_step_pre_hook(lambda *_: m.shift.add_(1) is None or None),
        "hooks",
    ),
    "option": (lambda m, o: o.param_groups[0].update(nesterov=True), "nesterov"),
    "branch": (lambda m, o: o.param_groups[0].update(weight_decay=0.5), "hyperparameter"),
    "group": (lambda m, o: o.add_param_group({"params": [m.scale.requires_grad_()]}), ""),
    "parametrization": (lambda m, o: nn.utils.parametrizations.spectral_norm(m.heads[0]), "heads"),
    "pruning": (lambda m, o: prune(m.heads[0]), "heads"),
}


def prune(layer):
    from torch.nn.utils import prune

    prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize("name", CHANGES)
def test_a_function_is_captured_again_after_a_change(name):
    def story(wrap):
        twin = net_trainer()
        step = wrap(twin.step)
        for index in range(4):
            if index == 2:
                CHANGES[name][0](twin.model, twin.optimizer)
            yield step(*batch()), twin.model, twin.optimizer

    assert_same_story(story, "ndarray", captures=2)


@pytest.mark.parametrize("name", CHANGES)
def test_a_graph_names_the_change_and_does_nothing(name):
    change, word = CHANGES[name]
    twin = net_trainer()
    program = ws.compile(ws.trace(twin.step, *batch()), "ndarray")
    program(*batch())
    change(twin.model, twin.optimizer)
    before = state_of(twin)
    with raises_at(GuardError, "this graph no longer fits", "program(") as caught:
        program(*batch())
    assert word in str(caught.value)
    assert_close(state_of(twin), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda f: f(torch.ones(4), 2), "shape"),
        (lambda f: f(torch.ones(3).double(), 2), "dtype"),
        (lambda f: f(torch.ones(3), 3), "from 2 to 3"),
        (lambda f: f(torch.ones(3), 2.0), "from 2 to 2.0"),
        (lambda f: f(torch.ones(3)), "number of arguments"),
        (lambda f: torch.no_grad()(f)(torch.ones(3), 2), "grad mode"),
        (lambda f: torch.autocast("cpu")(f)(torch.ones(3), 2), "autocast"),
    ],
)
def test_a_graph_names_a_changed_argument_or_mode(call, word):
    program = ws.compile(ws.trace(torch.mul, torch.ones(3), 2), "ndarray")
    with pytest.raises(GuardError, match=word):
        call(program)


EDITS = {
    "in_place": lambda m, o: m.heads[0].weight.detach().mul_(0.5),
    "data": lambda m, o: m.heads[0].weight.data.mul_(0.5),
    "assigned_data": lambda m, o: assign(m.heads[0].weight, "data", torch.randn(3, 8)),
    "numpy": lambda m, o: m.shift.numpy().fill(2),
    "init": lambda m, o: m.body[0].reset_parameters(),
    "load": lambda m, o: m.load_state_dict(Net().state_dict()),
    "load_optimizer": lambda m, o: o.load_state_dict(copy.deepcopy(o.state_dict())),
    "reset_optimizer": lambda m, o: o.state.clear(),
    "optimizer_state": lambda m, o: o.state[m.heads[0].bias]["momentum_buffer"].fill_(1),
    "hyperparameters": lambda m, o: o.param_groups[0].update(lr=1, momentum=np.float64(0.1)),
    "zero_grad": lambda m, o: m.zero_grad(),
    "evaluation": lambda m, o: (m.eval()(batch()[0]), m.train()),
    "eager_backward": lambda m, o: m(batch()[0]).sum().backward(),
    "removed_hook": lambda m, o: m.register_forward_hook(print).remove(),
    "share_memory": lambda m, o: m.share_memory(),
    "round_trip": lambda m, o: m.heads.double().float(),
    "vector": lambda m, o: nn.utils.vector_to_parameters(torch.randn(371), m.parameters()),
}


@pytest.mark.parametrize("as_graph", [False, True])
def test_edits_between_calls_need_no_new_capture(lowered_device, as_graph):
    def story(wrap):
        twin = net_trainer()
        x, y = batch()
        step = wrap(twin.step, *[x, y] * as_graph)
        yield step(x, y)
        for edit in EDITS.values():
            edit(twin.model, twin.optimizer)
            yield step(*batch()), twin.model, twin.optimizer

    assert_same_story(story, lowered_device, captures=1, rtol=1e-4, atol=1e-4)


def test_a_rebound_closure_or_global_tensor_is_seen(monkeypatch):
    def story(wrap):
        shift = torch.zeros(3)
        monkeypatch.setitem(globals(), "GLOBAL_SCALE", torch.ones(3))
        f = wrap(lambda x: x * GLOBAL_SCALE + shift)
        yield f(torch.randn(3))
        shift = torch.randn(3)
        yield f(torch.randn(3))
        monkeypatch.setitem(globals(), "GLOBAL_SCALE", torch.randn(3))
        yield f(torch.randn(3))

    assert_same_story(story, "ndarray")


def test_a_rebound_function_is_seen():
    def story(wrap):
        activation = torch.sin
        f = wrap(lambda x: activation(x))
        yield f(torch.ones(2))
        activation = F.relu
        yield f(torch.ones(2))

    assert_same_story(story, "ndarray")


def test_a_rebound_model_and_optimizer_are_seen():
    def story(wrap):
        @wrap
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        model = nn.Linear(40, 3)
        for make in (torch.optim.SGD, torch.optim.Adam, torch.optim.Adam):
            optimizer = make(model.parameters(), lr=0.1)
            step(*batch())
            yield model, optimizer
        model = nn.Linear(40, 3)
        step(*batch())
        yield model

    assert_same_story(story, "ndarray", captures=4)


def test_aliasing_between_arguments_is_checked(lowered_device):
    def story(wrap):
        @wrap
        def f(a, b):
            a.add_(1)
            return b * 2

        x, y = torch.randn(4), torch.randn(4)
        for pair in (x[:3], y[:3]), (x[:3], x[1:]), (x[:3], x[:3]), (x, x), (x, y), (x[:3], y[:3]):
            yield f(*pair), x, y

    assert_same_story(story, lowered_device)


def test_an_argument_may_alias_the_state(lowered_device):
    def story(wrap):
        total = torch.randn(3000)
        f = wrap(lambda x: (total.mul_(2), x + 1)[1])
        for x in torch.randn(3000), total, total[:], torch.randn(3000):
            yield f(x), total

    assert_same_story(story, lowered_device)


def test_modes_are_checked():
    def story(wrap):
        model = nn.Linear(4, 4)
        f, x = (
            wrap(lambda x: model(x) * torch.ones(4, dtype=x.dtype).sum().item()),
            torch.randn(2, 4),
        )
        for mode in [
            torch.enable_grad,
            torch.no_grad,
            torch.inference_mode,
            lambda: torch.autocast("cpu"),
        ] * 2:
            with mode():
                y = f(x)
            yield y, y.requires_grad, y.is_inference()

    assert_same_story(story, "ndarray", captures=4)


def test_whether_a_gradient_is_none_is_checked():
    def story(wrap):
        p = nn.Parameter(torch.ones(2))
        f = wrap(lambda: torch.zeros(2) if p.grad is None else p.grad * 2)
        for grad in None, torch.ones(2), torch.randn(2), None:
            p.grad = grad
            yield f()

    assert_same_story(story, "ndarray", captures=2)


@dataclasses.dataclass
class Settings:
    scale: float


class Plain:
    scale = 1.0


@pytest.mark.parametrize("make", [lambda: Settings(1.0), lambda: SimpleNamespace(scale=1.0), Plain])
def test_a_change_inside_an_object_argument_is_seen(make):
    def story(wrap):
        f, settings = wrap(lambda x, settings: x * settings.scale), make()
        for scale in 2.0, 3.0, torch.tensor(4.0), torch.tensor(5.0):
            yield f(torch.ones(2), settings)
            settings.scale = scale

    assert_same_story(story, "ndarray")


def test_equal_numbers_of_different_types_are_told_apart():
    def story(wrap):
        f = wrap(lambda x, n: 1 / (x * n) if n == 0 else x * n)
        for n in 1, 1.0, True, 0.0, -0.0, np.float32(1):
            yield f(torch.tensor([True]), n)

    assert_same_story(story, "ndarray", captures=5)


def test_a_graph_keeps_a_python_number_and_says_so():
    factor = 2
    graph = ws.trace(lambda x: x * factor, torch.ones(1))
    factor = 3
    assert ws.compile(graph, "ndarray")(torch.ones(1)).item() == 2
    assert "keeps factor = 2" in str(graph.program)


class Holder:
    def __init__(self):
        self.total = torch.zeros(2)


@pytest.mark.parametrize(
    ("make", "key"),
    [(lambda: {"total": torch.zeros(2)}, "total"), (lambda: [torch.zeros(2)], 0), (Holder, None)],
)
@pytest.mark.parametrize("reads", [True, False])
def test_replacing_the_object_that_the_step_writes_to_is_seen(make, key, reads):
    def story(wrap):
        holder = make()

        def get(holder):
            return holder.total if key is None else holder[key]

        @wrap
        def step(x):
            new = get(holder) + x if reads else x * 2
            if key is None:
                holder.total = new
            else:
                holder[key] = new

        for _ in range(2):
            old, holder = holder, make()
            for size in (1.0, 2.0):
                step(torch.full((2,), size))
                yield get(holder), get(old)

    assert_same_story(story, "ndarray", captures=2)
