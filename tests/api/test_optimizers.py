"""Stock and hand-written optimizers, and schedulers, against eager."""

import copy
import inspect
import math
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from twins import assert_same_story, raises_at

import wholestep as ws
from support import batch, compile_whole, trainer
from wholestep import errors

STOCK = {
    name: cls
    for name, cls in vars(optim).items()
    if inspect.isclass(cls) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
FORMS = [
    (name, form)
    for name, cls in STOCK.items()
    for form in ("plain", "foreach", "fused")
    if form == "plain" or form in inspect.signature(cls).parameters
]
# Muon orthogonalizes in bfloat16, which has eight bits.
TOLERANCES = {"Muon": {"rtol": 0, "atol": 1e-3}}


def tiny():
    return nn.Sequential(nn.Linear(40, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False))


def training(make_optimizer, steps=4, make_scheduler=None, dtype=torch.float32):
    def story(wrap):
        twin = trainer(make_optimizer, lambda: tiny().to(dtype))
        scheduler = make_scheduler and make_scheduler(twin.optimizer)
        step = wrap(twin.step)
        for _ in range(steps):
            x, y = batch()
            loss = step(x.to(dtype), y)
            yield loss, twin.model, twin.optimizer
            if scheduler:
                plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
                scheduler.step(*[loss.item()] * plateau)

    return story


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_every_stock_optimizer_with_two_groups_and_a_scheduler(name, form):
    def make(parameters):
        first, second = parameters
        groups = [{"params": [first], "lr": 0.02}, {"params": [second]}]
        return STOCK[name](groups, **{} if form == "plain" else {form: True})

    story = training(make, 8, lambda o: lr_scheduler.ExponentialLR(o, 0.9))
    # RAdam takes another branch from its sixth step on.
    captures = 2 if name == "RAdam" else 1
    assert_same_story(story, "ndarray", captures, **TOLERANCES.get(name, {}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "maximize": True, "fused": True}),
        ("SGD", {"lr": torch.tensor(0.1), "momentum": 0.9}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        ("Adam", {"betas": (0.0, 0.9)}),
        ("Adam", {"lr": torch.tensor(0.1), "betas": (torch.tensor(0.8), torch.tensor(0.9))}),
        ("AdamW", {"lr": torch.tensor(0.1), "fused": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
        ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("ASGD", {"lambd": 0.1, "weight_decay": 0.1}),
        ("Adafactor", {"weight_decay": 0.1}),
    ],
)
def test_stock_options(name, options):
    story = training(
        lambda p: STOCK[name](p, **copy.deepcopy(options)), 5, lambda o: lr_scheduler.StepLR(o, 2)
    )
    assert_same_story(story, "ndarray", captures=1)


def test_centered_rmsprop():
    """In float64: in float32, eager's own rounding error here is as large as the tolerance."""

    def make(parameters):
        return optim.RMSprop(parameters, momentum=0.9, centered=True, weight_decay=0.1)

    story = training(make, 5, lambda o: lr_scheduler.StepLR(o, 2), torch.float64)
    assert_same_story(story, "ndarray", captures=1)


@pytest.mark.parametrize("name", ["NAdam", "Adafactor", "Rprop"])
def test_optimizers_with_symbolic_arithmetic_on_xla_too(lowered_device, name):
    assert_same_story(training(STOCK[name]), lowered_device, captures=1)


@pytest.mark.parametrize("make", [optim.Adam, optim.AdamW])
def test_adams_first_step_costs_later_steps_nothing(make):
    assert "is_first_step" not in str(ws.trace(trainer(make).step, *batch()))


def test_lbfgs_is_refused_by_name():
    model = tiny()
    optimizer = optim.LBFGS(model.parameters())

    def step(x):
        return optimizer.step(lambda: model(x).sum())

    with raises_at(errors.CaptureError, "LBFGS cannot be captured", "optimizer.step"):
        compile_whole(step, "ndarray")(batch()[0])
    assert not optimizer.state


def test_lbfgs_takes_a_compiled_closure():
    def story(wrap):
        model, (x, y) = tiny(), batch()
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)

        @wrap
        def closure():
            model.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        yield optimizer.step(closure), model

    assert_same_story(story, "ndarray", captures=1)


SCHEDULERS = {
    "Lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 2, 1)),
    "Multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.5),
    "MultiStep": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "Constant": lambda o: lr_scheduler.ConstantLR(o, total_iters=2),
    "Linear": lr_scheduler.LinearLR,
    "Polynomial": lambda o: lr_scheduler.PolynomialLR(o, 3),
    "Cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 3),
    "Restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "Cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6),
    "Plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9),
    "Sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 3)], [2]
    ),
    "Chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]
    ),
    "SWA": lambda o: optim.swa_utils.SWALR(o, 0.01, 3),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_causes_no_capture_and_no_warning(name):
    story = training(lambda p: optim.SGD(p, 0.1, 0.9), 5, SCHEDULERS[name])
    assert_same_story(story, "ndarray", captures=1)


