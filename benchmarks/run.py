"""wholestep beside eager PyTorch and torch.compile. docs/performance.md gives the method."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

TARGETS = {"train_mlp": 2, "train_pinn": 4, "train_gru": 4, "train_gpt2": 1, "train_llama": 1}
Row = dict[str, dict[str, Any]]


def _measure(cache: str, *arguments: str) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), *arguments]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    if "torch.compile" not in arguments or arguments[0] == "speed":
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
    print(f"torch.compile failed: {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
    return {"problem": "fails"}


def _row(name: str, sides: Sequence[str]) -> Row:
    # Empty for the time to the first result, and warm for the run that follows it.
    with tempfile.TemporaryDirectory() as cache:
        row = {side: _measure(cache, "start_up", name, side) for side in ("eager", *sides)}
        working = [side for side in sides if "problem" not in row[side]]
        for side, figures in _measure(cache, "speed", name, *working).items():
            row[side] |= figures
    return row


def _table(rows: dict[str, Row], columns: Sequence[tuple[str, str, str, str]]) -> str:
    """Each column is a heading, a side, one of its figures and a format."""

    def cell(figures: dict[str, Any], key: str, form: str) -> str:
        return form.format(figures[key]) if key in figures else figures.get("problem", "")

    columns = [column for column in columns if column[1] in next(iter(rows.values()))]
    lines = [["workload", *(column[0] for column in columns)], ["---", *["---:"] * len(columns)]]
    for name, row in rows.items():
        lines.append([name, *(cell(row[side], key, form) for _, side, key, form in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _report(rows: dict[str, Row]) -> str:
    sides = ("eager", "wholestep", "torch.compile")
    speed = [
        ("eager ms", "eager", "ms", "{:.2f}"),
        ("wholestep ms", "wholestep", "ms", "{:.2f}"),
        *((f"{side} over eager", side, "speed_up", "{:.2f}x") for side in sides[1:]),
    ]
    start_up = [
        *((f"{side} first result", side, "first_s", "{:.1f} s") for side in sides[1:]),
        *((f"{side} peak MB", side, "peak_mb", "{:.0f}") for side in sides),
    ]
    errors = [
        *((f"{side} error", side, "error", "{:.1e}") for side in sides),
        ("bound", "wholestep", "bound", "{:.1e}"),
    ]
    return "\n\n".join(_table(rows, columns) for columns in (speed, start_up, errors))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--no-torch-compile", action="store_true", help="it takes most of the time")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no such workload: {unknown[0]}. Choose from {', '.join(WORKLOADS)}.")
    sides = ["wholestep"] if arguments.no_torch_compile else ["wholestep", "torch.compile"]
    rows = {}
    for name in arguments.workloads or WORKLOADS:
        rows[name] = _row(name, sides)
        print(name, json.dumps(rows[name]), file=sys.stderr, flush=True)
    print(_report(rows), end="\n\n")
    for name in (name for name in TARGETS if name in rows):
        met = rows[name]["wholestep"].get("speed_up", 0) >= TARGETS[name]
        print(f"{name}: the target of {TARGETS[name]}x eager is {'met' if met else 'NOT met'}")
    return any("problem" in row["wholestep"] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
