"""What each of four virtual CPU devices holds and computes, as a share of one device's.

They share this machine's cores, so the last column is the price of sharding, and not a speed-up.
"""

from __future__ import annotations

import argparse
import collections
import gc
import math
import statistics
import time
from typing import Any

import jax
import torch

import wholestep as ws
from workloads import WORKLOADS, Workload

DEVICES, ROUNDS = 4, 5
STRATEGIES = (None, "data", "fsdp")


def bytes_by_device() -> collections.Counter[Any]:
    gc.collect()
    held: collections.Counter[Any] = collections.Counter()
    for array in jax.live_arrays():
        piece = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        held.update(dict.fromkeys(array.sharding.device_set, piece))
    return held


def state_bytes(workload: Workload) -> int:
    assert workload.optimizer is not None
    moments = [x for state in workload.optimizer.state.values() for x in state.values()]
    tensors = [*workload.model.parameters(), *workload.model.buffers(), *moments]
    return sum(x.nbytes for x in tensors if isinstance(x, torch.Tensor))


def xla_executable(step: Any) -> Any:
    return step.variants.callers[0].executable.inner.compiled


def measure(name: str) -> None:
    eager = WORKLOADS[name]()
    batches = [eager.batch() for _ in range(2)]
    losses = [eager.step(*batch) for batch in batches]
    steps, shares = {}, {}
    for shard in STRATEGIES:
        workload, before = WORKLOADS[name](), bytes_by_device()
        step = steps[shard] = ws.compile(workload.step, device="xla:cpu", shard=shard)
        torch.testing.assert_close([step(*x) for x in batches], losses, rtol=1e-4, atol=0)
        fullest = max((bytes_by_device() - before).values(), default=0)
        shares[shard] = fullest / state_bytes(workload)
    seconds = collections.defaultdict(list)
    for shard in STRATEGIES * ROUNDS:
        start = time.process_time()
        steps[shard](*batches[0])
        seconds[shard].append(time.process_time() - start)

    def costs(shard: str | None) -> list[float]:
        compiled = xla_executable(steps[shard])
        temporaries = compiled.memory_analysis().temp_size_in_bytes
        return [temporaries, compiled.cost_analysis()["flops"], statistics.median(seconds[shard])]

    for shard in STRATEGIES[1:]:
        memory, flops, cpu = (a / b for a, b in zip(costs(shard), costs(None), strict=True))
        print(
            f"| {name} | {shard} | {shares[shard]:.1%} | {memory:.0%} | {flops:.0%} | {cpu:.1f}x |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["train_gpt2"])
    names = parser.parse_args().workloads
    if unknown := [x for x in names if x not in WORKLOADS or not x.startswith("train")]:
        parser.error(f"{', '.join(unknown)}: not among the training workloads of workloads.py")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print("| workload | shard | state | temporaries | flops | CPU time of all four |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
