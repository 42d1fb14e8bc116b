import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, state_of, trainer

CHECKED = ws.Options(check_nan=True)


def failure(function, *args, device="ndarray"):
    with pytest.raises(ws.errors.CheckFailedError) as raised:
        ws.compile(function, device=device, options=CHECKED)(*args)
    lines = str(raised.value).splitlines()
    return lines[0], lines[-1].strip()


def test_the_first_op_is_named_even_if_a_later_one_hides_it(device):
    weight = torch.eye(2)

    def step(x):
        y = (x @ weight).log()
        z = x.sqrt()
        return (y + z).nan_to_num()

    message, code = failure(step, torch.tensor([[1.0, -1.0]]), device=device)
    assert message.startswith("check_nan: aten.log produced a NaN in its f32[1,2]")
    assert code == "y = (x @ weight).log()"


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_an_infinity_is_named_as_one(dtype):
    message, _ = failure(lambda x: (x + 1).log() * 2, torch.tensor([1, -1], dtype=dtype))
    assert "aten.log produced an infinity" in message


def test_a_large_double_is_finite():
    x = torch.tensor([1e150], dtype=torch.float64)
    assert_close(ws.compile(torch.square, device="ndarray", options=CHECKED)(x), x * x)


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt()


def test_a_gradient_is_blamed_on_its_forward_op_and_no_state_changes():
    twin = trainer(torch.optim.SGD, lambda: nn.Sequential(nn.Linear(40, 3), Root()))
    before = state_of(twin)
    message, code = failure(twin.step, *batch(), device=None)
    assert "the gradient of aten.sqrt in model.1 produced an infinity" in message
    assert code == "return (x * 0).sqrt()"
    assert_close(state_of(twin), before, rtol=0, atol=0)


def test_a_nan_that_was_passed_in_is_named_by_its_argument():
    message, _ = failure(lambda good, bad: good + bad, torch.ones(1), torch.tensor([math.nan]))
    assert "bad held a NaN before the call" in message


def test_masks_and_what_an_op_discards_raise_no_false_alarm():
    def step(x, bias):
        scores = x.masked_fill(x < 0, -math.inf) * 2 + bias
        attended = F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)
        return scores.softmax(-1), scores.logsumexp(-1), torch.xlogy(x * 0, x * 0), attended

    x = torch.tensor([[1.0, -1.0, 2.0], [3.0, 4.0, -2.0]])
    bias = torch.tensor([0, 0, -math.inf])
    assert_close(ws.compile(step, device="ndarray", options=CHECKED)(x, bias), step(x, bias))
    message, _ = failure(step, -x.abs(), bias)
    assert "aten._softmax produced a NaN" in message


def test_a_healthy_step_trains_as_without_the_check():
    eager, twin, (x, y) = trainer(), trainer(), batch()
    step = ws.compile(twin.step, device="ndarray", options=CHECKED)
    for _ in range(2):
        assert_close(step(x, y), eager.step(x, y))
    assert_same_state(twin, eager)


def test_a_captured_graph_can_be_checked():
    graph = ws.trace(torch.log, torch.ones(2))
    assert "aten.log produced a NaN" in failure(graph, -torch.ones(2))[0]
