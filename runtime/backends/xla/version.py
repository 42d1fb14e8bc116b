"""What an XLA executable for the CPU depends on. Imports no jax."""

from __future__ import annotations

import functools
import importlib.metadata
import os

from ...cache.versions import host_processor


@functools.cache
def host_code_version() -> str:
    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
    flags = os.environ.get("XLA_FLAGS", "").split()
    return ", ".join([*packages, host_processor(), *flags])
