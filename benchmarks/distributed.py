"""train_llama on torch.distributed, in processes that torchrun starts and that have a core each.

The sides take turns, and each one's losses are compared with those of eager DDP.
"""

from __future__ import annotations

import argparse
import collections
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import wholestep as ws
from workloads import WORKLOADS, Workload, language_model

CHECKED_STEPS, ROUNDS, STEPS_PER_ROUND = 5, 8, 3
WHOLE = ws.Options(whole=True)
Step = Callable[..., Tensor]


def llama(wrap: Callable[[nn.Module], nn.Module] = lambda model: model) -> Workload:
    model = WORKLOADS["train_llama"]().model
    return language_model(wrap(model), model.config.vocab_size)


def sharded(model: nn.Module) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


SIDES: dict[str, Callable[[], Step]] = {
    "eager DDP": lambda: llama(DistributedDataParallel).step,
    "DDP, compiled": lambda: ws.compile(llama(DistributedDataParallel).step, options=WHOLE),
    "eager fully_shard": lambda: llama(sharded).step,
    "fully_shard, compiled": lambda: ws.compile(llama(sharded).step),
    'shard="data"': lambda: ws.compile(llama().step, shard="data"),
    "no communication, eager": lambda: llama().step,
    "no communication, compiled": lambda: ws.compile(llama().step, options=WHOLE),
}


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def global_losses(name: str, step: Step, batches: list[Tensor]) -> Tensor:
    losses = torch.stack([step(ids) for ids in batches])
    if not name.startswith("shard="):  # Its loss is already that of the whole batch.
        dist.all_reduce(losses.div_(dist.get_world_size()))
    return losses


def seconds_per_call(call: Callable[[], object], count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    dist.barrier()
    return (time.perf_counter() - start) / count


def measure(names: list[str]) -> None:
    generator = torch.Generator().manual_seed(dist.get_rank())
    batches = [torch.randint(4096, (4, 128), generator=generator) for _ in range(CHECKED_STEPS)]
    steps = {name: SIDES[name]() for name in names}
    losses = {name: global_losses(name, step, batches) for name, step in steps.items()}
    seconds = collections.defaultdict(list)
    for name in names * ROUNDS:
        seconds[name].append(seconds_per_call(lambda x=name: steps[x](batches[0]), STEPS_PER_ROUND))
    say("| step | ms | speed against eager DDP | largest difference in loss |")
    say("| --- | ---: | ---: | ---: |")
    medians = {name: statistics.median(found) for name, found in seconds.items()}
    for name, median in medians.items():
        difference = ""
        if not name.startswith("no communication"):
            torch.testing.assert_close(losses[name], losses["eager DDP"], rtol=1e-5, atol=0)
            difference = f"{(losses[name] - losses['eager DDP']).abs().max():.0e}"
        say(
            f"| {name} | {median * 1e3:.0f} | {medians['eager DDP'] / median:.2f}x | {difference} |"
        )
    count = sum(x.numel() for x in llama().model.parameters())
    for tensor in (torch.zeros(1), torch.zeros(count)):
        times = [seconds_per_call(lambda x=tensor: dist.all_reduce(x), 5) for _ in range(ROUNDS)]
        say(f"all_reduce of {tensor.nbytes:,} bytes: {statistics.median(times) * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("sides", nargs="*", help="words that pick among: " + "; ".join(SIDES))
    given = parser.parse_args()
    if "RANK" not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        command = [*launcher, f"--nproc-per-node={given.processes}", *sys.argv]
        settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        sys.exit(subprocess.run(command, env=os.environ | settings).returncode)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["LOCAL_RANK"]) % len(cores)]})
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".* is not one graph")
    dist.init_process_group("gloo")
    picked = (x for x in SIDES if not given.sides or any(word in x for word in given.sides))
    measure([*dict.fromkeys(["eager DDP", *picked])])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
