"""What the files in `fixtures/` were made from. They are fixed, and so is what this computes.

The pickles refer to this module and its names.
"""

import dataclasses
import enum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FIXTURES = Path(__file__).with_name("fixtures")


def wave(*shape, phase=0):
    """Distinct floats that depend on no random generator."""
    return torch.arange(torch.Size(shape).numel()).add(phase).cos().view(shape)


def with_fixed_weights(model):
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            weight.copy_(wave(*weight.shape, phase=index))
    return model


def linear():
    return with_fixed_weights(nn.Linear(3, 2))


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Summary:
    total: object
    note: str


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


PLAIN_VALUES = (None, True, 3, 0.5, float("-inf"), 1 + 2j, "text")


def tree_arguments(phase=0):
    """Positional and keyword arguments of `trees`, with each kind of tree that a file has."""
    a, b, c, d, e, f = (wave(3, phase=phase + index) for index in range(6))
    nested = {"rows": [a, (b,)], 7: Pair(c, None), (1, "key"): Summary(d, "given")}
    spelled = torch.float64, Mode.SUM, {2, 1}, np.arange(3, dtype="int64")
    return (e, nested, PLAIN_VALUES, spelled, linear()), {"shift": f, "scale": 2.0}


def trees(x, nested, plain, spelled, model, *, shift, scale):
    a, (b,) = nested["rows"]
    total = (x + 2 * a + 3 * b + 4 * nested[7].left + 5 * nested[1, "key"].total) * scale - shift
    return {
        "containers": [(total.to(spelled[0]),), Pair(model(x).detach(), total.max(0))],
        "numbers": (total.sum().item(), total.argmax().item(), (total.sum() > 0).item()),
        "constants": [*plain, x.shape, x.dtype],
        (1, "key"): Summary(total * 2, "returned"),
    }


def written_arguments(total, counts, index, same_index, divisor):
    """`index` and `same_index` were one tensor."""
    total.mul_(2).add_(total[index].sum())
    counts[1:] += same_index
    return counts // divisor


def input_gradient(x, weight):
    """`x` required grad, and `weight` did not."""
    return torch.autograd.grad((x.sin() * weight).sum(), x)[0]


class Sequences(nn.Module):
    """Takes another branch for a length of 1, so that its file has several cases."""

    def __init__(self):
        super().__init__()
        self.register_buffer("positions", wave(6, 2))
        self.register_buffer("tokens_seen", torch.tensor(0))

    def forward(self, x, lengths):
        batch, length, _ = x.shape
        self.tokens_seen += batch * length
        lengths += length
        x = (x + self.positions[:length]) * length**-0.5
        if length > 1:
            x = x.cumsum(1)[:, 1:]
        return x.transpose(0, 1), x.sum() / batch, batch * length + length // 2


class TiedAndPermuted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 2, bias=False), nn.Linear(3, 2)
        self.first.weight = self.second.weight = nn.Parameter(torch.empty(3, 2).T)
        self.register_buffer("unused", wave(2, 3, 4).permute(1, 2, 0))

    def forward(self, x):
        return self.first(x) * self.second(x.sin())


def adam_training():
    """Saved before its first step, so the file holds optimizer state that did not exist yet."""
    model = with_fixed_weights(TiedAndPermuted())
    groups = [{"params": [model.first.weight]}, {"params": [model.second.bias], "lr": 0.02}]
    optimizer = torch.optim.Adam(groups, lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step


class WarmUp(torch.optim.Optimizer):
    """Branches in Python on its step counter, which is state in a file."""

    STEPS = 4

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            share = state["step"] / self.STEPS if state["step"] < self.STEPS else 1
            weight -= group["lr"] * share * weight.grad


def warm_up_training():
    """After one step. It never clears its gradients, so the file holds them too."""
    model = linear()
    optimizer = WarmUp(model.parameters())

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    step(wave(4, 3))
    return model, optimizer, step


def draws(x):
    return torch.rand(2), F.dropout(x)


def seed_generator():
    """Leaves two seeds in the generator's block of 624 words, so that a third needs a new one."""
    torch.manual_seed(5)
    torch.rand(620)


class ElementTypes(nn.Module):
    NAMES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 bfloat16 float16 float32
    float64 complex64 complex128"""

    def __init__(self):
        super().__init__()
        for name in self.NAMES.split():
            dtype = getattr(torch, name)
            values = (wave(3) * 9).abs() * (1 - 2j if dtype.is_complex else 1)
            self.register_buffer(f"of_{name}", values.to(dtype))
        self.register_buffer("empty", torch.zeros(0, 2))

    def forward(self):
        return [x.clone() for x in self.buffers()]


def scaled_sum(x, scale=2):
    return x.sum(0) * scale


def summary(x):
    return Summary(x.sum(0), "returned")
