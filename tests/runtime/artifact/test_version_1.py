"""Files of the first format, which every later release has to read.

One was written from `Network` and `training` below, after one step, and holds native code. The
other, from `every_op`, has each op of the first release. Never write them again: if this fails,
the reader has to learn to translate what has changed. tests/compatibility has further files.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from version_1_ops import every_op, rows

import wholestep as ws
from support import assert_close
from wholestep.errors import WholestepWarning

FIXTURE = Path(__file__).with_name("version_1.wstep")
# What its `torch.rand` gave in the release that wrote it.
DRAWS = [0.11865562, 0.78410554, 0.51836836, 0.46647507]


class Network(nn.Module):
    """Small, but of many kinds of op."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, padding=1, bias=False).to(memory_format=torch.channels_last)
        self.norm, self.layer_norm = nn.BatchNorm2d(4), nn.LayerNorm(4)
        self.embedding, self.head = nn.Embedding(3, 4), nn.Linear(4, 3)
        self.head.weight = self.embedding.weight

    def forward(self, images, ids):
        x = F.max_pool2d(self.norm(self.conv(images)).relu(), 2).flatten(2).transpose(1, 2)
        x = torch.cat([x, self.embedding(ids)], 1)[:, None]
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(F.gelu(self.layer_norm(x[:, 0, -1])))


def training(model, optimizer):
    def step(batch, labels, *, smoothing):
        optimizer.zero_grad()
        logits = model(batch["images"], batch["ids"])
        loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scores = logits.detach().softmax(1)
        return {"loss": loss.item(), "best": (scores.argmax(1), scores.amax(1))}, torch.rand(2)

    return step


def data(size):
    images = torch.arange(size * 32.0).view(size, 2, 4, 4).mul(0.7).sin()
    ids, labels = torch.arange(size * 2).view(size, 2) % 3, torch.arange(size) % 3
    return {"images": images, "ids": ids}, labels


def first_state():
    model = Network()
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            weight.copy_(torch.arange(weight.numel()).add(index).cos().view(weight.shape))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("device", ["ndarray", "cpu"])
def test_it_goes_on_training_as_eager_does(device, recwarn):
    model, optimizer = first_state()
    eager = training(model, optimizer)
    eager(*data(4), smoothing=0.1)
    program = ws.load(FIXTURE, device=device)
    notices = [x for x in recwarn if x.category is WholestepWarning]
    assert ["rebuilt from its IR" in str(x.message) for x in notices] == [True] * (device == "cpu")
    program.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = 0.05
    draws = []
    for size in (4, 1 if device == "ndarray" else 4):
        actual, draw = program(*data(size), smoothing=0.1)
        assert_close(actual, eager(*data(size), smoothing=0.1)[0], rtol=1e-5, atol=1e-5)
        draws += draw.tolist()
    assert_close(program.state_dict(), model.state_dict())
    assert draws == pytest.approx(DRAWS)


def test_each_op_keeps_its_name_its_attributes_and_its_meaning():
    program = ws.load(FIXTURE.with_name("version_1_ops.wstep"), device="ndarray")
    for count in (6, 9):
        actual, expected = program(rows(count)), every_op(rows(count))
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
