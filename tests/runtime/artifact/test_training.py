"""A saved training step goes on as eager would."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import wholestep as ws
from support import assert_close, batch, small_model, state_of, trainer
from wholestep.errors import ArtifactError, GuardError


def assert_trains_alike(program, eager, steps=3):
    for _ in range(steps):
        x, y = batch()
        assert_close(program(x, y), eager.step(x, y))
    assert_close(program.state_dict(), eager.model.state_dict())


@pytest.mark.parametrize("device", ["ndarray", "xla:cpu", "cpu", "tch"])
def test_a_step_trains_takes_a_new_rate_and_is_saved_again(reloaded, device):
    twin, eager = trainer(), trainer()
    before = state_of(twin)
    program = reloaded(ws.trace(twin.step, *batch()), device)
    assert_trains_alike(program, eager)
    for groups in (program.param_groups, eager.optimizer.param_groups):
        groups[0]["lr"], groups[0]["betas"] = 0.02, (0.8, 0.9)
    assert_trains_alike(program, eager)
    later = reloaded(program, device)
    assert later.param_groups[0]["lr"] == 0.02
    assert_trains_alike(later, eager)
    assert_close(state_of(twin), before)
    twin.model.load_state_dict(later.state_dict())


class CountsInPython(optim.Optimizer):
    """Keeps its step as an int, and rebinds its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            state["sum"] = state.get("sum", torch.zeros_like(p)) + p.grad
            p -= self.param_groups[0]["lr"] / state["step"] * state["sum"]


OPTIMIZERS = {
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "tensor rate": lambda p: optim.AdamW(p, lr=torch.tensor(0.01), amsgrad=True),
    "nadam": optim.NAdam,
    "python counter": CountsInPython,
}


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_go_on_from_where_they_stood(reloaded, name, steps_before):
    twin, eager = trainer(OPTIMIZERS[name]), trainer(OPTIMIZERS[name])
    for x, y in [batch() for _ in range(steps_before)]:
        twin.step(x, y), eager.step(x, y)
    program = reloaded(ws.trace(twin.step, *batch()))
    assert_trains_alike(program, eager, steps=1)
    program.param_groups[0]["lr"] = eager.optimizer.param_groups[0]["lr"] = 0.003
    assert_trains_alike(reloaded(program), eager)


def test_the_state_is_that_of_saving_and_not_of_tracing(reloaded):
    twin, eager = trainer(), trainer()
    graph = ws.trace(twin.step, *batch())
    x, y = batch()
    ws.compile(graph, device="ndarray")(x, y), eager.step(x, y)
    assert_trains_alike(reloaded(graph), eager)
    twin.model[0].weight = nn.Parameter(torch.zeros(64, 40))
    with pytest.raises(GuardError, match="weight was replaced"):
        reloaded(graph)


def test_random_draws_go_on_as_a_compiled_steps_would_across_saves_and_failures(reloaded):
    twin = trainer(make_model=lambda: nn.Sequential(nn.Dropout(), small_model()))
    x, y = batch()
    graph = ws.trace(twin.step, x, y)
    torch.rand(297)  # So that the generator's block of 624 words ends within the test.
    program = reloaded(graph)
    losses = [program(x, y) for _ in range(2)]
    with pytest.raises(IndexError):
        program(x, y + 3)
    program = reloaded(program)
    losses += [program(x, y) for _ in range(3)]
    compiled = ws.compile(graph, device="ndarray")
    assert_close(losses, [compiled(x, y) for _ in range(5)], rtol=0, atol=0)


def test_seeds_follow_torch_through_the_end_of_its_generators_block(reloaded):
    graph = ws.trace(lambda: torch.rand(2))
    torch.manual_seed(5)
    program, compiled = reloaded(graph), ws.compile(graph, device="ndarray")
    assert_close([program() for _ in range(320)], [compiled() for _ in range(320)])


