"""A report in words and tables, which the terminal, the notebook and the page all show."""

from __future__ import annotations

import collections
import html
import math
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..ir.source import Source
from .summary import Summary
from .timing import OUTSIDE_MODULES

_CODE_WIDTH = 56
_PREFIXES = ("n", "u", "m", "", "k", "M", "G", "T")


class TimeRow(NamedTuple):
    share: float
    seconds: float
    name: str
    code: str = ""


def printable(text: str) -> str:
    """Escapes control characters, so that a name in the user's program cannot steer a terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def quantity(amount: float, unit: str) -> str:
    power = math.floor(math.log10(amount * 1.0005) / 3) if amount > 0 else 0
    power = max(-3, min(power, 4))
    return f"{amount / 1000**power:.3g} {_PREFIXES[power + 3]}{unit}"


def facts(report: Summary) -> Iterator[tuple[str, str]]:
    """Labelled lines. A line with no label belongs to the one before."""
    yield (
        "device",
        (report.device or "not chosen yet") + f" x {report.devices}" * (report.devices > 1),
    )
    if report.splits:
        yield from _pieces(report)
    yield "captures", str(report.captures)
    first = report.captures - len(report.causes) + 1
    yield from (("", f"{number}. {cause}") for number, cause in enumerate(report.causes, first))
    yield "compilations", str(report.compilations)
    yield "fallbacks", ", ".join(report.fallbacks) or "none"
    if not (profiles := report.profiles):
        return
    notes = dict.fromkeys(x.checked.sizing.note for x in profiles)
    yield from (("sizes", note) for note in notes if note)
    yield from (("note", x) for x in dict.fromkeys(x.remark for x in profiles) if x)
    forward, backward = (
        sum(len(x.graph.nodes) for x in profiles if x.is_backward is side) for side in (False, True)
    )
    yield "nodes", f"{forward:,}" + f" forward, {backward:,} backward" * (backward > 0)
    if report.launches:
        calls = sum(x.library for profile in profiles for x in profile.executable.launches)
        yield (
            "launches",
            f"{report.launches:,}" + f", of which {calls:,} call a library" * (calls > 0),
        )
    unfused = " before fusion" * (not report.launches)
    moved = quantity(report.bytes_moved, "B")
    yield "work", f"{quantity(report.flops, 'FLOP')}, and {moved} moved{unfused}"
    largest = max(profiles, key=lambda profile: profile.peak_bytes)
    peak, temporaries = (quantity(x, "B") for x in (largest.peak_bytes, largest.temporary_bytes))
    estimated = " (estimated)" * (largest.executable.scratch_bytes is None)
    yield "peak memory", f"{peak}, of which {temporaries} are temporaries{estimated}"
    yield "time", f"{quantity(sum(report.time_by_line.values()), 's')}, {largest.timing.method}"


def _pieces(report: Summary) -> Iterator[tuple[str, str]]:
    yield "pieces", f"{report.pieces}, with {report.compiled_share:.0%} of the last call's FLOPs"
    counts = collections.Counter(x.piece for x in report.profiles if not x.is_backward)
    yield from (("", name + f" x {count}" * (count > 1)) for name, count in counts.items())
    yield "splits", str(len(report.splits))
    for number, split in enumerate(report.splits, 1):
        cause, *place = split.splitlines()
        yield from (("", line) for line in (f"{number}. {cause}", *(f" {x}" for x in place)))


def time_tables(report: Summary, most: int) -> Iterator[tuple[str, list[TimeRow]]]:
    total = sum(report.time_by_line.values())
    lines = [TimeRow(x / total, x, *_quoted(line)) for line, x in report.time_by_line.items()]
    by_module = report.time_by_module
    by_module = _layers_together(by_module) if len(by_module) > most else by_module
    modules = [TimeRow(x / total, x, module) for module, x in by_module.items()]
    if len(modules) == 1 and modules[0].name == OUTSIDE_MODULES:
        modules = []
    for title, rows in (("time by line", lines), ("time by module", modules)):
        if len(rows) > most + 1:
            rest = sum(row.seconds for row in rows[most:])
            rows = [*rows[:most], TimeRow(rest / total, rest, f"({len(rows) - most} others)")]
        if rows:
            yield title, rows


def _layers_together(seconds: dict[str, float]) -> dict[str, float]:
    """`layers.0.mlp` and `layers.1.mlp` become `layers.*.mlp`, the slowest first."""
    starred = {name: re.sub(r"\.\d+(?=\.|$)", ".*", name, count=1) for name in seconds}
    counts = collections.Counter(starred.values())
    stacks = {
        name.partition("*")[0] for name, count in counts.items() if "*." in name and count > 1
    }
    totals: collections.defaultdict[str, float] = collections.defaultdict(float)
    for name, star in starred.items():
        totals[star if star.partition("*")[0] in stacks else name] += seconds[name]
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _quoted(line: str) -> tuple[str, str]:
    file, _, number = line.rpartition(":")
    code = Source(file, int(number)).code if file else ""
    return os.path.basename(line), code


def as_text(report: Summary, most: int = 8) -> str:
    lines = [f"{label}: {value}" if label else f"  {value}" for label, value in facts(report)]
    for title, rows in time_tables(report, most):
        width = max(len(row.name) for row in rows)
        lines += ["", title]
        for share, seconds, name, code in rows:
            code = code if len(code) <= _CODE_WIDTH else f"{code[: _CODE_WIDTH - 3]}..."
            lines.append(
                f"  {share:4.0%} {quantity(seconds, 's'):>9}  {name:<{width}}  {code}".rstrip()
            )
    return "\n".join(map(printable, lines))


def as_html(report: Summary, most: int = 8) -> str:
    """Plain tables, with no script and no style sheet, as a notebook wants."""

    def cell(text: str, align: str = "left") -> str:
        return f'<td style="text-align:{align}">{html.escape(printable(text))}</td>'

    def bar(share: float) -> str:
        return f'<td><meter value="{share:.4f}"></meter></td>'

    tables = [("", [cell(label) + cell(value) for label, value in facts(report)])]
    for title, rows in time_tables(report, most):
        cells = [
            bar(x.share)
            + cell(f"{x.share:.0%}", "right")
            + cell(quantity(x.seconds, "s"), "right")
            + cell(x.name)
            + cell(x.code)
            for x in rows
        ]
        tables.append((f"<h3>{title}</h3>", cells))
    return "\n".join(
        f"{heading}<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        for heading, rows in tables
    )
