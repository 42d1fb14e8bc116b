"""Show or clear the cache of compiled code.

WHOLESTEP_CACHE_DIR names its folder, and WHOLESTEP_CACHE_MB its size; 0 turns it off.
"""

from __future__ import annotations

import argparse

from ..runtime.cache.disk import DiskCache
from .output import add_json_option, print_report, size_text, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> None:
    cache = DiskCache()
    if arguments.action == "clear":
        cache.clear()
    entries = cache.entries()
    nbytes = sum(entry.nbytes for entry in entries)
    data = {
        "folder": str(cache.folder),
        "entries": len(entries),
        "bytes": nbytes,
        "limit_bytes": cache.limit,
    }
    limit = f"of at most {size_text(cache.limit)}" if cache.limit else "(it is turned off)"
    rows = [
        ("folder", cache.folder),
        ("entries", len(entries)),
        ("size", f"{size_text(nbytes)} {limit}"),
    ]
    print_report(arguments, data, table(rows))
