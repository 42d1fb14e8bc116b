"""The workloads at real sizes, beside their fastest peers. docs/performance.md gives the method.

    python benchmarks/real.py [ROW...]

Each row has a process of its own, and is merged into real_results.json as soon as it is measured.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import engines
import report
import wholestep as ws
from agreement import results
from measure import turn
from real_workloads import REAL_WORKLOADS
from run import merge
from sides import COMPILE, EAGER, ONNX, OURS, Step, compiling
from wholestep.cli.quantizing import quantize
from wholestep.runtime.backends.cpu.llvm import host_machine

OPENVINO, LLAMA_CPP, OURS_IN_FLOAT32 = "OpenVINO", "llama.cpp", "wholestep in float32"
ROUNDS, CHECKED_CALLS, CHECKED_TOKENS = 5, 2, 16
# Our error may be this many times the peer's, or else as small as float32's own rounding.
SLACK, ROUNDING = 1.5, 1e-4


class Row(NamedTuple):
    workload: str
    peers: tuple[str, ...]
    quantized: str = ""
    width: str = ""
    """llama.cpp's type."""

    @property
    def in_float32(self) -> str:
        return re.sub("_bf16|_long_cache", "", self.workload)

    @property
    def needs_bfloat16(self) -> bool:
        """Whether its peers are slow without the instructions. Decoding is bound by memory."""
        return self.workload.endswith("_bf16") and not self.width


def _row(name: str) -> Row:
    if name.startswith("decode"):
        return Row(name, (EAGER, LLAMA_CPP), width="F32" if name == "decode_smollm" else "BF16")
    if name.startswith("serve"):
        return Row(name, (EAGER, OPENVINO) if name.endswith("_bf16") else (EAGER, ONNX, OPENVINO))
    return Row(name, (EAGER, COMPILE, *[OURS_IN_FLOAT32] * name.endswith("_bf16")))


ROWS = {name: _row(name) for name in REAL_WORKLOADS} | {
    "serve_whisper_bf16": Row("serve_whisper_bf16", (EAGER, OPENVINO)),
    "serve_bert_int8": Row("serve_bert", (ONNX,), "int8-dynamic"),
    "decode_smollm_int8": Row("decode_smollm", (LLAMA_CPP,), "int8", "Q8_0"),
    "decode_smollm_int4": Row("decode_smollm", (LLAMA_CPP,), "int4", "Q4_0"),
}


def _build(name: str) -> Any:
    if name in REAL_WORKLOADS:
        return REAL_WORKLOADS[name]()
    workload = REAL_WORKLOADS[name.removesuffix("_bf16")]()
    workload.step = torch.autocast("cpu", torch.bfloat16)(workload.step)
    return workload


def _ours(name: str, quantized: str = "") -> Step:
    """For inference its weights are frozen, as an engine's are."""
    workload = _build(name)
    if quantized:
        quantize(workload.model, quantized, name)
    options = ws.Options(whole=True, frozen=workload.optimizer is None)
    return ws.compile(workload.step, "cpu", options=options)


def _steps(row: Row, batches: list[tuple[Tensor, ...]]) -> dict[str, tuple[Step, Tensor]]:
    """Each side's step, and its first results."""
    steps = {OURS: _ours(row.workload, row.quantized)}
    if EAGER in row.peers:
        steps[EAGER] = _build(row.workload).step
    if OURS_IN_FLOAT32 in row.peers:
        steps[OURS_IN_FLOAT32] = _ours(row.in_float32)
    if LLAMA_CPP in row.peers:
        steps[LLAMA_CPP] = engines.llama_cpp(_build(row.in_float32).model, row.width)
    if {ONNX, OPENVINO} & {*row.peers}:
        with engines.exported(_build(row.in_float32)) as path:
            if ONNX in row.peers:
                steps[ONNX] = engines.onnx_runtime(path, in_int8=bool(row.quantized))
            if OPENVINO in row.peers:
                steps[OPENVINO] = engines.openvino(path, in_bfloat16=row.needs_bfloat16)
    found = {side: (step, results(step, batches)) for side, step in steps.items()}
    if COMPILE in row.peers:
        cache = Path(tempfile.gettempdir(), "wholestep-benchmarks", row.workload)
        with compiling(COMPILE, _build(row.workload), cache) as step:
            found[COMPILE] = step, results(step, batches)
    return found


def timed(steps: dict[str, Step], batches: list[tuple[Tensor, ...]]) -> list[dict[str, float]]:
    return [{side: turn(step, batches) for side, step in steps.items()} for _ in range(ROUNDS)]


def measure(row: Row) -> dict[str, Any]:
    exact = _build(row.in_float32)
    batches = [exact.batch() for _ in range(CHECKED_TOKENS if row.width else CHECKED_CALLS)]
    expected, found = results(exact.step, batches), _steps(row, batches)
    if ws.explain(found[OURS][0]).fallbacks:
        raise RuntimeError("some of wholestep's ops ran on PyTorch's kernels")
    rounds = timed({side: step for side, (step, _) in found.items()}, batches)
    sides = {
        side: {
            "error": ((result - expected).norm() / expected.norm()).item(),
            "turns_ms": [round(times[side] * 1e3, 3) for times in rounds],
            "ms": statistics.median(times[side] * 1e3 for times in rounds),
        }
        for side, (_, result) in found.items()
    }
    peer = min((x for x in row.peers if x != OURS_IN_FLOAT32), key=lambda x: sides[x]["ms"])
    is_exact = sides[OURS]["error"] <= max(SLACK * sides[peer]["error"], ROUNDING)
    return {"speed": {"sides": sides}, "peer": peer, "is_exact": is_exact}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: those of {', '.join(ROWS)} that suit")
    parser.add_argument("--results", type=Path, default=report.REAL_RESULTS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no such row: {unknown[0]}. Choose from {', '.join(ROWS)}.")
    if len(arguments.rows) == 1:
        os.environ["WHOLESTEP_CACHE_MB"] = "0"
        figures = measure(ROWS[arguments.rows[0]])
        merge(arguments.results, arguments.rows, figures, whole=True)
        print(report.real_table({arguments.rows[0]: figures}))
        return not figures["is_exact"]
    has_bfloat16 = {"avx512bf16", "amx-bf16", "bf16"} & host_machine().features
    rows = arguments.rows or [
        x for x, row in ROWS.items() if has_bfloat16 or not row.needs_bfloat16
    ]
    if left_out := [name for name in ROWS if not arguments.rows and name not in rows]:
        print(f"This processor cannot multiply bfloat16, so not timed: {', '.join(left_out)}.")
    command = [sys.executable, __file__, f"--results={arguments.results}"]
    return max(abs(subprocess.run([*command, name], check=False).returncode) for name in rows)


if __name__ == "__main__":
    sys.exit(main())
