"""The commands that describe this machine: `devices` and `cache`."""

from __future__ import annotations

import argparse

import wholestep as ws

from ..runtime.cache.disk import DiskCache
from .output import print_report, size_text, table


def devices(arguments: argparse.Namespace) -> None:
    default = ws.default_device().name
    names = list(dict.fromkeys([*map(str, ws.devices()), default]))
    rows = [(name, "the default for host tensors" * (name == default)) for name in names]
    print_report(arguments, {"devices": names, "default": default}, table(rows))


def cache(arguments: argparse.Namespace) -> None:
    disk = DiskCache()
    if arguments.action == "clear":
        disk.clear()
    entries = disk.entries()
    nbytes = sum(entry.nbytes for entry in entries)
    data = {
        "folder": str(disk.folder),
        "entries": len(entries),
        "bytes": nbytes,
        "limit_bytes": disk.limit,
    }
    limit = f"of at most {size_text(disk.limit)}" if disk.limit else "(it is turned off)"
    rows = [
        ("folder", disk.folder),
        ("entries", len(entries)),
        ("size", f"{size_text(nbytes)} {limit}"),
    ]
    print_report(arguments, data, table(rows))
