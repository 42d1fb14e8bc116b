"""One measurement of one workload, printed as JSON. run.py starts a fresh process for each."""

from __future__ import annotations

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import wholestep as ws
from agreement import Reference, results
from workloads import WORKLOADS, Workload

Step = Callable[..., Tensor]
ROUNDS, SECONDS_PER_TURN, MEMORY_STEPS = 7, 0.4, 5
SIDES: dict[str, Callable[[Workload], Step]] = {
    "eager": lambda workload: workload.step,
    "wholestep": lambda workload: ws.compile(workload.step, device="cpu"),
    "torch.compile": lambda workload: torch.compile(workload.step),
}


def memory_mb(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def start_up(name: str, side: str) -> dict[str, float]:
    """The time to the first result, and the memory of later steps, with one side alone."""
    workload = WORKLOADS[name]()
    batch = workload.batch()
    before, start = memory_mb("VmRSS"), time.perf_counter()
    step = SIDES[side](workload)
    step(*batch)
    first = time.perf_counter() - start
    step(*batch)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, so that compiling is left out.
    for _ in range(MEMORY_STEPS):
        step(*batch)
    return {"first_s": first, "peak_mb": memory_mb("VmHWM") - before}


def _turn(step: Step, batches: list[tuple[Tensor, ...]]) -> float:
    """The median seconds a call. The first is left out: the other side's threads still spin."""
    times, end = [], time.perf_counter() + SECONDS_PER_TURN
    while len(times) < 3 or time.perf_counter() < end:
        batch = batches[len(times) % len(batches)]
        start = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def speed(name: str, *sides: str) -> dict[str, dict[str, Any]]:
    """Checks each side against eager, and then times those that pass, by turns."""
    eager = WORKLOADS[name]()
    reference = Reference.of(WORKLOADS[name], eager)
    steps = {"eager": eager.step}
    report: dict[str, dict[str, Any]] = {"eager": {"error": reference.distance(reference.eager)}}
    for side in sides:
        step = SIDES[side](WORKLOADS[name]())
        error = reference.distance(results(step, reference.batches))
        report[side] = {"error": error, "bound": reference.bound}
        if side == "wholestep" and (ws.explain(step).fallbacks or ws.explain(step).captures != 1):
            report[side]["problem"] = "fell back, or captured again"
        elif not error <= reference.bound:
            report[side]["problem"] = "wrong"
        else:
            steps[side] = step
    rounds = [
        {side: _turn(steps[side], reference.batches) for side in steps} for _ in range(ROUNDS)
    ]
    for side in steps:
        report[side]["ms"] = statistics.median(times[side] for times in rounds) * 1e3
        report[side]["speed_up"] = statistics.median(x["eager"] / x[side] for x in rounds)
    return report


if __name__ == "__main__":
    print(json.dumps({"start_up": start_up, "speed": speed}[sys.argv[1]](*sys.argv[2:])))
