"""Compile and call a model or a step once, and report on its graph, its costs and its time.

The source may also be a saved .wstep file, which needs no PyTorch.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from .options import add_device_option
from .output import add_json_option, print_report, stage
from .sources import add_source_arguments, failures_reported, load_source

if TYPE_CHECKING:
    from ..report import Report

_FIELDS = (
    *("name", "device", "devices", "captures", "causes", "fallbacks", "launches"),
    *("flops", "bytes_moved", "peak_bytes", "time_by_line", "time_by_module"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_device_option(parser)
    parser.add_argument("--html", metavar="PATH", help="also write a page with a picture of it")
    parser.add_argument("--passes", action="store_true", help="also print the IR after each pass")
    parser.add_argument("--code", action="store_true", help="also print the generated code")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> None:
    report = _report(arguments)
    with stage("measuring"):
        data: dict[str, Any] = {name: getattr(report, name) for name in _FIELDS}
        sections = [str(report)]
        if arguments.passes:
            data["passes"] = report.passes
            sections += [f"after {name}:\n{text}" for name, text in data["passes"]]
        if arguments.code:
            data["code"] = report.code
            sections.append(report.code or f"The '{report.device}' device generates no code.")
    print_report(arguments, data, "\n\n".join(sections))
    if arguments.html:
        with stage(f"writing {arguments.html}"):
            report.save_html(arguments.html)


def _report(arguments: argparse.Namespace) -> Report:
    from ..report import compiled_behind, explain

    with stage(f"loading {arguments.source}"):
        if arguments.source.endswith(".wstep"):
            from ..artifacts import load

            return explain(load(arguments.source, arguments.device))
        function, args, kwargs = load_source(arguments)
    from ..entry_points import compile

    if arguments.device is not None or compiled_behind(function) is None:
        function = compile(function, arguments.device)
    with stage("compiling"), failures_reported(f"{arguments.source} could not be called"):
        function(*args, **kwargs)
    return explain(function)
