"""What a step reads and writes in an optimizer's tables, besides tensors and numbers."""

import pytest
import torch

import wholestep as ws


def training(cls=torch.optim.SGD, **options):
    weight = torch.ones(1, requires_grad=True)
    optimizer = cls([weight], **{"lr": 0.1, **options})

    def train():
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()

    return weight, optimizer, train


def optimizer_with(update):
    class Custom(torch.optim.Optimizer):
        def __init__(self, parameters, **defaults):
            super().__init__(parameters, defaults)
            self.is_first = True

        @torch.no_grad()
        def step(self):
            (parameter,) = self.param_groups[0]["params"]
            update(self, parameter, self.state[parameter])

    return Custom


def by_a_first_step_flag(optimizer, parameter, state):
    state["sum"] = parameter.grad.clone() if optimizer.is_first else state["sum"] + parameter.grad
    optimizer.is_first = False
    parameter.sub_(0.1 * state["sum"])


def in_alternating_phases(optimizer, parameter, state):
    state["odd"] = not state.get("odd", False)
    parameter.sub_(parameter.grad * (0.1 if state["odd"] else 0.3))


def at_every_second_step(optimizer, parameter, state):
    if state.get("kept") is None:
        state["kept"] = parameter.grad.clone()
    else:
        parameter.sub_(0.1 * (state["kept"] + parameter.grad))
        state["kept"] = None


def by_a_passing_number(optimizer, parameter, state):
    scale = state.get("scale")
    parameter.sub_(parameter.grad * (0.1 if scale is None else scale))
    state["scale"] = 0.3 if scale is None else None


@pytest.mark.parametrize(
    "update",
    [
        by_a_first_step_flag,
        in_alternating_phases,
        at_every_second_step,
        by_a_passing_number,
    ],
)
def test_entries_that_change_their_form(told_twice, update):
    def story(wrap):
        weight, _, train = training(optimizer_with(update))
        step = wrap(train)
        for _ in range(7):
            step()
            yield weight

    told_twice(story, captures=3)


def test_no_graph_is_made_of_state_that_alternates():
    *_, train = training(optimizer_with(in_alternating_phases))
    with pytest.raises(ws.errors.CaptureError, match="another form after its second step"):
        ws.trace(train)


def test_a_flag_on_a_stock_optimizer(told_twice):
    def story(wrap):
        weight, optimizer, train = training(torch.optim.Adam)
        optimizer.odd = False
        step = wrap(lambda: (train(), setattr(optimizer, "odd", not optimizer.odd)))
        for _ in range(5):
            step()
            yield weight, optimizer.odd

    told_twice(story, captures=2)


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize(
    "has_state",
    [
        lambda state, x: x in state,
        lambda state, x: bool(state[x]),
        lambda state, _: len(state),
        lambda state, _: 1 if state else 0,
    ],
)
def test_asking_for_the_state_before_the_first_step(told_twice, cls, has_state):
    def story(wrap):
        weight, optimizer, train = training(cls)

        def warming_up():
            optimizer.param_groups[0]["lr"] = 0.01 if has_state(optimizer.state, weight) else 0.001
            train()

        step = wrap(warming_up)
        for _ in range(4):
            step()
            yield weight

    told_twice(story, captures=2)


@pytest.mark.parametrize(
    "scale",
    [lambda x: x.get("scale", 1.0), lambda x: 1 - ("scale" in x), lambda x: {**x}.get("scale", 1)],
)
def test_a_key_that_a_group_gets_later(told_twice, scale):
    def story(wrap):
        weight, optimizer, train = training()

        def scaled():
            optimizer.param_groups[0]["lr"] = 0.1 * scale(optimizer.param_groups[0])
            train()

        step = wrap(scaled)
        for call in range(5):
            if call == 3:
                optimizer.param_groups[0]["scale"] = 0.0
            step()
            yield weight

    told_twice(story, captures=2)


def test_a_group_that_the_optimizer_has_replaced(told_twice):
    def story(wrap):
        weight, optimizer, train = training()
        group = optimizer.param_groups[0]
        step = wrap(lambda rate: (group.update(lr=rate), train()))
        for rate in (0.1, 0.2, 0.3, 5.0):
            if rate > 1:
                optimizer.load_state_dict(optimizer.state_dict())
            step(rate)
            yield weight, group["lr"], optimizer.param_groups[0]["lr"]

    told_twice(story, captures=3)


def test_a_list_of_hyperparameters_that_is_changed_in_place(told_twice):
    def story(wrap):
        weight, optimizer, train = training(torch.optim.Adam)
        optimizer.param_groups[0]["betas"] = betas = [0.9, 0.99]

        def decaying():
            optimizer.param_groups[0]["betas"][0] *= 0.5
            train()

        step = wrap(decaying)
        for _ in range(3):
            step()
            yield weight, betas

    told_twice(story, split="param_groups in place")


def test_nested_lists_in_a_group(told_twice):
    def update(optimizer, parameter, state):
        memo = optimizer.param_groups[0]["memo"][0]
        memo[0] += 1
        parameter.sub_(parameter.grad * 0.1 / memo[0])

    def story(wrap):
        weight, optimizer, train = training(optimizer_with(update), memo=[[0]])
        step = wrap(train)
        for _ in range(4):
            step()
            yield weight, optimizer.param_groups[0]["memo"]

    told_twice(story)


def test_a_step_that_the_scaler_skips_has_no_python_effect(told_twice):
    def story(wrap):
        weight, optimizer, _ = training()
        scaler, taken = torch.amp.GradScaler("cpu"), []
        optimizer.register_step_post_hook(lambda *_: taken.append(1))

        def scaled(x):
            optimizer.zero_grad()
            scaler.scale((weight * x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        step = wrap(scaled)
        for x in (1.0, 1.0, float("inf"), 1.0):
            step(torch.tensor(x))
            yield weight, len(taken), scaler.get_scale()

    told_twice(story, split="change Python objects")
