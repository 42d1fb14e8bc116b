"""A forked process has its parent's locks and thread pools, and none of its threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat."""


def on_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, except on Windows, which has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def is_forked() -> bool:
    """Whether Linux says so. It also knows of a fork from before this package was imported."""
    with contextlib.suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


def thread_names() -> list[str]:
    """Those that Linux has for this process's threads, native ones included."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append(path.read_text(errors="replace").strip())
    return names
