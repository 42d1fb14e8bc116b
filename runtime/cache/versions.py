"""What stored code depends on. Nothing here imports a framework."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import sys

from ... import ir, lowering
from ..backend import Backend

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
    """Equal in two processes only if they run the same compiler. A release number misses edits.

    After an upgrade or a checkout under a running process, its modules are a mixture that no files
    describe. Then, as in a frozen application that has no files, its code is its own alone.
    """
    with contextlib.suppress(OSError):
        digest = _contents_digest()
        if _AT_IMPORT and _stamps() == _AT_IMPORT:
            return digest
    return _THIS_PROCESS


@functools.cache
def host_processor() -> str:
    """Its architecture, and a digest of the instructions that it has."""
    try:
        with open("/proc/cpuinfo") as lines:
            listed = next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        listed = f"{platform.node()} {platform.processor()}"  # So code fits this machine only.
    features = hashlib.sha256(" ".join(sorted(listed.split())).encode()).hexdigest()[:12]
    return f"{sys.platform} {platform.machine()} {features}"


def code_version(backend: Backend) -> str | None:
    """The back end's own version, and that of the passes and lowerings that it runs."""
    return next(iter(fitting_versions(backend)), None)


def fitting_versions(backend: Backend) -> list[str]:
    """`code_version`, if there is one, and then that of any other code that the back end runs."""
    if (own := backend.code_version()) is None:
        return []
    compiler = f"{type(backend).__module__.partition('.')[0]} {compiler_digest()}"
    return [f"{compiler}, {version}" for version in (own, *backend.other_code_versions())]


def code_key(fingerprint: str, version: str) -> str:
    """The key of a graph's stored code in a saved file."""
    return hashlib.sha256(f"{version}\n{fingerprint}".encode()).hexdigest()


def disk_key(fingerprint: str, version: str, backend: Backend) -> str:
    """The cache holds code as `compile` gave it, which a job with more cores should not get."""
    return code_key(fingerprint, f"{version}\n{backend.sized_for()}")