class ClassicAdam(optim.Optimizer):
    """A Python step count, `.data`, and whichever square root it is given."""

    def __init__(self, parameters, root=None):
        super().__init__(parameters, {"lr": 0.01, "betas": (0.9, 0.99)})
        self.root = root or (lambda x: math.sqrt(x))

    def step(self, closure=None):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                grad, state = p.grad.data, self.state[p]
                if len(state) == 0:
                    state.update(step=0, m=torch.zeros_like(p.data), v=torch.zeros_like(p.data))
                state["step"] += 1
                state["m"].mul_(beta1).add_(grad, alpha=1 - beta1)
                state["v"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
                size = (
                    group["lr"]
                    * self.root(1 - beta2 ** state["step"])
                    / (1 - beta1 ** state["step"])
                )
                p.data.addcdiv_(state["m"], state["v"].sqrt().add_(1e-6), value=-size)


class Rebinding(optim.Optimizer):
    """New tensors on every step, with its counts in the group and on itself."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for p in group["params"]:
                self.state[p]["m"] = m = 0.9 * self.state[p].get("m", 0) + p.grad
                p.data = p.data - group["lr"] * min(1, self.count / 3) / group["step"] * m


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "decay": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if "m" not in self.state[p]:
                    self.state[p]["m"] = p.grad.clone()
                if group["decay"] > 0:
                    p *= 1 - group["lr"] * group["decay"]
                p -= group["lr"] * self.state[p]["m"].lerp(p.grad, 0.1).sign()
                self.state[p]["m"].lerp_(p.grad, 0.01)


class Lookahead(optim.Optimizer):
    """Wraps another optimizer, counts in `state` itself, and keeps tensors in lists."""

    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, 0.1, 0.9)
        super().__init__(self.inner.param_groups, {})
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.state["count"] = self.state.get("count", 0) + 1
        if self.state["count"] % 2 == 0:
            for index, p in enumerate(self.param_groups[0]["params"]):
                self.slow[index] = self.slow[index].lerp(p, 0.5)
                p.copy_(self.slow[index])


class Flagged(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self._started = False

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not self._started:
                self.state[p]["pair"] = [p.grad.clone(), p.grad.square()]
            pair = self.state[p]["pair"]
            pair[0] = pair[0] + p.grad
            p -= self.param_groups[0]["lr"] * pair[0] / (1 + pair[1].add_(p.grad.square()))
        self._started = True


class Halving(optim.AdamW):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad /= 2
        super().step()


@pytest.mark.parametrize(
    ("make", "captures"),
    [
        (ClassicAdam, 1),
        (lambda p: ClassicAdam(p, lambda x: x**0.5), 1),
        (lambda p: ClassicAdam(p, np.sqrt), 1),
        (lambda p: ClassicAdam(p, lambda x: sqrt(x)), 1),
        (Rebinding, 1),
        (Lookahead, 3),
        (Flagged, 2),
        (Lion, 1),
        (Halving, 1),
    ],
)
def test_a_hand_written_optimizer_class(make, captures):
    story = training(make, 5, lambda o: lr_scheduler.ExponentialLR(o, 0.9))
    assert_same_story(story, "ndarray", captures)


def subtract(p, velocity, index):
    with torch.no_grad():
        p -= 0.1 * p.grad
        p.grad.zero_()


def subtract_data(p, velocity, index):
    p.data -= 0.1 * p.grad.data
    p.grad = None


def momentum_in_place(p, velocity, index):
    p.data.add_(velocity[index].mul_(0.9).add_(p.grad), alpha=-0.1)
    p.grad.data.zero_()


def momentum_rebound(p, velocity, index):
    velocity[index] = 0.9 * velocity[index] + p.grad
    p.data = p.data - 0.1 * velocity[index]
    del p.grad


@pytest.mark.parametrize("update", [subtract, subtract_data, momentum_in_place, momentum_rebound])
def test_a_hand_written_update(lowered_device, update):
    def story(wrap):
        model = tiny()
        velocity = [torch.zeros_like(p) for p in model.parameters()]

        @wrap
        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            for index, p in enumerate(model.parameters()):
                update(p, velocity, index)

        for _ in range(4):
            yield step(*batch()), model, velocity

    assert_same_story(story, lowered_device, captures=1)


def test_an_optimizer_that_is_a_plain_class_keeps_counting():
    class PlainAdam:
        def __init__(self, parameters):
            self.parameters, self.lr, self.t = list(parameters), 0.01, torch.zeros(())
            self.m = {p: torch.zeros_like(p) for p in self.parameters}

        @torch.no_grad()
        def step(self):
            self.t += 1
            for p in self.parameters:
                self.m[p] = 0.9 * self.m[p] + 0.1 * p.grad
                p -= self.lr * self.m[p] / (1 - 0.9**self.t)

        def zero_grad(self):
            for p in self.parameters:
                p.grad = None

    def story(wrap):
        twin = trainer(PlainAdam, tiny)
        step = wrap(twin.step)
        for _ in range(4):
            yield step(*batch()), twin.model, twin.optimizer.t

    assert_same_story(story, "ndarray", captures=1)


def test_a_closure_runs_once_per_step():
    def story(wrap):
        model = nn.Sequential(nn.BatchNorm1d(40), tiny())
        optimizer = optim.Adam(model.parameters())

        @wrap
        def step(x, y):
            def closure():
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                return loss

            return optimizer.step(closure)

        for _ in range(3):
            yield step(*batch()), model, optimizer

    assert_same_story(story, "ndarray", captures=1)


def test_an_optimizer_may_step_twice_in_one_call():
    def story(wrap):
        twin = trainer(lambda p: optim.SGD(p, 0.1, 0.9, 0.3), tiny)
        step = wrap(lambda x, y: [twin.step(x, y), twin.step(-x, y)])
        for _ in range(3):
            yield step(*batch()), twin.model, twin.optimizer

    assert_same_story(story, "ndarray", captures=1)


def test_an_optimizer_made_inside_the_step_starts_afresh_each_call():
    def story(wrap):
        @wrap
        def fit(target):
            w = torch.zeros(3, requires_grad=True)
            optimizer = optim.Adam([w], lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                (w - target).square().sum().backward()
                optimizer.step()
            return w.detach()

        for _ in range(3):
            yield fit(torch.randn(3))

    assert_same_story(story, "ndarray", captures=1)


def test_a_parameter_that_joins_late_has_its_own_first_step():
    def story(wrap):
        twin = trainer(make_model=tiny)
        step = wrap(twin.step)
        for trained in False, False, True, True, False, True:
            twin.model[0].requires_grad_(trained)
            yield step(*batch()), twin.model, twin.optimizer

    assert_same_story(story, "ndarray")


def test_a_graph_refuses_a_rate_that_the_step_sets_itself():
    twin = trainer()

    def step(x, y):
        twin.optimizer.param_groups[0]["lr"] *= 0.9
        return twin.step(x, y)

    with pytest.raises(errors.PythonWriteError, match="param_groups"):
        ws.trace(step, *batch())
    assert twin.optimizer.param_groups[0]["lr"] == 1e-3


def test_the_step_can_report_the_current_rate():
    def story(wrap):
        twin = trainer(make_model=tiny)
        scheduler = lr_scheduler.StepLR(twin.optimizer, 1)
        groups = twin.optimizer.param_groups
        step = wrap(lambda x, y: (twin.step(x, y), groups[0]["lr"], scheduler.get_last_lr()[0]))
        for _ in range(3):
            yield step(*batch())
            scheduler.step()

    assert_same_story(story, "ndarray")


@pytest.mark.parametrize("make", [optim.AdamW, ClassicAdam])
def test_training_resumes_from_a_checkpoint_mid_run(lowered_device, make, tmp_path):
    def story(wrap):
        twin = trainer(make, tiny)
        step = wrap(twin.step)
        blank = copy.deepcopy([twin.model.state_dict(), twin.optimizer.state_dict()])
        for index in range(7):
            if index == 2:
                torch.save([twin.model.state_dict(), twin.optimizer.state_dict()], tmp_path / "a")
            if index in (4, 5):
                weights, moments = torch.load(tmp_path / "a") if index == 5 else blank
                twin.model.load_state_dict(weights)
                twin.optimizer.load_state_dict(moments)
            yield step(*batch()), twin.model, twin.optimizer

    assert_same_story(story, lowered_device, captures=1)
