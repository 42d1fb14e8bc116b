"""train_llama on torch.distributed, in processes that torchrun starts and that have a core each.

The sides take turns, and each one's losses are compared with those of eager DDP.
"""

from __future__ import annotations

import argparse
import collections
import ctypes
import gc
import os
import pathlib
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
MEMORY_LAYERS = 16
BUCKETS, SHARDED_GROUPS = 2, 5  # Those of train_llama.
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
    extrapolate(*(all_reduce_seconds(torch.zeros(size)) for size in (1, count)))


def all_reduce_seconds(tensor: Tensor) -> float:
    times = [seconds_per_call(lambda: dist.all_reduce(tensor), 10) for _ in range(ROUNDS)]
    say(f"all_reduce of {tensor.nbytes:,} bytes: {statistics.median(times) * 1e3:.2f} ms")
    return statistics.median(times)


def extrapolate(of_nothing: float, of_gradients: float) -> None:
    """A pass around a ring of n takes n - 1 hops, and sends (n - 1) / n of the bytes."""
    size = dist.get_world_size()
    hop = of_nothing / 2 / (size - 1)
    whole = (of_gradients - of_nothing) / 2 * size / (size - 1)
    say("| workers | DDP's communication, ms | fully_shard's, ms |")
    say("| ---: | ---: | ---: |")
    for n in (8, 64, 512):
        latency, transfer = (n - 1) * hop * 1e3, (n - 1) / n * whole * 1e3
        ddp = 2 * (BUCKETS * latency + transfer)
        say(f"| {n} | {ddp:.0f} | {3 * (SHARDED_GROUPS * latency + transfer):.0f} |")


def megabytes(field: str) -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def trained(is_sharded: bool, is_compiled: bool, layers: int) -> tuple[Step, float]:
    """A wider Llama's step, and the megabytes of all its weights, gradients and moments."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096, hidden_size=512, intermediate_size=1408, num_hidden_layers=layers,
        num_attention_heads=8, max_position_embeddings=128,
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    state = 4 * sum(x.nbytes for x in model.parameters()) / 1e6
    model = sharded(model) if is_sharded else DistributedDataParallel(model)
    step = language_model(model, config.vocab_size).step
    return ws.compile(step) if is_compiled else step, state


def measure_memory(name: str) -> None:
    """What a process holds beyond its libraries, which a model of one layer has loaded."""

    def settled() -> float:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return megabytes("VmRSS")

    kind, ids = ("fully_shard" in name, "compiled" in name), torch.randint(4096, (1, 32))
    trained(*kind, layers=1)[0](ids)
    before = settled()
    step, state = trained(*kind, layers=MEMORY_LAYERS)
    step(ids), step(ids), settled()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    step(ids)
    shares = (torch.tensor([settled(), megabytes("VmHWM")]) - before) / state
    dist.all_reduce(shares, dist.ReduceOp.MAX)
    say(f"| {name} | {state:.0f} MB of state | {shares[0]:.0%} held | {shares[1]:.0%} at most |")


def launch(processes: int, arguments: list[str]) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={processes}", __file__, *arguments]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if "--memory" in arguments:  # Or else glibc keeps freed tensors, and the peak is not theirs.
        settings["MALLOC_MMAP_THRESHOLD_"] = "65536"
    subprocess.run(command, env=os.environ | settings, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("sides", nargs="*", help="words that pick among: " + "; ".join(SIDES))
    parser.add_argument("--memory", action="store_true", help="measure memory, and not time")
    given = parser.parse_args()
    picked = [x for x in SIDES if not given.sides or any(word in x for word in given.sides)]
    if "RANK" not in os.environ:
        apart = [["--memory", x] for x in picked if "DDP" in x or "fully_shard" in x]
        for arguments in apart if given.memory else [given.sides]:
            launch(given.processes, arguments)
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["LOCAL_RANK"]) % len(cores)]})
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".* is not one graph")
    dist.init_process_group("gloo")
    if given.memory:
        measure_memory(picked[0])
    else:
        measure([*dict.fromkeys(["eager DDP", *picked])])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
