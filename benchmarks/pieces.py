"""Steps that run in pieces, beside the whole step and beside eager.

    python benchmarks/pieces.py [JOB ...] [--rounds 7]

A workload's name stands for its step with a `print` of the loss. The other jobs cannot be one
graph, and are small, so that what pieces cost shows. Each side's losses are checked first, as in
agreement.py. Then the sides take turns.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import wholestep as ws
from agreement import Reference, results
from workloads import WORKLOADS, Workload, classifier, training

PRINTING = ("train_mlp", "train_resnet18", "train_llama", "train_pinn")
SECONDS_PER_TURN = 0.3
WARM_CALLS, WARM_SECONDS = 400, 4.0
"""Small jobs get enough calls for each piece to have been timed against eager."""


def printing(workload: Workload) -> Workload:
    sink = open(os.devnull, "w")  # noqa: SIM115

    def step(*batch: Tensor) -> Tensor:
        loss = workload.step(*batch)
        print(f"loss {loss.item():.4f}", file=sink)
        return loss

    return replace(workload, step=step)


def mlp(*widths: int) -> nn.Module:
    linears = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*(x for linear in linears for x in (linear, nn.Tanh())))[:-1]


def one_layer() -> Workload:
    model = nn.Linear(8, 10)
    return printing(classifier(model, torch.optim.SGD(model.parameters(), 0.01), (4, 8)))


def acting() -> Workload:
    """A policy's forward pass for one observation, which NumPy has prepared."""
    model = mlp(8, 64, 64, 4)
    act = torch.no_grad()(lambda x: model(torch.from_numpy(np.clip(x.numpy(), -1, 1))))
    return Workload(model, act, lambda: (torch.randn(1, 8),))


def numpy_between_layers() -> Workload:
    class Ranked(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

        def forward(self, x: Tensor) -> Tensor:
            for layer in self.layers:
                x = layer(x).tanh() / np.abs(x.detach().numpy()).max().item()
            return x

    model = Ranked()
    return classifier(model, torch.optim.Adam(model.parameters(), 1e-3), (16, 32))


def experts() -> Workload:
    """Each expert gets another number of tokens in each call."""
    gate, layers = nn.Linear(128, 4), nn.ModuleList(mlp(128, 256, 10) for _ in range(4))
    model = nn.ModuleList([gate, layers])

    def loss(x: Tensor, y: Tensor) -> Tensor:
        weight, chosen = gate(x).softmax(-1).max(-1)
        out = x.new_zeros(len(x), 10)
        for index, expert in enumerate(layers):
            (tokens,) = torch.where(chosen == index)
            out = out.index_add(0, tokens, expert(x[tokens]) * weight[tokens, None])
        return F.cross_entropy(out, y)

    def batch() -> tuple[Tensor, Tensor]:
        return torch.randn(256, 128), torch.randint(10, (256,))

    return training(model, loss, torch.optim.SGD(model.parameters(), 0.01), batch)


def lbfgs() -> Workload:
    model = mlp(16, 64, 64, 1)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=4, history_size=4)

    def step(x: Tensor) -> Tensor:
        def closure() -> Tensor:
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x[:, :1].sin())).backward()
            return loss

        return optimizer.step(closure)

    x = torch.randn(256, 16)
    return Workload(model, step, lambda: (x,), optimizer=optimizer, checked_calls=2)


JOBS = {x.__name__: x for x in (one_layer, acting, numpy_between_layers, experts, lbfgs)}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    return JOBS[name]() if name in JOBS else printing(WORKLOADS[name]())


def seconds_per_call(step: Callable[..., Tensor], batches: Sequence[Sequence[Tensor]]) -> float:
    """The first call is left out: the other side's threads still spin."""
    times, end = [], time.perf_counter() + SECONDS_PER_TURN
    while len(times) < 4 or time.perf_counter() < end:
        start = time.perf_counter()
        step(*batches[len(times) % len(batches)])
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(name: str, rounds: int) -> None:
    eager = build(name)
    eager.checked_calls = eager.checked_calls or 5
    reference = Reference.of(lambda: build(name), eager)
    sides = {"pieces": ws.compile(build(name).step, "cpu")}
    if name not in JOBS:
        sides["whole"] = ws.compile(WORKLOADS[name]().step, "cpu", options=ws.Options(whole=True))
    for label, step in sides.items():
        if not (error := reference.distance(results(step, reference.batches))) <= reference.bound:
            raise SystemExit(f"{name}: {label} is off by {error:.2g}")
    if not ws.explain(sides["pieces"]).splits:
        raise SystemExit(f"{name} is one graph")
    batches, calls = [eager.batch() for _ in range(64 if name in JOBS else 4)], 0
    end = time.perf_counter() + WARM_SECONDS
    while calls < WARM_CALLS and (name in JOBS or time.perf_counter() < end):
        sides["pieces"](*batches[(calls := calls + 1) % len(batches)])
    sides["eager"] = eager.step
    turns = [{x: seconds_per_call(y, batches) for x, y in sides.items()} for _ in range(rounds)]

    def speed_over(other: str) -> str:
        ratios = [turn[other] / turn["pieces"] for turn in turns if other in turn]
        return f"{statistics.median(ratios):.2f}" if ratios else ""

    report = ws.explain(sides["pieces"])
    milliseconds = statistics.median(turn["pieces"] for turn in turns) * 1e3
    cells = [name, report.pieces, f"{report.compiled_share:.2f}", f"{milliseconds:.3g}"]
    print("", *cells, speed_over("whole"), speed_over("eager"), "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*PRINTING, *JOBS])
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    warnings.filterwarnings("ignore", ".* is not one graph")
    print("| job | pieces | compiled share | ms | of the whole step's speed | of eager's |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in given.jobs:
        measure(name, given.rounds)


if __name__ == "__main__":
    main()
