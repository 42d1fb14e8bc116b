"""Options that several commands have."""

from __future__ import annotations

import argparse
from collections.abc import Callable


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: BURN_DEVICE, or else the first that is enabled")
