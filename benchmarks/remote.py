"""What the `remote` device adds to a call, on loopback, with `cpu` on both sides.

The sides take turns in blocks of calls, after each has been checked against eager. What is added is
the median, over the rounds, of the difference between the two blocks' median calls.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import wholestep as ws
from remote_support import TOKEN, serving

CALLS_IN_A_BLOCK = 10
SETTLING_SECONDS = 0.02
"""Idle threads spin for a while, and would slow the other side's first calls."""
TARGET_MS = 1.0
"""The most that may be added to a call of a loaded MiniLM."""


def compared(calls: Sequence[Callable[[], object]], rounds: int) -> tuple[float, float, float]:
    """The milliseconds of a call here, of one there, and of their difference."""

    def block(call: Callable[[], object]) -> float:
        time.sleep(SETTLING_SECONDS)
        times = []
        for _ in range(CALLS_IN_A_BLOCK):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e3

    blocks = [
        (here, there, there - here) for here, there in (map(block, calls) for _ in range(rounds))
    ]
    here, there, added = map(statistics.median, zip(*blocks, strict=True))
    return here, there, added


def loaded(path: Path, device: str, batch: Any, expected: Any, rounds: int) -> tuple[float, ...]:
    """Runs in a process without torch, as the client of a loaded program does."""
    calls = [functools.partial(ws.load(path, name), *batch) for name in ("cpu", device)]
    for call in calls:
        np.testing.assert_allclose(call(), expected, rtol=1e-4, atol=1e-4)
    return compared(calls, rounds)


def measure(name: str, form: str, device: str, rounds: int) -> tuple[float, ...]:
    import torch

    from workloads import WORKLOADS

    eager = WORKLOADS[name]()
    batch = eager.batch()
    expected = eager.step(*batch)
    if form == "loaded":
        arrays, spawn = [x.numpy() for x in batch], multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder:
            ws.save(ws.trace(WORKLOADS[name]().step, *batch), path := Path(folder, "step.wstep"))
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                return pool.submit(loaded, path, device, arrays, expected.numpy(), rounds).result()
    options = ws.Options(whole=True, frozen=form == "frozen")
    steps = [ws.compile(WORKLOADS[name]().step, x, options=options) for x in ("cpu", device)]
    for step in steps:
        torch.testing.assert_close(step(*batch), expected, rtol=1e-4, atol=1e-4)
    return compared([functools.partial(step, *batch) for step in steps], rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["infer_minilm", "train_mlp"])
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    os.environ["WHOLESTEP_TOKEN"] = TOKEN
    print("| workload | as | `cpu`, ms | `remote`, ms | added, ms |")
    print("| --- | --- | ---: | ---: | ---: |")
    with serving(device="cpu") as server:
        for name in arguments.workloads:
            for form in ("loaded", "frozen", "live"):
                if form == "frozen" and name.startswith("train"):
                    continue
                times = measure(name, form, server.device, arguments.rounds)
                print(f"| {name} | {form} |", *(f"{x:.2f} |" for x in times), flush=True)
                if (name, form) == ("infer_minilm", "loaded") and times[-1] > TARGET_MS:
                    print(f"That is over the target of {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
