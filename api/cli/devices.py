"""List the devices that are enabled here."""

from __future__ import annotations

import argparse

from ..runtime.devices import default_device, devices
from .output import add_json_option, print_report, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> None:
    default = default_device().name
    names = list(dict.fromkeys([*map(str, devices()), default]))
    rows = [(name, "the default for host tensors" * (name == default)) for name in names]
    print_report(arguments, {"devices": names, "default": default}, table(rows))
