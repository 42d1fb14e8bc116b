"""What stored code depends on. Nothing here imports a framework."""

from __future__ import annotations

import functools
import hashlib
import platform
import sys

from ..backend import Backend
from .own_source import compiler_digest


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
    own = backend.code_version()
    package = type(backend).__module__.partition(".")[0]
    return None if own is None else f"{package} {compiler_digest()}, {own}"


def code_key(fingerprint: str, version: str) -> str:
    """The key of a graph's stored code, in a saved file and in the cache on disk."""
    return hashlib.sha256(f"{version}\n{fingerprint}".encode()).hexdigest()
