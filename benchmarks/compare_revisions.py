"""This checkout's speed beside that of another revision, on the `cpu` device.

    python benchmarks/compare_revisions.py 31b23af train_mlp tiny

Both packages are called wholestep, so each runs in a worker process of its own. The workers take
short turns, and only one runs at a time. Both run this checkout's workloads.

A ratio is this checkout's time over the other's, so below 1 is faster. It is the median over
rounds, and its noise is their median absolute deviation. That misses any bias that lasts for a
whole process, such as memory placement: to see how large that is, compare the checkout with itself.
The time to the first result has no kernel cache, and leaves out imports.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import functools
import gc
import multiprocessing
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import measure
from agreement import results
from other_workloads import ALL_WORKLOADS
from sides import Step
from workloads import Workload

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ("capture", "ir", "lowering", "runtime")
ROUNDS, SECONDS_PER_TURN, CHECKED_CALLS = 6, 0.1, 3
MAX_STARTS, SECONDS_FOR_STARTS = 3, 4
"""A workload is compiled again, for another time to the first result, while it is within both."""
TOLERANCE = 1e-3
"""Of the largest result. Two revisions may round differently, and training amplifies that."""
STEADY, OWN_WORK, FIRST_RESULT = "time per call", "wholestep's own work per call", "first result"
UNITS = {STEADY: ("ms", 1e3), OWN_WORK: ("µs", 1e6), FIRST_RESULT: ("s", 1)}
Rounds = list[tuple[float, float]]
"""For each round, the seconds of the other revision and of this checkout."""


def tiny() -> Workload:
    torch.manual_seed(0)
    return Workload(nn.Identity(), lambda x, y: (x + y).sum(0), lambda: tuple(torch.randn(2, 4, 8)))


def dynamic() -> Workload:
    """`tiny`, on another batch size in each call."""
    workload, sizes = tiny(), iter(range(4, 4 + CHECKED_CALLS))
    workload.batch = lambda: tuple(torch.randn(2, next(sizes), 8))
    return workload


WORKLOADS = {"tiny": tiny, "dynamic": dynamic, "loaded": ALL_WORKLOADS["train_mlp"]} | ALL_WORKLOADS
"""`loaded` is saved by each revision, and called through `ws.load`."""


class Side:
    """One revision, inside its worker process."""

    def __init__(self, folder: Path) -> None:
        os.environ["WHOLESTEP_CACHE_MB"] = "0"
        sys.path.insert(0, str(folder))
        import wholestep

        if not Path(wholestep.__file__).is_relative_to(folder):
            raise RuntimeError(f"wholestep came from {wholestep.__file__}, and not from {folder}")
        measure.SECONDS_PER_TURN = SECONDS_PER_TURN
        self._ws, self._folder = wholestep, folder
        self._idle_device = runpy.run_path(str(folder / "idle_device.py"))["IdleDevice"]
        self._step: Step | None = None

    def _wrapper(self, name: str, workload: Workload, device: Any) -> Callable[[], Step]:
        """The call of `ws.compile` or `ws.load` that gives the step. Saving is not timed."""
        ws = self._ws
        if name == "loaded":
            path = self._folder / "loaded.wstep"
            ws.save(ws.trace(workload.step, *self._batches[0]), path, ["cpu"])
            return functools.partial(ws.load, path, device, native=device == "cpu")
        named = {0: {0: "batch"}, 1: {0: "batch"}} if name == "dynamic" else None
        return functools.partial(ws.compile, workload.step, device, dynamic=named)

    def start(self, name: str, is_idle: bool = False) -> float:
        """Makes a fresh step of this workload. Gives the seconds to its first result."""
        self._step = None
        workload = WORKLOADS[name]()
        self._batches = [workload.batch() for _ in range(CHECKED_CALLS)]
        wrap = self._wrapper(name, workload, self._idle_device() if is_idle else "cpu")
        gc.collect()
        before = time.perf_counter()
        self._step = wrap()
        self._step(*self._batches[0])
        return time.perf_counter() - before

    def results(self) -> np.ndarray:
        return results(self._step, self._batches).numpy()

    def turn(self) -> float:
        return measure.turn(self._step, self._batches)

    def require_compiled_once(self) -> None:
        report = self._ws.explain(self._step)
        if report.captures > 1 or report.fallbacks:
            raise RuntimeError(f"{report.captures} captures, and fallbacks {report.fallbacks}")


_side = functools.cache(Side)


def _call_side(folder: Path, method: str, *arguments: Any) -> Any:
    answer = getattr(_side(folder), method)(*arguments)
    measure._wait_for_threads_to_sleep()
    return answer


class Workers:
    """Asks both sides the same, one after the other. They take turns at going first."""

    def __init__(self, pools: dict[Path, ProcessPoolExecutor]) -> None:
        self._pools, self._order = pools, list(pools)

    def ask(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        self._order.reverse()
        answers = {
            folder: self._pools[folder].submit(_call_side, folder, method, *arguments).result()
            for folder in self._order
        }
        other, this = (answers[folder] for folder in self._pools)
        return other, this


def install(checkout: Path, folder: Path) -> None:
    """Lays the package out as pip does. As a copy, it is safe from edits during the run."""
    ignore, package = shutil.ignore_patterns("__pycache__"), folder / "wholestep"
    shutil.copytree(checkout / "api", package, ignore=ignore)
    for layer in LAYERS:
        shutil.copytree(checkout / layer, package / layer, ignore=ignore)
    # The idle device uses internals, so each revision needs its own.
    shutil.copy(checkout / "benchmarks" / "idle_device.py", folder)
    compileall.compile_dir(package, quiet=1)


def checkout_of(other: str, scratch: Path) -> Path:
    """A folder is taken as it is, and a git revision is exported."""
    if (Path(other) / "pyproject.toml").is_file():
        return Path(other)
    archive = scratch / "export.tar"
    if subprocess.run(["git", "-C", ROOT, "archive", "-o", archive, other], check=False).returncode:
        sys.exit(f"{other} is neither a checkout's folder nor a git revision")
    shutil.unpack_archive(archive, scratch / "export")
    return scratch / "export"


@contextlib.contextmanager
def workers_for(other: str) -> Iterator[Workers]:
    os.environ["PYTHONHASHSEED"] = "0"  # Sets and dicts then cost the same in both workers.
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        scratch, pools = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name, checkout in [("other", checkout_of(other, scratch)), ("this", ROOT)]:
            install(checkout, scratch / name)
            pools[scratch / name] = stack.enter_context(ProcessPoolExecutor(1, spawn))
        yield Workers(pools)


def require_agreement(name: str, other: np.ndarray, this: np.ndarray) -> float:
    """Gives the largest difference, as a share of the largest result."""
    same_shape = other.shape == this.shape
    difference = np.abs(this - other).max() / np.abs(other).max() if same_shape else np.inf
    if not difference <= TOLERANCE:  # A NaN fails too.
        sys.exit(f"{name}: the results differ by {difference:.1e} of the largest")
    return difference


def _turns(workers: Workers, rounds: int) -> Rounds:
    turns = [workers.ask("turn") for _ in range(rounds)]
    workers.ask("require_compiled_once")
    return turns


def compare(workers: Workers, name: str, rounds: int) -> dict[str, Rounds]:
    starts = [workers.ask("start", name)]
    difference = require_agreement(name, *workers.ask("results"))
    print(f"{name}: the results differ by {difference:.1e}", file=sys.stderr, flush=True)
    figures = {STEADY: _turns(workers, rounds), FIRST_RESULT: starts}
    while len(starts) < MAX_STARTS and sum(map(sum, starts)) < SECONDS_FOR_STARTS:
        starts.append(workers.ask("start", name))
    workers.ask("start", name, True)
    workers.ask("results")  # Compiles each shape before the turns.
    return figures | {OWN_WORK: _turns(workers, rounds)}


def _median_and_noise(ratios: Sequence[float]) -> tuple[float, str]:
    median = statistics.median(ratios)
    noise = statistics.median(abs(ratio - median) for ratio in ratios)
    return median, f"±{noise:.3f}" if len(ratios) > 1 else ""


def table(figure: str, other: str, measured: dict[str, Rounds]) -> str:
    unit, scale = UNITS[figure]
    rows = [[f"{figure}, {unit}", other, "this checkout", "ratio", "noise"], ["---", *["---:"] * 4]]
    ratios = []
    for name, rounds in measured.items():
        medians = (f"{statistics.median(side) * scale:.4g}" for side in zip(*rounds, strict=True))
        ratio, noise = _median_and_noise([ours / theirs for theirs, ours in rounds])
        rows.append([name, *medians, f"{ratio:.3f}", noise])
        ratios.append(ratio)
    rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(ratios):.3f}", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", help="a git revision, or the folder of a checkout")
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no such workload: {unknown[0]}. Choose from {', '.join(WORKLOADS)}.")
    if arguments.rounds < 1:
        parser.error("--rounds has to be at least 1.")
    with workers_for(arguments.other) as workers:
        workers.ask("start", "tiny")  # Keeps the compiler's imports out of the first workload.
        names = arguments.workloads or WORKLOADS
        measured = {name: compare(workers, name, arguments.rounds) for name in names}
    for figure in UNITS:
        print(
            table(figure, arguments.other, {x: measured[x][figure] for x in measured}), end="\n\n"
        )


if __name__ == "__main__":
    main()
