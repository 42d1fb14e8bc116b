"""How many launches a step takes, and how much memory it moves and holds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import assert_same_story

import wholestep as ws
from gpu_plan import count_eager
from triton_support import DEVICE, program_of
from workloads import WORKLOADS

ONE_LAUNCH = {
    "softmax": lambda x, w: x.softmax(-1),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "rms norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "bias, gelu and dropout": lambda x, w: F.dropout(F.gelu(x + w), 0.1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(8, 128, 768), (4, 50_257)], ids=str)
@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(name, shape, dtype):
    arguments = torch.empty(shape, dtype=dtype), torch.empty(shape[-1], dtype=dtype)
    assert ws.explain(ws.compile(ws.trace(ONE_LAUNCH[name], *arguments), DEVICE)).launches == 1


def parameters_with_gradients(count):
    shapes = [(i + 2, 3 + i % 7) if i % 3 else (5 * i + 2,) for i in range(count)]
    parameters = nn.ParameterList(map(torch.randn, shapes))
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def test_adamw_over_100_tensors_is_at_most_three_launches():
    def story(wrap):
        parameters = parameters_with_gradients(100)
        optimizer = torch.optim.AdamW(parameters, 0.1)
        step = wrap(lambda: optimizer.step())
        for _ in range(2):
            yield step(), parameters, optimizer

    (step,) = assert_same_story(story, DEVICE, captures=1)
    assert 0 < ws.explain(step).launches <= 3


def test_the_launches_of_clipping_do_not_grow_with_the_parameters():
    def launches(count):
        def story(wrap):
            parameters = parameters_with_gradients(count)
            yield wrap(lambda: nn.utils.clip_grad_norm_(parameters, 1.0))(), parameters

        return ws.explain(*assert_same_story(story, DEVICE)).launches

    assert launches(10) == launches(40) <= 4


def test_llama_takes_a_quarter_of_eagers_launches_and_half_its_bytes():
    workload = WORKLOADS["train_llama"]()
    eager, calls = count_eager(workload), program_of(workload.step, *workload.batch()).calls({})
    assert len(calls) <= eager.launches / 4
    assert sum(call.work.bytes_moved for call in calls) <= eager.bytes_moved / 2


def test_dead_temporaries_give_their_memory_to_later_ones():
    def scratch_bytes(layers):
        def f(x, weight):
            for _ in range(layers):
                x = (x @ weight).relu()
            return x

        return program_of(f, torch.empty(64, 64), torch.empty(64, 64)).planned_bytes

    assert scratch_bytes(3) == scratch_bytes(12) == 2 * 64 * 64 * 4
