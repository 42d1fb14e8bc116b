"""Trains over DistributedDataParallel with the whole step compiled, and resumes if it was stopped.

torchrun --nproc-per-node 2 examples/distributed_training.py run.pt
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import wholestep as ws

STEPS, STEPS_PER_CHECKPOINT = 300, 50
path = sys.argv[1]
dist.init_process_group("gloo")
rank, processes = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
teacher = nn.Linear(32, 4).requires_grad_(False)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
done = 0
if os.path.exists(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
ddp = nn.parallel.DistributedDataParallel(model)


@ws.compile(options=ws.Options(whole=True))
def train_step(x, y):
    """Two halves of a batch, with one exchange of gradients. Returns the mean loss of all ranks."""
    optimizer.zero_grad()
    (first_x, second_x), (first_y, second_y) = x.chunk(2), y.chunk(2)
    with ddp.no_sync():
        first = F.cross_entropy(ddp(first_x), first_y) / 2
        first.backward()
    second = F.cross_entropy(ddp(second_x), second_y) / 2
    second.backward()
    optimizer.step()
    loss = (first + second).detach() / processes
    dist.all_reduce(loss)
    return loss


for step in range(done + 1, STEPS + 1):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(step * processes + rank))
    loss = train_step(x, teacher(x).argmax(1))
    if rank == 0 and step % STEPS_PER_CHECKPOINT == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{path}.unfinished")
        os.replace(f"{path}.unfinished", path)  # A kill leaves the last checkpoint whole.
        print(f"step {step}: loss {loss:.3f}")
dist.destroy_process_group()
