"""Memory over many steps and many shapes, and how capture and the passes grow with the graph."""

from __future__ import annotations

import gc
import time
import warnings

import torch

import wholestep as ws
from measure import memory_mb
from wholestep.lowering.xla import prepare
from workloads import WORKLOADS


def _resident_mb() -> str:
    gc.collect()
    return f"{memory_mb('VmRSS'):.0f} MB"


def many_steps() -> None:
    workload = WORKLOADS["train_mlp"]()
    step = ws.compile(workload.step, device="cpu")
    for count in range(1, 10_001):
        step(*workload.batch())
        if count in (100, 5_000, 10_000):
            print(f"train_mlp after {count:,} steps: {_resident_mb()}", flush=True)


def many_shapes() -> None:
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    @ws.compile(device="cpu")
    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with warnings.catch_warnings(action="ignore", category=ws.errors.WholestepWarning):
        for count in range(1, 201):
            step(torch.randn(count, 256))
            if count % 50 == 0:
                print(f"after {count} batch sizes: {_resident_mb()}", flush=True)


def growth() -> None:
    weight = torch.ones(8, 8, requires_grad=True)

    def unrolled(x: torch.Tensor, length: int) -> None:
        for _ in range(length):
            x = (x @ weight).sin()
        x.sum().backward()

    ws.trace(unrolled, torch.ones(8, 8), 2)
    for nodes in (5_000, 50_000):
        start = time.process_time()
        graph = ws.trace(unrolled, torch.ones(8, 8), nodes // 7).ir  # Seven nodes a turn.
        captured = time.process_time()
        prepare(graph, "cpu")
        capture, passes = captured - start, time.process_time() - captured
        print(
            f"{len(graph.nodes):,} nodes: capture {capture:.1f} s, passes {passes:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    many_steps()
    many_shapes()
    growth()