@pytest.mark.parametrize("zeroing", ["never", "last", "in place"])
def test_gradients_that_a_step_carries_over_are_state(reloaded, zeroing):
    def make():
        twin = trainer(functools.partial(optim.SGD, lr=0.1))

        def step(x, y):
            if zeroing == "in place":
                twin.optimizer.zero_grad(set_to_none=False)
            loss = F.cross_entropy(twin.model(x), y)
            loss.backward()
            twin.optimizer.step()
            if zeroing == "last":
                twin.optimizer.zero_grad()
            return loss.item()

        twin.step = step
        twin.model(torch.ones(40)).sum().backward()
        return twin

    assert_trains_alike(reloaded(ws.trace(make().step, *batch())), make())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.norm, self.unused = nn.BatchNorm2d(2), nn.Linear(1, 1)
        self.first, self.tied = nn.Linear(24, 3), nn.Linear(24, 3)
        self.tied.weight = self.first.weight
        self.register_buffer("last", torch.zeros(3))
        self.register_buffer("private", torch.ones(3), persistent=False)
        self.hidden = (torch.zeros(8, 3), torch.zeros(()))

    def forward(self, x):
        x = self.norm(self.conv(x.view(8, 2, 4, 5))).flatten(1)
        out = self.first(x) + self.tied(x * x) * self.private + self.hidden[0] - self.hidden[1]
        self.hidden, self.last = (out.detach().tanh(), self.hidden[1] + 1), out.detach().sum(0)
        return out


def test_state_dict_has_the_models_own_keys_and_rebound_tensors_are_carried(reloaded, tmp_path):
    twin, eager = (trainer(functools.partial(optim.SGD, lr=0.01), Stateful) for _ in range(2))
    program = reloaded(ws.trace(twin.step, *batch()))
    assert_trains_alike(reloaded(program), eager)
    weights = program.state_dict()
    assert list(weights) == list(eager.model.state_dict())
    assert weights["tied.weight"] is weights["first.weight"]
    kept = copy.deepcopy(weights)
    program(*batch())
    assert_close(weights, kept)


def test_several_models_and_loose_weights_are_told_apart_by_name(reloaded):
    encoder, head, scale = nn.Linear(2, 2), nn.Linear(2, 1), torch.ones((), requires_grad=True)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.ones(1))
    optimizer = optim.SGD([*head.parameters(), scale], lr=1)

    def step(x):
        optimizer.zero_grad()
        criterion(head(encoder(x)) * scale, x[:, :1]).backward()
        optimizer.step()

    x = torch.rand(3, 2)
    program = reloaded(ws.trace(step, x))
    assert program(x) is step(x)
    both = nn.ModuleDict({"encoder": encoder, "head": head})
    assert_close(program.state_dict(), {**both.state_dict(), "scale": scale})


def test_a_bad_label_leaves_the_state_as_it_was(reloaded):
    eager, (x, y) = trainer(), batch()
    program = reloaded(ws.trace(trainer().step, x, y))
    with pytest.raises(IndexError, match="but got -1"):
        program(x.numpy(), np.full(8, -1))
    assert_trains_alike(program, eager)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("amsgrad", True, r"\['amsgrad'\] changed from False to True"),
        ("learning_rate", 0.1, r"differs in \['learning_rate'\]"),
        ("lr", "0.1", "Give a number"),
        ("lr", np.ones(2), "Give a number"),
        ("weight_decay", 0.1, "takes another branch"),
    ],
)
def test_a_setting_that_the_graph_cannot_follow_is_refused(reloaded, key, value, message):
    eager, program = trainer(), reloaded(ws.trace(trainer().step, *batch()))
    assert_trains_alike(program, eager, steps=1)
    group = dict(program.param_groups[0])
    program.param_groups[0][key] = value
    with pytest.raises(GuardError, match=message):
        program(*batch())
    program.param_groups[0] = group
    assert_trains_alike(program, eager, steps=1)


def test_a_step_whose_second_call_would_differ_is_refused(reloaded):
    class Lazy(nn.Module):
        total = None

        def forward(self, x):
            self.total = x + 0 if self.total is None else self.total + x
            return self.total * 2

    model, x = Lazy(), torch.ones(2)
    with pytest.raises(ArtifactError, match=r"total.*Run one step first"):
        reloaded(ws.trace(model, x))
    model(x)
    program = reloaded(ws.trace(model, x))
    assert_close([program(x), program(x)], [model(x), model(x)])


def test_written_state_that_partly_overlaps_is_refused(reloaded):
    whole = torch.zeros(4)
    part = whole[1:]
    with pytest.raises(ArtifactError, match="share part of their memory"):
        reloaded(ws.trace(lambda: part.add_(1).sum() + whole.sum()))
