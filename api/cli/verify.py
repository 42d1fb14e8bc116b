"""Run a model or a step eagerly and compiled, and compare. The exit status is 1 if they differ."""

from __future__ import annotations

import argparse
import dataclasses

from ..ir.errors import WholestepError
from .options import add_device_option, whole_number
from .output import add_json_option, print_report, stage
from .sources import add_source_arguments, failures_reported, load_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_device_option(parser)
    parser.add_argument("--steps", type=whole_number(1), default=3, help="default: %(default)s")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.source.endswith(".wstep"):
        raise WholestepError(
            f"{arguments.source} has no eager side to compare with. Give what it was compiled from."
        )
    with stage(f"loading {arguments.source}"):
        function, args, kwargs = load_source(arguments)
    from ..verification.lockstep import verify

    with stage("verifying"), failures_reported(f"{arguments.source} could not be called"):
        report = verify(
            function, *args, kwargs=kwargs, device=arguments.device, steps=arguments.steps
        )
    data = dataclasses.asdict(report) | {
        "source": report.source and f"{report.source.file}:{report.source.line}",
        "reproducer": report.reproducer and str(report.reproducer),
    }
    print_report(arguments, data, str(report))
    return int(not report.ok)
