"""A branch on data is taken at capture, and is a check in later calls."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from support import assert_same_state, batch, compile_whole, state_of, trainer

IS_BAD = {
    "tensor": lambda loss: not torch.isfinite(loss),
    "number": lambda loss: math.isnan(loss.item()),
    "float": lambda loss: not float(loss) < 1e9,
}


@pytest.mark.parametrize("name", IS_BAD)
def test_a_batch_whose_loss_is_not_finite_is_skipped(told_twice, device, name):
    def story(wrap):
        twin, skipped = trainer(), []

        @wrap
        def step(x, y):
            twin.optimizer.zero_grad()
            loss = F.cross_entropy(twin.model(x), y)
            if IS_BAD[name](loss):
                skipped.append(len(skipped))
                return None
            loss.backward()
            twin.optimizer.step()
            return loss.item()

        for call in range(8):
            x, y = batch()
            yield step(x * math.nan if call in (2, 5) else x, y), skipped, state_of(twin)

    told_twice(story, captures=2, device=device)


def test_an_assertion_holds_or_raises_as_in_eager(told_twice):
    def story(wrap):
        total = torch.zeros(())

        @wrap
        def step(x):
            total.add_(1)
            assert (x > 0).all(), f"negative: {x.min()}"
            total.add_(x.sum())

        for value in (1.0, 2.0, 3.0):
            step(torch.full((2,), value))
            yield total

    told_twice(story)

    def failing(wrap):
        total = torch.zeros(())

        @wrap
        def step(x):
            total.add_(1)
            if not (x > 0).all():
                raise AssertionError

        for value in (1.0, -2.0, 3.0):
            with pytest.raises(AssertionError) if value < 0 else contextlib.nullcontext():
                step(torch.full((2,), value))
            yield total

    told_twice(failing)


def test_a_branch_after_a_random_draw_and_after_the_optimizer_sees_this_calls_values():
    twin = trainer()

    @ws.compile(device="ndarray")
    def step(x, y):
        twin.step(x, y)
        draw, size = torch.rand(()), twin.model[0].weight.square().mean()
        return draw, bool(draw > 0.9), size, bool(size > 1e-3)

    for _ in range(12):
        draw, is_high, size, is_large = step(*batch())
        assert (is_high, is_large) == (draw.item() > 0.9, size.item() > 1e-3)
    assert ws.explain(step).captures <= 2 and ws.explain(step).pieces == 1


def test_a_branch_with_named_dimensions():
    def step(x):
        return x * 2 if (x > 100).any() else -x

    compiled = ws.compile(step, "ndarray", dynamic={0: {0: "n"}})
    for x in (torch.ones(3), torch.ones(5), torch.full((4,), 200.0), torch.ones(7)):
        assert torch.equal(compiled(x), step(x))
    assert ws.explain(compiled).captures == 2


def test_a_branch_that_often_flips_is_left_to_python(told_twice):
    def story(wrap):
        layer = nn.Linear(2, 2).requires_grad_(False)
        step = wrap(lambda x: layer(x) if x.sum() > 0 else -layer(x))
        for call in range(40):
            yield step(torch.ones(2) * (-1) ** call)

    report = told_twice(story, split="is not one graph")
    assert report.pieces == 1 and report.splits and report.compiled_share > 0.5


def test_with_whole_a_branch_on_data_is_the_documented_error():
    with pytest.raises(ws.errors.UninitializedValueError):
        compile_whole(lambda x: x if x.sum() > 0 else -x, "ndarray")(torch.ones(2))


def with_jitter(a):
    try:
        return torch.linalg.cholesky(a)
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(a + 3 * torch.eye(2))


def or_zero(a):
    with contextlib.suppress(IndexError):
        return F.embedding(a[0].long(), a)
    return a * 0


@pytest.mark.parametrize("function", [with_jitter, or_zero])
def test_an_op_that_fails_on_some_data_reaches_its_handler(told_twice, function):
    def story(wrap):
        step = wrap(function)
        for a in (torch.eye(2), torch.tensor([[1.0, 3.0], [3.0, 1.0]]), torch.eye(2)):
            yield step(a)

    report = told_twice(story, split="is not one graph")
    assert (report.captures, report.pieces, report.splits) == (1, 1, [])


def test_a_failure_that_no_handler_takes_still_changes_nothing():
    ours, theirs = trainer(), trainer()

    @ws.compile(device="ndarray")
    def step(x, y):
        try:
            with torch.enable_grad():
                return ours.step(x, y)
        except TypeError:
            return None

    x, y = batch()
    step(x, y), theirs.step(x, y)
    for _ in range(2):
        with pytest.raises(ws.errors.IndexOutOfRangeError):
            step(x, y + 7)
    assert_same_state(ours, theirs)


def _scaled_step():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9, dampening=0.5)
    scaler = torch.amp.GradScaler("cpu")

    def step(x):
        optimizer.zero_grad()
        scaler.scale((weight * x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return weight.detach().clone()

    return step


@pytest.mark.parametrize(
    ("make", "beyond", "within", "cause"),
    [
        (lambda: lambda x: x.bincount(minlength=2), [0, 3], [0, 1], "shapes are fixed"),
        (_scaled_step, [torch.inf, 1.0], [2.0, 1.0], "skips the very first step"),
        (lambda: lambda x: (x[x > 1] * x[x > 2 - x[0]]).sum(), [1.0, 2.0], [1.0, 3.0], None),
        (lambda: lambda x: (x[x > 0] * x[x.flip(0) > 0]).sum(), [-1.0, 2.0], [1.0, 3.0], "mask"),
    ],
)
def test_data_that_only_a_graph_cannot_take(told_twice, make, beyond, within, cause):
    def story(wrap):
        step = wrap(make())
        for values in (beyond, within, within):
            yield step(torch.tensor(values))

    assert told_twice(story, captures=2, split=cause).pieces == 1


def test_the_cause_names_a_counter_that_is_needed_as_an_index():
    def story(wrap):
        step = wrap(lambda x, epoch: x / sum(1 for _ in range(epoch + 1)))
        return (step(torch.ones(2), epoch) for epoch in range(12))

    with pytest.warns(ws.errors.WholestepWarning, match="epoch has changed, and is needed as a"):
        assert [x[0].item() for x in story(ws.compile)][-1] == pytest.approx(1 / 12)
