"""wholestep beside its peers. docs/performance.md gives the method.

Each measurement is merged into the results file as soon as it is made, so parts and workloads can
be run at different times. report.py turns that file into tables and a chart.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import report
from other_workloads import ALL_WORKLOADS
from sides import COMPILE, EAGER, ONNX, OURS, SIDES, TUNED
from workloads import WORKLOADS

PARTS = {
    "speed": "check each side's results, and time it",
    "start": "time to the first result, and memory, of eager and wholestep",
    "static": "our own work per call, and the FLOP floor",
    "peer-start": "'start' for torch.compile, which empties and refills its caches",
}


def _sides_of(name: str, chosen: Sequence[str] | None) -> list[str]:
    """By default, only the reference workloads meet the peers that are slow to compile."""
    sides = chosen or (SIDES if name in WORKLOADS else (EAGER, OURS))
    return [side for side in sides if side != ONNX or name.startswith("infer_")]


def _jobs(part: str, name: str, sides: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The arguments of measure.py, and the keys under which its figures are stored."""
    if part == "speed":
        yield ["speed", name, *sides], [name, "speed"]
    elif part == "static":
        yield ["static", name], [name]
    else:
        for side in (EAGER, OURS) if part == "start" else (COMPILE, TUNED):
            if side in sides:
                yield ["start", name, side], [name, "start", side]


def _measure(arguments: Sequence[str]) -> dict[str, Any] | None:
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    outcome = done.stdout.splitlines()[-1] if done.returncode == 0 else f"failed:\n{done.stderr}"
    print(*arguments, outcome, file=sys.stderr, flush=True)
    return json.loads(outcome) if done.returncode == 0 else None


def merge(path: Path, keys: Sequence[str], figures: dict[str, Any], whole: bool) -> None:
    """If `whole`, older figures under the keys go: they cannot be compared with the new ones."""
    everything = place = json.loads(path.read_text()) if path.exists() else {}
    for key in keys:
        place = place.setdefault(key, {})
    if whole:
        place.clear()
    place.update(figures)
    path.write_text(json.dumps(everything, indent=1, sort_keys=True) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(ALL_WORKLOADS)}")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=["speed", "start", "static"],
        help="; ".join(f"{part}: {text}" for part, text in PARTS.items()) + " (not by default)",
    )
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="default: all that apply")
    parser.add_argument("--results", type=Path, default=report.RESULTS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in ALL_WORKLOADS]:
        parser.error(f"no such workload: {unknown[0]}. Choose from {', '.join(ALL_WORKLOADS)}.")
    failed = False
    for part in arguments.parts:
        for name in arguments.workloads or ALL_WORKLOADS:
            for command, keys in _jobs(part, name, _sides_of(name, arguments.sides)):
                figures = _measure(command)
                failed |= figures is None or "problem" in figures.get("sides", {}).get(OURS, {})
                merge(arguments.results, keys, figures or {}, whole=part != "static")
    print("\n\n".join(report.sections(report.load(arguments.results)).values()))
    return failed


if __name__ == "__main__":
    sys.exit(main())
