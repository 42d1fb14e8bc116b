"""Compiled code, kept by graph so that capturing the same program again compiles nothing."""

from __future__ import annotations

import weakref

from ..ir.fingerprint import fingerprint
from ..ir.graph import Graph
from .backend import Executable
from .checked import CheckedExecutable
from .devices import Device


class Compiler:
    """Compiles for one function. An executable lives as long as some capture uses it."""

    def __init__(self) -> None:
        self.compilations = 0
        self._executables: weakref.WeakValueDictionary[tuple[Device, str], Executable]
        self._executables = weakref.WeakValueDictionary()

    def compile(self, graph: Graph, device: Device) -> Executable:
        def reuse_or_compile(unchecked: Graph) -> Executable:
            key = device, fingerprint(unchecked)
            executable = self._executables.get(key)
            if executable is None:
                executable = self._executables[key] = device.backend.compile(unchecked)
                self.compilations += 1
            return executable

        return CheckedExecutable(graph, reuse_or_compile)
