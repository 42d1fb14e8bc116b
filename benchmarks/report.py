"""Makes the chart and the tables of docs/performance.md and the README from stored results.

A table replaces whatever stands between `<!-- bench:NAME -->` and `<!-- /bench -->`.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from other_workloads import ALL_WORKLOADS, OTHER_WORKLOADS
from sides import COMPILE, EAGER, ONNX, OURS, SIDES, TUNED
from workloads import WORKLOADS

RESULTS = Path(__file__).with_name("results.json")
REAL_RESULTS = RESULTS.with_name("real_results.json")
DOCS = Path(__file__).parent.parent / "docs"
Row = dict[str, Any]
Results = dict[str, Row]
_BUSY = 0.25
"""Other processes' CPU seconds per wall second, above which a wall time is not shown."""


def load(path: Path) -> Results:
    stored = json.loads(path.read_text())
    return {name: stored[name] for name in ALL_WORKLOADS if name in stored}


def _sides(row: Row) -> dict[str, Any]:
    return row.get("speed", {}).get("sides", {})


def gain(row: Row, peer: str, side: str = OURS) -> float:
    """How many times faster `side` is: the median over turns, each of which timed both."""
    turns = zip(_sides(row)[peer]["turns_ms"], _sides(row)[side]["turns_ms"], strict=True)
    return statistics.median(theirs / ours for theirs, ours in turns)


def best_peer(row: Row) -> str:
    """The fastest correct one of PyTorch's own."""
    timed = [side for side in (EAGER, COMPILE, TUNED) if "ms" in _sides(row).get(side, {})]
    return min(timed, key=lambda side: _sides(row)[side]["ms"], default=EAGER)


