"""Trains a small image classifier on all devices, beside an eager twin that sees the whole batch.

    XLA_FLAGS=--xla_force_host_platform_device_count=4 python examples/sharded_training.py run.pt
    torchrun --nproc-per-node 2 examples/sharded_training.py run.pt

Each run resumes from the checkpoint that the last one left, on however many devices.
"""

import argparse
import copy
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GLOBAL_BATCH = 32


def build():
    torch.manual_seed(0)  # Every process has to start from the same weights.
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 8),
    )
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def training_step(model, optimizer):
    def step(images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def global_batch(number):
    """Noise, in which the label's row is brighter."""
    generator = torch.Generator().manual_seed(number)
    labels = torch.randint(8, (GLOBAL_BATCH,), generator=generator)
    noise = torch.randn(GLOBAL_BATCH, 1, 8, 8, generator=generator)
    return noise + F.one_hot(labels, 8)[:, None, :, None], labels


def save(checkpoint, path):
    """A job that dies while it writes leaves the last checkpoint as it was."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    torch.save(checkpoint, unfinished)
    os.replace(unfinished, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--shard", choices=["data", "fsdp"], default="fsdp")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    (model, optimizer), done = build(), 0
    if options.checkpoint.exists():
        weights, moments, done = torch.load(options.checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    eager_step = training_step(*copy.deepcopy((model, optimizer)))
    step = ws.compile(training_step(model, optimizer), shard=options.shard)

    for number in range(done + 1, done + options.steps + 1):
        batch = global_batch(number)
        loss = step(*(tensor.tensor_split(PROCESSES)[RANK] for tensor in batch))
        wanted = eager_step(*batch)
        torch.testing.assert_close(loss, wanted, rtol=1e-4, atol=0)
        if RANK == 0 and number % 5 == 0:
            devices = ws.explain(step).devices
            print(f"step {number}: loss {loss:.5f} on {devices} devices, and {wanted:.5f} in eager")
            save([model.state_dict(), optimizer.state_dict(), number], options.checkpoint)


if __name__ == "__main__":
    main()
