"""A step in which the samples of a batch affect each other, so no split of it is right by luck."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


def normalized_trainer():
    """Batch norm, clipping and momentum. No axis of the last weight divides by four."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = nn.Sequential(
            nn.Linear(40, 30, bias=False), nn.BatchNorm1d(30), nn.Tanh(), nn.Linear(30, 3)
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return SimpleNamespace(model=model, optimizer=optimizer, step=step)