def _table(results: Results, columns: dict[str, Callable[[Row], str]]) -> str:
    def cell(column: Callable[[Row], str], row: Row) -> str:
        try:
            return column(row)
        except KeyError:
            return ""

    columns = {x: of for x, of in columns.items() if any(cell(of, r) for r in results.values())}
    lines = [["workload", *columns], ["---", *["---:"] * len(columns)]]
    for name, row in results.items():
        if any(cells := [cell(column, row) for column in columns.values()]):
            lines.append([name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(figures: dict[str, Any], key: str, form: str) -> str:
    return format(figures[key], form) if key in figures else figures["problem"]


def _milliseconds(side: str) -> Callable[[Row], str]:
    def column(row: Row) -> str:
        figures = _sides(row)[side]
        return _figure(figures, "ms", ".2f" if figures.get("ms", 0) < 10 else ".1f")

    return column


def _speed(results: Results) -> str:
    columns = {f"{side} ms": _milliseconds(side) for side in (EAGER, COMPILE, TUNED, ONNX, OURS)}
    columns["over eager"] = lambda row: f"{gain(row, EAGER):.2f}x"
    columns["over the peer"] = lambda row: f"{gain(row, best_peer(row)):.2f}x"
    columns[f"over {ONNX}"] = lambda row: f"{gain(row, ONNX):.2f}x"
    return _table(results, columns)


def _real_columns() -> dict[str, Callable[[Row], str]]:
    return {
        "wholestep ms": _milliseconds(OURS),
        "over eager": lambda row: f"{gain(row, EAGER):.1f}x",
        "fastest peer": lambda row: row["peer"],
        "over that peer": lambda row: f"{gain(row, row['peer']):.2f}x",
    }


def real_table(results: Results) -> str:
    others = sorted({side for row in results.values() for side in _sides(row)} - {OURS})
    columns = {f"{side} ms": _milliseconds(side) for side in others} | _real_columns()
    columns["error"] = lambda r: (
        f"{_sides(r)[OURS]['error']:.1e}" + " (worse)" * (not r["is_exact"])
    )
    columns["the peer's"] = lambda row: f"{_sides(row)[row['peer']]['error']:.1e}"
    return _table(results, columns)


def real_sections(results: Results) -> dict[str, str]:
    """The headline is for the README."""
    return {"real": real_table(results), "headline": _table(results, _real_columns())}


def _floor(results: Results) -> str:
    peaks = [row["floor"]["peak_flops"] for row in results.values() if "floor" in row]

    def floor_ms(row: Row) -> float:
        return row["floor"]["flops"] / max(peaks) * 1e3

    def distance(side: str) -> Callable[[Row], str]:
        return lambda row: f"{_sides(row)[side]['ms'] / floor_ms(row):.1f}x"

    columns = {
        "GFLOP": lambda row: f"{row['floor']['flops'] / 1e9:.3f}",
        f"floor ms, at {max(peaks, default=0) / 1e9:.0f} GFLOP/s": lambda r: f"{floor_ms(r):.2f}",
    }
    return _table(results, columns | {f"{x} over floor": distance(x) for x in (EAGER, OURS)})


def _was_idle(figures: dict[str, Any]) -> bool:
    return figures["others_cpu_s"] <= _BUSY * figures["wall_s"]


def start_share(row: Row) -> float:
    """Our time to the first result over torch.compile's; CPU time if either shared the machine."""
    ours, theirs = row["start"][OURS], row["start"][COMPILE]
    key = "wall_s" if _was_idle(ours) and _was_idle(theirs) else "cpu_s"
    return ours[key] / theirs[key]


def _start(results: Results) -> str:
    def seconds(side: str) -> Callable[[Row], str]:
        def column(row: Row) -> str:
            figures = row["start"][side]
            if "problem" in figures:
                return figures["problem"]
            wall = f"{figures['wall_s']:.1f}" if _was_idle(figures) else "-"
            return f"{wall} / {figures['cpu_s']:.1f}"

        return column

    columns = {f"{side}, wall / CPU s": seconds(side) for side in (OURS, COMPILE, TUNED)}
    return _table(results, columns | {f"share of {COMPILE}'s": lambda r: f"{start_share(r):.2f}"})


def _memory(results: Results) -> str:
    def megabytes(side: str, key: str) -> Callable[[Row], str]:
        return lambda row: _figure(row["start"][side], f"{key}_mb", "z.1f")

    pairs = [(side, key) for key in ("step", "total") for side in (EAGER, OURS, COMPILE)]
    return _table(results, {f"{side} {key} MB": megabytes(side, key) for side, key in pairs})


def _allowed_us(row: Row) -> int:
    return 30 + row["own_work"]["state_tensors"]


def _own_work(results: Results) -> str:
    columns = {
        "state tensors": lambda row: str(row["own_work"]["state_tensors"]),
        "µs per call": lambda row: f"{row['own_work']['us']:.0f}",
        "best to worst turn": lambda r: "{best_us:.0f} to {worst_us:.0f}".format(**r["own_work"]),
        "target": lambda row: str(_allowed_us(row)),
    }
    return _table(results, columns)


def _agreement(results: Results) -> str:
    def error(side: str) -> Callable[[Row], str]:
        return lambda row: _figure(_sides(row)[side], "error", ".1e")

    columns = {side: error(side) for side in SIDES}
    return _table(results, columns | {"bound": lambda row: f"{_sides(row)[EAGER]['bound']:.1e}"})


def _targets(results: Results) -> str:
    lines = ["| target | measured | state |", "| --- | --- | --- |"]

    def judge(
        text: str, names: Iterable[str], of: Callable[[Row], float], kind: str, limit: float
    ) -> None:
        found, missing = {}, []
        for name in names:
            try:
                found[name] = of(results[name])
            except KeyError:
                missing.append(name)
        if kind == "mean":
            mean = statistics.geometric_mean(found.values()) if found else 0
            measured, met = f"{mean:.2f}", mean >= limit
        else:
            sign = 1 if kind == "least" else -1
            ordered = sorted(found, key=lambda name: sign * found[name])
            missed = [name for name in ordered if sign * found[name] < sign * limit]
            measured = ", ".join(f"{name} {found[name]:.2f}" for name in missed or ordered[:1])
            met = not missed
        state = ("met" if met else "**missed**") if found else "not measured"
        state += f", without {', '.join(missing)}" * bool(found and missing)
        lines.append(f"| {text} | {measured if found else ''} | {state} |")

    def over_peer(row: Row) -> float:
        if not {COMPILE, TUNED} <= _sides(row).keys():
            raise KeyError(COMPILE)
        return gain(row, best_peer(row))

    def extra_mb(row: Row) -> float:
        return row["start"][OURS]["step_mb"] - row["start"][EAGER]["step_mb"]

    training, inference = ([x for x in WORKLOADS if x.startswith(k)] for k in ("train", "infer"))
    judge("training: a geometric mean of 2x the peer", training, over_peer, "mean", 2)
    judge("training: each 1.1x the peer", training, over_peer, "least", 1.1)
    judge("inference: each 1.1x the peer", inference, over_peer, "least", 1.1)
    judge(f"inference: a mean of 0.9x {ONNX}", inference, lambda r: gain(r, ONNX), "mean", 0.9)
    judge("other kinds: each 1x eager", OTHER_WORKLOADS, lambda r: gain(r, EAGER), "least", 1)
    judge(f"first result: 0.25 of {COMPILE}'s time", WORKLOADS, start_share, "most", 0.25)
    judge(
        "own work: 30 µs, and 1 µs per state tensor (share of that)",
        *(ALL_WORKLOADS, lambda row: row["own_work"]["us"] / _allowed_us(row), "most", 1),
    )
    judge("a step's memory: no more than eager's (MB more)", ALL_WORKLOADS, extra_mb, "most", 0)
    return "\n".join(lines)


def sections(results: Results) -> dict[str, str]:
    makers = (_speed, _floor, _start, _memory, _own_work, _agreement, _targets)
    return {make.__name__[1:]: make(results) for make in makers}


def filled(page: str, tables: dict[str, str]) -> str:
    return re.sub(
        r"(<!-- bench:(\w+) -->).*?(<!-- /bench -->)",
        lambda found: f"{found[1]}\n\n{tables[found[2]]}\n\n{found[3]}",
        page,
        flags=re.DOTALL,
    )


def draw_chart(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    colors = {OURS: "#0b62c4", COMPILE: "#c4c4c4", TUNED: "#858585", ONNX: "#e39a2d"}
    timed = {
        name: [side for side in colors if "ms" in _sides(row).get(side, {})]
        for name, row in results.items()
    }
    timed = {name: sides for name, sides in timed.items() if sides}
    figure = Figure(figsize=(8, 1 + 0.17 * sum(len(x) + 1 for x in timed.values())))
    axes, top, middles, bars = figure.subplots(), 0, [], {}
    for name, sides in timed.items():
        for offset, side in enumerate(sides):
            ratio = gain(results[name], EAGER, side)
            bars[side] = axes.barh(top + offset, ratio - 1, 0.9, 1, color=colors[side])
            axes.annotate(f" {ratio:.2f}x", (max(ratio, 1), top + offset), va="center", size=8)
        middles.append(top + (len(sides) - 1) / 2)
        top += len(sides) + 1
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="speed over eager PyTorch", ylim=(top - 1, -1))
    axes.set_yticks(middles, timed)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(bars.values(), bars, loc="center right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--write-docs", action="store_true", help="and not only print the tables")
    arguments = parser.parse_args()
    results = load(arguments.results)
    tables = sections(results) | real_sections(json.loads(REAL_RESULTS.read_text()))
    print("\n\n".join(tables.values()))
    if arguments.write_docs:
        for page in (DOCS / "performance.md", DOCS.parent / "README.md"):
            page.write_text(filled(page.read_text(), tables))
        draw_chart(results, DOCS / "performance.svg")


if __name__ == "__main__":
    main()
