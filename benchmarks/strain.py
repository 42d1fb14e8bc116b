"""Memory over many steps and many shapes, and how capture and the passes grow with the graph."""

from __future__ import annotations

import argparse
import gc
import itertools
import os
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

import wholestep as ws
from measure import memory_mb
from wholestep.ir.graph import Graph
from wholestep.lowering.cpu.pipeline import plan_for_cpu, prepare
from wholestep.runtime.backends.cpu.code import generate
from wholestep.runtime.backends.cpu.llvm import host_machine
from workloads import WORKLOADS

T = TypeVar("T")


def _resident_mb() -> str:
    gc.collect()
    return f"{memory_mb('VmRSS'):.0f} MB"


def many_steps() -> None:
    workload = WORKLOADS["train_mlp"]()
    step = ws.compile(workload.step, device="cpu", options=ws.Options(whole=True))
    for count in range(1, 10_001):
        step(*workload.batch())
        if count in (100, 5_000, 10_000):
            print(f"train_mlp after {count:,} steps: {_resident_mb()}", flush=True)


def many_shapes() -> None:
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    @ws.compile(device="cpu", options=ws.Options(whole=True))
    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with warnings.catch_warnings(action="ignore", category=ws.errors.WholestepWarning):
        for count in range(1, 201):
            step(torch.randn(count, 256))
            if count % 50 == 0:
                print(f"after {count} batch sizes: {_resident_mb()}", flush=True)


def _recurrence(nodes: int) -> Graph:
    """One weight, used again and again, and its gradient."""
    weight = torch.ones(8, 8, requires_grad=True)

    def unrolled(x: torch.Tensor) -> None:
        for _ in range(nodes // 7):
            x = (x @ weight).sin()
        x.sum().backward()

    return ws.trace(unrolled, torch.ones(8, 8)).ir


def _deep_network(nodes: int) -> Graph:
    """Many parameters, and their update."""
    layers = [(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(nodes // 15)]
    model = torch.nn.Sequential(*itertools.chain(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return ws.trace(step, torch.ones(4, 8)).ir


def _timed(function: Callable[..., T], *arguments: object) -> tuple[T, str]:
    start = time.process_time()
    return function(*arguments), f"{time.process_time() - start:.1f} s"


def growth() -> None:
    for make in (_recurrence, _deep_network):
        make(30)
        for nodes in (5_000, 50_000):
            graph, capture = _timed(make, nodes)
            prepared, passes = _timed(prepare, graph)
            plan, planning = _timed(plan_for_cpu, prepared)
            _, code = _timed(generate, plan, host_machine())
            print(
                f"{make.__name__[1:]}, {len(graph.nodes):,} nodes: capture {capture}, "
                f"passes {passes}, planning {planning}, machine code {code}",
                flush=True,
            )


PARTS = {part.__name__: part for part in (many_steps, many_shapes, growth)}

if __name__ == "__main__":
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name in parser.parse_args().parts:
        PARTS[name]()
