"""Recurrent layers: a training step beside eager, and the time to the first result by length.

    python benchmarks/loops.py [--cpu-time] [step] [first]

Results are compared with eager's before anything is timed. On a shared machine, use one thread and
`--cpu-time`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import wholestep as ws

Clock = Callable[[], float]
Step = Callable[[Tensor, Tensor], Tensor]
STEPS, LENGTHS = 256, (200, 2000)


def trainer(kind: str) -> tuple[nn.Module, Step]:
    """Two layers of 256, a linear head and Adam."""
    torch.manual_seed(0)
    model = nn.ModuleList([getattr(nn, kind)(64, 256, 2, batch_first=True), nn.Linear(256, 1)])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(model[1](model[0](x)[0]), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step


def batch(length: int, size: int = 32) -> tuple[Tensor, Tensor]:
    return torch.randn(size, length, 64), torch.randn(size, length, 1)


def seconds(clock: Clock, step: Step, data: tuple[Tensor, Tensor]) -> float:
    start = clock()
    step(*data)
    return clock() - start


def time_steps(options: argparse.Namespace, clock: Clock) -> None:
    (twin, eager), (model, step) = trainer(options.kind), trainer(options.kind)
    compiled, data = ws.compile(step, "cpu", options=ws.Options(whole=True)), batch(STEPS)
    torch.testing.assert_close(compiled(*data), eager(*data))
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    rounds = [[seconds(clock, x, data) for x in (eager, compiled)] for _ in range(options.rounds)]
    theirs_ms, ours_ms = (1e3 * statistics.median(x) for x in zip(*rounds[1:], strict=True))
    print(
        f"train {options.kind}, {STEPS} steps, {torch.get_num_threads()} threads: eager "
        f"{theirs_ms:.0f} ms, wholestep {ours_ms:.0f} ms, {theirs_ms / ours_ms:.2f}x"
    )


def time_first_result(options: argparse.Namespace, clock: Clock) -> None:
    compiled = ws.compile(trainer(options.kind)[1], "cpu", options=ws.Options(whole=True))
    data = batch(options.length)
    first, _, later = (seconds(clock, compiled, data) for _ in range(3))
    print(
        f"{options.length} steps: first result {first:.2f} s, a later call {later:.2f} s, "
        f"the difference {first - later:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["step", "first"])
    parser.add_argument("--kind", choices=["LSTM", "GRU", "RNN"], default="LSTM")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock")
    parser.add_argument("--length", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.length:
        return time_first_result(options, clock)
    if "step" in options.parts:
        time_steps(options, clock)
    for length in LENGTHS if "first" in options.parts else ():
        with tempfile.TemporaryDirectory() as empty:  # A new process, with an empty kernel cache.
            command = [sys.executable, *sys.argv, f"--length={length}"]
            subprocess.run(command, env=os.environ | {"WHOLESTEP_CACHE_DIR": empty}, check=True)
    return None


if __name__ == "__main__":
    main()
