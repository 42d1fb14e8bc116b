"""Compiled code on disk: one file an entry, the least recently used dropped first.

An entry appears by a rename and holds a digest, so processes need no lock, and a damaged entry is
a miss. No fault of the folder is an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import stat
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ...ir.errors import WholestepError

logger = logging.getLogger("wholestep")

FOLDER_VARIABLE = "WHOLESTEP_CACHE_DIR"
SIZE_VARIABLE = "WHOLESTEP_CACHE_MB"
_USER_CACHES = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}
_DEFAULT_MEGABYTES = 1000
_MAX_ENTRIES = 2000  # Bounded, since each write lists the whole folder.
_DIGEST_BYTES = 32
# Only files with these names are ever deleted: entries, and what a killed writer has left.
_OURS = re.compile(r"[0-9a-f]{64}\.(code|\w+\.partial)")


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: str


def _default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser(_USER_CACHES.get(sys.platform, "~/.cache"))
    return Path(base, "wholestep")


def _limit() -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip() or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise WholestepError(
            f"{SIZE_VARIABLE} is {text!r}. Give a number of megabytes, or 0 to turn the cache off."
        )
    return int(float(text) * 1e6)


def _digest(key: str, code: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(code)
    return digest.digest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is run, so it must not be one that another user could have written."""
    if sys.platform == "win32":  # It reports no owner, and keeps a user's folders private.
        return stat.S_ISREG(status.st_mode)
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.getuid()) and not is_shared


def _open_without_waiting(path: str, flags: int) -> int:
    """A pipe in an entry's place would make a reader wait for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


class DiskCache:
    """The cache that the environment names now."""

    def __init__(self) -> None:
        named = os.environ.get(FOLDER_VARIABLE, "").strip()
        self.folder = Path(os.path.expanduser(named)) if named else _default_folder()
        self.limit = _limit()

    def get(self, key: str) -> bytes | None:
        path = self.folder / f"{key}.code"
        try:
            with open(path, "rb", opener=_open_without_waiting) as file:
                if not _is_trusted(os.fstat(file.fileno())):
                    return None
                digest, code = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        if digest != _digest(key, code):
            logger.info("ignoring the damaged cache entry %s", path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return code

    def put(self, key: str, code: bytes) -> None:
        if _DIGEST_BYTES + len(code) > self.limit:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.writelines([_digest(key, code), code])
                os.replace(partial, self.folder / f"{key}.code")
            finally:
                Path(partial).unlink(missing_ok=True)
            self._trim()
        except OSError as error:
            logger.info("cannot write to the cache in %s: %s", self.folder, error)

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for item in listing:
                with contextlib.suppress(OSError):  # Another process has just dropped it.
                    if _OURS.fullmatch(item.name) and item.is_file():
                        status = item.stat()
                        found.append(Entry(status.st_mtime, status.st_size, item.path))
        return sorted(found, reverse=True)

    def clear(self) -> None:
        for entry in self.entries():
            Path(entry.path).unlink(missing_ok=True)

    def _trim(self) -> None:
        total = 0
        for position, entry in enumerate(self.entries()):
            total += entry.nbytes
            if total > self.limit or position >= _MAX_ENTRIES:
                Path(entry.path).unlink(missing_ok=True)
