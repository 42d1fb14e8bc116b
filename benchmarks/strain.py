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
from wholestep.ir import collector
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


def _stacked_parameters(count: int) -> Graph:
    """One buffer that every parameter writes, and that every gradient reads."""
    parameters = torch.nn.ParameterList(torch.randn(8) for _ in range(count))
    optimizer = torch.optim.SGD(parameters.parameters(), 0.01)

    def step(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        (torch.stack(list(parameters)) * x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters.parameters(), 1.0)
        optimizer.step()

    return ws.trace(step, torch.ones(8)).ir


def _timed(function: Callable[..., T], *arguments: object) -> tuple[T, str]:
    start = time.process_time()
    return function(*arguments), f"{time.process_time() - start:.1f} s"


def _stages(make: Callable[[int], Graph], size: int) -> str:
    graph, capture = _timed(make, size)
    with collector.paused():  # As it is when a back end compiles.
        prepared, passes = _timed(prepare, graph)
        plan, planning = _timed(plan_for_cpu, prepared)
        _, code = _timed(generate, plan, host_machine())
    return (
        f"{len(graph.nodes):,} nodes: capture {capture}, passes {passes}, planning {planning}, "
        f"machine code {code}"
    )


def growth() -> None:
    for make in (_recurrence, _deep_network):
        make(30)
        for nodes in (5_000, 50_000):
            print(f"{make.__name__[1:]}, {_stages(make, nodes)}", flush=True)


def many_parameters() -> None:
    """It runs first, since the peak is that of the whole process."""
    _stages(_stacked_parameters, 3)
    start = memory_mb("VmHWM")
    for count in (1_000, 10_000):
        stages = _stages(_stacked_parameters, count)
        added = memory_mb("VmHWM") - start
        print(f"{count:,} parameters, {stages}, added peak {added:.0f} MB", flush=True)


PARTS = {part.__name__: part for part in (many_parameters, many_steps, many_shapes, growth)}

if __name__ == "__main__":
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name in parser.parse_args().parts:
        PARTS[name]()
