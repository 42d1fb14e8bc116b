"""A digest of the compiler's source. A version number would miss an edit between releases."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os

from ... import ir, lowering

_FOLDERS = (*ir.__path__, *lowering.__path__, os.path.dirname(os.path.dirname(__file__)))


def _stamps() -> dict[str, tuple[int, int]]:
    found = {}
    for root in _FOLDERS:
        for folder, children, names in os.walk(root):
            children[:] = sorted(set(children) - {"__pycache__"})
            for path in (os.path.join(folder, x) for x in sorted(names)):
                if path.endswith((".py", ".pyc")):  # An install without source has only .pyc.
                    with contextlib.suppress(OSError):
                        status = os.stat(path)
                        found[path] = status.st_mtime_ns, status.st_size
    return found


_AT_IMPORT = _stamps()
_THIS_PROCESS = f"unknown-{os.urandom(8).hex()}"


@functools.cache
def _contents_digest() -> str:
    digest = hashlib.sha256()
    for path in _AT_IMPORT:
        with open(path, "rb") as file:
            digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()[:16]


def compiler_digest() -> str:
    """Equal in two processes only if they run the same compiler.

    After an upgrade or a checkout under a running process, its modules are a mixture that no files
    describe. Then, as in a frozen application that has no files, its code is its own alone.
    """
    with contextlib.suppress(OSError):
        digest = _contents_digest()
        if _AT_IMPORT and _stamps() == _AT_IMPORT:
            return digest
    return _THIS_PROCESS
