"""Reports go to standard output, and progress to standard error."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..ir.errors import WholestepWarning
from ..runtime.progress import progress


def print_report(arguments: argparse.Namespace, data: Any, text: str) -> None:
    print(json.dumps(data, indent=2) if arguments.json else text)


def warn(message: str) -> None:
    warnings.warn(message, WholestepWarning, stacklevel=2)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size_text(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    """Says what is being done. On a terminal, long work also gets a running clock."""
    print(f"{doing} ...", file=sys.stderr, flush=True)
    # What the user's own code prints must not end up in a JSON report.
    with progress(doing), contextlib.redirect_stdout(sys.stderr):
        yield
