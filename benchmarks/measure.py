"""One part of the benchmark on one workload, printed as JSON. run.py starts a process for each.

python benchmarks/measure.py speed train_mlp wholestep
"""

from __future__ import annotations

import ctypes
import gc
import hashlib
import json
import mmap
import os
import platform
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agreement import Reference, results
from other_workloads import ALL_WORKLOADS
from sides import COMPILE, EAGER, OURS, TUNED, Step, compiling

ROUNDS, SECONDS_PER_TURN, MEMORY_STEPS = 7, 0.3, 3
CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wholestep-benchmarks"
Figures = dict[str, Any]


def memory_mb(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def _level_mb() -> float:
    """The resident size without free heap, in which a step could grow unseen. Resets the peak."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mb("VmRSS")


def _give_back_scratch() -> None:
    """We keep a step's temporaries between calls. They count as the step's, as eager's do."""
    from wholestep.runtime.backends.cpu.team import team

    for block in team.blocks:
        block.pages.madvise(mmap.MADV_DONTNEED)  # The address stays valid.


def _clocks() -> list[float]:
    """Wall seconds, and the CPU seconds of this process with its children and of the machine."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    everyone = (user + nice + system) / os.sysconf("SC_CLK_TCK")
    return [time.perf_counter(), sum(os.times()[:4]), everyone]


def _since(before: list[float]) -> Figures:
    wall, own, everyone = (now - then for now, then in zip(_clocks(), before, strict=True))
    return {"wall_s": wall, "cpu_s": own, "others_cpu_s": max(everyone - own, 0)}


def _cache(name: str, side: str, temporary: str) -> Path:
    """Only torch.compile's outlives the process, so that `speed` need not wait for it again."""
    return CACHES / f"{name}.{side}" if side in (COMPILE, TUNED) else Path(temporary)


def _problem(error: Exception) -> Figures:
    return {"problem": "fails", "why": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


def start(name: str, side: str) -> Figures:
    """The time to the first result with an empty cache, and then the memory of later steps."""
    workload = ALL_WORKLOADS[name]()
    batch = workload.batch()
    with tempfile.TemporaryDirectory() as temporary:
        cache = _cache(name, side, temporary)
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir(parents=True)
        unwrapped, before = _level_mb(), _clocks()
        try:
            with compiling(side, workload, cache) as step:
                step(*batch)
                figures = _since(before)
                step(*batch)
                if side == OURS:
                    _give_back_scratch()
                level = _level_mb()
                for _ in range(MEMORY_STEPS):
                    step(*batch)
        except Exception as error:
            if side in (EAGER, OURS):
                raise
            return _problem(error)
    peak = memory_mb("VmHWM")
    return figures | {"step_mb": peak - level, "total_mb": peak - unwrapped}


def _reference(name: str) -> Reference:
    """Stored, since the float64 run takes longer than the timing."""
    files = ("agreement.py", "workloads.py", "other_workloads.py")
    sources = [Path(__file__).with_name(file).read_text() for file in files]
    build = ALL_WORKLOADS[name]
    eager = build()
    weights = [x.double().sum().item() for x in eager.model.parameters()]
    key = [*sources, weights, str(eager.model), torch.__version__, platform.node()]
    path = CACHES / f"{name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        CACHES.mkdir(parents=True, exist_ok=True)
        torch.save(vars(Reference.of(build, eager)), draft := path.with_suffix(f".{os.getpid()}"))
        draft.replace(path)
    return Reference(**torch.load(path))


def _checked(
    name: str, side: str, reference: Reference, cache: Path
) -> tuple[Step | None, Figures]:
    """The side's step, if its results are right."""
    try:
        with compiling(side, ALL_WORKLOADS[name](), cache) as step:
            distance = reference.distance(results(step, reference.batches))
    except Exception as error:
        if side == OURS:
            raise
        return None, _problem(error)
    figures = {"error": distance, "bound": reference.bound}
    if not distance <= reference.bound:
        return None, figures | {"problem": "wrong"}
    if side == OURS:
        import wholestep as ws

        if ws.explain(step).fallbacks or ws.explain(step).captures != 1:
            return None, figures | {"problem": "fell back, or captured again"}
    return step, figures


def _wait_for_threads_to_sleep() -> None:
    """Thread pools spin for a while after their work, and would take a core from the next side."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
    raise RuntimeError("a side's threads still spin after two seconds, and would slow the others")


def turn(step: Step, batches: list[tuple[Tensor, ...]]) -> float:
    """The median seconds a call. The first, which finds cold caches, counts only if it is alone."""
    _wait_for_threads_to_sleep()
    times: list[float] = []
    while sum(times) < SECONDS_PER_TURN or (len(times) < 3 and sum(times) < 1):
        batch = batches[len(times) % len(batches)]
        before = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - before)
    return statistics.median(times[1:] or times)


def _check_all(name: str, sides: tuple[str, ...]) -> tuple[Reference, dict[str, Step], Figures]:
    reference = _reference(name)
    steps = {EAGER: ALL_WORKLOADS[name]().step}
    steps[EAGER](*reference.batches[0])
    report = {EAGER: {"error": reference.distance(reference.eager), "bound": reference.bound}}
    for side in (side for side in sides if side != EAGER):
        with tempfile.TemporaryDirectory() as temporary:
            step, report[side] = _checked(name, side, reference, _cache(name, side, temporary))
        if step is not None:
            steps[side] = step
    return reference, steps, report


def check(name: str, *sides: str) -> Figures:
    """Only the check of each side's results. It also warms the caches that `speed` uses."""
    return _check_all(name, sides)[2]


def speed(name: str, *sides: str) -> Figures:
    """Checks each side against eager, and then times those that pass, by turns."""
    reference, steps, report = _check_all(name, sides)
    before = _clocks()
    if COMPILE in steps or TUNED in steps:
        torch.compiler.set_stance("fail_on_recompile")
    rounds = [
        {side: turn(step, reference.batches) for side, step in steps.items()} for _ in range(ROUNDS)
    ]
    for side in steps:
        report[side]["turns_ms"] = [round(times[side] * 1e3, 4) for times in rounds]
        report[side]["ms"] = statistics.median(report[side]["turns_ms"])
        report[side]["over_eager"] = statistics.median(x[EAGER] / x[side] for x in rounds)
    return {"sides": report, **_since(before)}


def own_work(name: str) -> Figures:
    """The microseconds of a call on a device that computes nothing."""
    import wholestep as ws
    from idle_device import IdleDevice

    workload, device = ALL_WORKLOADS[name](), IdleDevice()
    step, batch = ws.compile(workload.step, device=device), workload.batch()
    for _ in range(3):
        step(*batch)
    turns = [turn(step, [batch]) * 1e6 for _ in range(ROUNDS)]
    assert ws.explain(step).captures == 1
    figures = {"us": statistics.median(turns), "best_us": min(turns), "worst_us": max(turns)}
    return figures | {"state_tensors": device.backend.state_count}


def floor(name: str) -> Figures:
    from floor import count_flops, peak_flops

    return {"peak_flops": peak_flops(), "flops": count_flops(ALL_WORKLOADS[name]())}


def static(name: str) -> Figures:
    """The two quick parts, which can share a process."""
    return {"own_work": own_work(name), "floor": floor(name)}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, check, speed, own_work, floor, static)}
    print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))
