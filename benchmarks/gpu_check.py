"""Checks `cuda` and `xla:cuda` against eager, then times bfloat16 workloads beside torch.compile.

It runs from a checkout, with no install and no network. All jobs compile at once, each in a process
of its own. Whatever is not ready in time is ended, and then the workloads are timed one at a time.
The exit status is 0 if all is right and the target is met, 3 if only the target is not, and else 1.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = (
    *("train_mlp", "train_pinn", "train_gru", "train_gpt2", "train_llama", "train_resnet18"),
    *("infer_minilm", "infer_resnet18", "infer_vit"),
)
BEHAVIOURS = (
    *("attention", "learned_bias", "dropout", "bad_index", "streams"),
    *("running_ahead", "eager_backward", "loaded"),
)
SIDES = EAGER, COMPILE, OURS = "eager", "torch.compile", "wholestep"
TARGET = 1.3
SECONDS = 450
_TIMING_SHARE = 0.2
_CHECK_PROCESSES = 3
_READY, _PASSED, _FAILED, _TIMED = "ready", "passed", "failed", "timed"


@dataclass
class Findings:
    passed: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    """By what was tried, the error. What has not finished is in neither."""
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)

    def note(self, kind: str, name: str, content: Any) -> None:
        {_PASSED: self.passed, _FAILED: self.failed, _TIMED: self.seconds}[kind][name] = content
        print(f"{kind:6} {name}" + f": {content}" * bool(content), flush=True)


def _use_this_checkout() -> None:
    """The layers are found beside api/, as pyproject.toml maps them."""
    api = ROOT / "api"
    spec = importlib.util.spec_from_file_location(
        "wholestep", api / "__init__.py", submodule_search_locations=[str(api), str(ROOT)]
    )
    sys.modules["wholestep"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _attempt(pipe: Connection, name: str, action: Callable[..., str], *arguments: Any) -> None:
    try:
        pipe.send((_PASSED, name, action(*arguments)))
    except Exception as error:
        traceback.print_exc(limit=-12)
        pipe.send((_FAILED, name, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


def _checks(pipe: Connection, names: Sequence[str], device: str, place: str) -> None:
    from gpu_jobs import check

    for name in names:
        _attempt(pipe, f"{name} on {device}", check, name, device, place)


def _race(pipe: Connection, name: str, device: str, place: str) -> None:
    from gpu_jobs import Race

    race = Race(name, device, place)
    for side in OURS, COMPILE:
        _attempt(pipe, f"{name} in bfloat16 with {side}", race.enter, side)
    pipe.send((_READY, name, None))
    pipe.recv()
    pipe.send((_TIMED, name, race.run()))


def _in_child(job: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    os.setpgid(0, 0)  # So that the compilers it starts can be ended with it.
    _use_this_checkout()
    job(pipe, *arguments)


@contextlib.contextmanager
def _started(job: tuple[Any, ...]) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_in_child, args=(job[0], theirs, *job[1:])
    )
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _listen(pipes: Sequence[Connection], until: float, findings: Findings) -> list[Connection]:
    """Until each process has ended or is ready to be timed. Gives those that are ready."""
    busy, ready = list(pipes), []
    while busy and (left := until - time.monotonic()) > 0:
        for pipe in wait(busy, left):
            try:
                kind, name, content = pipe.recv()
            except (EOFError, ConnectionError):
                busy.remove(pipe)
                continue
            if kind == _READY:
                ready.append(pipe)
            else:
                findings.note(kind, name, content)
            if kind in (_READY, _TIMED):
                busy.remove(pipe)
    return ready


def run_jobs(jobs: Sequence[tuple[Any, ...]], seconds: float) -> Findings:
    """A job is a function and its arguments. It is first given its end of a pipe."""
    findings, end = Findings(), time.monotonic() + seconds
    with contextlib.ExitStack() as everything:
        owners = [everything.enter_context(contextlib.ExitStack()) for _ in jobs]
        pipes = [
            owner.enter_context(_started(job)) for owner, job in zip(owners, jobs, strict=True)
        ]
        ready = _listen(pipes, end - seconds * _TIMING_SHARE, findings)
        # Nothing else may use the GPU while a workload is timed.
        for pipe, owner in zip(pipes, owners, strict=True):
            if pipe not in ready:
                owner.close()
        for pipe in ready:
            with contextlib.suppress(ConnectionError):
                pipe.send("go")
            _listen([pipe], end, findings)
            owners[pipes.index(pipe)].close()
    return findings


def verdict(findings: Findings, checks: Sequence[str], timed: Sequence[str]) -> tuple[str, int]:
    """The report and the exit status. A peer that fails or is wrong is only left out."""
    ours = [*checks, *(f"{name} in bfloat16 with {OURS}" for name in timed)]
    faults = [
        f"{name}: {findings.failed.get(name, 'did not finish')}"
        for name in ours
        if name not in findings.passed
    ]
    lines = [
        f"| workload | {' | '.join(f'{x}, ms' for x in SIDES)} | speed-up |",
        "| --- " * 5 + "|",
    ]
    gains = []
    for name in timed:
        if (seconds := findings.seconds.get(name)) is None:
            faults.append(f"{name}: was not timed")
        elif OURS in seconds:
            gains.append(min(x for side, x in seconds.items() if side != OURS) / seconds[OURS])
            cells = (f"{seconds[x] * 1e3:.3f}" if x in seconds else "fails" for x in SIDES)
            lines.append(f"| {name} | {' | '.join(cells)} | {gains[-1]:.2f} |")
    lines += ["", *(f"FAULT {fault}" for fault in faults)]
    lines.append(f"{sum(name in findings.passed for name in ours)} of {len(ours)} checks passed.")
    if not gains:
        return "\n".join(lines), 1
    mean = statistics.geometric_mean(gains)
    lines.append(
        f"Over {len(gains)} of {len(WORKLOADS)} workloads, the geometric mean is {mean:.2f}x the "
        f"faster peer. The target is {TARGET}x."
    )
    return "\n".join(lines), 1 if faults else 0 if mean >= TARGET else 3


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS, metavar="NAME")
    add("--seconds", type=float, default=SECONDS, help="the most that the jobs may take")
    add("--json", type=Path, help="also write the findings to this file")
    add("--rehearse", action="store_true", help="small workloads, in the interpreter and xla:cpu")
    return parser.parse_args(argv)


def _machine(is_rehearsal: bool) -> tuple[str, str, str, str]:
    """Its name, the place of the tensors, and the Triton and XLA devices."""
    if is_rehearsal:
        return "A rehearsal, whose times mean nothing", "cpu", "triton:interpret", "xla:cpu"
    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To try the script without one, add --rehearse.")
    platform = "rocm" if torch.version.hip else "cuda"
    return torch.cuda.get_device_name(), "cuda", platform, f"xla:{platform}"


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    machine, place, *devices = _machine(options.rehearse)
    versions = (f"{x} {importlib.metadata.version(x)}" for x in ("torch", "triton", "jax"))
    print(machine := f"{machine}; {', '.join(versions)}", flush=True)
    timed = list(dict.fromkeys(options.workloads))
    names, count = [*timed, *BEHAVIOURS], 1 if options.rehearse else _CHECK_PROCESSES
    jobs = [(_checks, names[i::count], device, place) for device in devices for i in range(count)]
    jobs += [(_race, name, devices[0], place) for name in timed]
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="false",  # Else each process takes most of the GPU.
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="2",
        WHOLESTEP_CACHE_MB="0",  # Forms that were timed on a busy GPU are not worth keeping.
    )
    findings = run_jobs(jobs, options.seconds)
    report, status = verdict(findings, [f"{x} on {d}" for d in devices for x in names], timed)
    print(f"\n{machine}\n\n{report}")
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, **asdict(findings)}, indent=1))
    return 0 if options.rehearse and status == 3 else status


if __name__ == "__main__":
    sys.exit(main())
