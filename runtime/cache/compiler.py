"""Compiled code, kept by graph so that capturing the same program again compiles nothing."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping

from ...ir import collector
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph
from ..backend import Backend, Executable
from ..call.checked import CheckedExecutable
from ..call.lock import using
from ..devices import Device
from ..progress import progress
from .disk import DiskCache
from .versions import code_key, disk_key, fitting_versions

logger = logging.getLogger("wholestep")


class Compiler:
    """Compiles for one function. An executable lives as long as some capture uses it.

    Code comes from the first of: memory, `stored` (a saved program's, by `code_key`), the disk
    cache, and the back end's compiler.
    """

    def __init__(self, stored: Mapping[str, bytes] | None = None) -> None:
        self.compilations = 0
        self.taken_from_stored = 0
        self.fallbacks: dict[str, None] = {}
        """The ops, in all that it has compiled, that run on PyTorch's kernels."""
        self._stored = stored or {}
        self._executables: weakref.WeakValueDictionary[tuple[Device, str], Executable]
        self._executables = weakref.WeakValueDictionary()

    def compile(self, graph: Graph, device: Device) -> CheckedExecutable:
        def reuse_or_build(unchecked: Graph) -> Executable:
            digest = fingerprint(unchecked)
            executable = self._executables.get((device, digest))
            if executable is None:
                doing = f"compiling {len(unchecked.nodes):,} nodes for '{device}'"
                with using(device.backend), progress(doing):
                    executable = self._build(unchecked, digest, device.backend)
                self._executables[device, digest] = executable
                self.fallbacks.update(dict.fromkeys(executable.fallbacks))
            return executable

        backend = device.backend
        return CheckedExecutable(
            graph, reuse_or_build, backend.is_thread_safe, backend.makes_checks
        )

    def _build(self, graph: Graph, digest: str, backend: Backend) -> Executable:
        disk = DiskCache()
        versions = fitting_versions(backend) if disk.limit or self._stored else []
        for version in versions:
            if executable := _restored(backend, graph, self._stored.get(code_key(digest, version))):
                self.taken_from_stored += 1
                return executable
        key = disk_key(digest, versions[0], backend) if versions and disk.limit else None
        if key is not None and (executable := _restored(backend, graph, disk.get(key))):
            return executable
        with collector.paused():
            executable = backend.compile(graph)
        self.compilations += 1
        # Compiling imports the generators, which may have been edited since the key was made.
        is_kept = key is not None and versions == fitting_versions(backend)
        if key is not None and is_kept and (code := executable.serialize()) is not None:
            disk.put(key, code)
        return executable


def _restored(backend: Backend, graph: Graph, code: bytes | None) -> Executable | None:
    try:
        return None if code is None else backend.deserialize(graph, code)
    except Exception as error:  # Whatever the cause, compiling gives the same program.
        logger.info("compiling again, since the stored code does not load: %r", error)
        return None
