"""Finds the JAX device for a name, and compiles for it."""

from __future__ import annotations

from typing import Any

import jax

from ....ir.graph import Graph
from ....lowering.xla import prepare
from ...backend import Backend, Executable
from ...devices import not_enabled
from .accelerator import AcceleratorExecutable
from .host import HostExecutable, host_code_version


class XlaBackend(Backend):
    def __init__(self, name: str, accelerator: Any = None) -> None:
        self._name, self._accelerator = name, accelerator
        self.is_thread_safe = accelerator is None
        if accelerator is not None and accelerator.platform == "gpu":
            self.tensor_devices = ("cpu", "cuda")

    def compile(self, graph: Graph) -> Executable:
        graph = prepare(graph, self._name)
        if self._accelerator is None:
            return HostExecutable(graph)
        return AcceleratorExecutable(graph, self._accelerator)

    def code_version(self) -> str | None:
        return host_code_version() if self._accelerator is None else None

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        return HostExecutable.deserialize(graph, code)


def create(name: str) -> Backend:
    platform = jax.default_backend() if name == "xla" else name.removeprefix("xla:")
    if platform == "cpu":
        return XlaBackend(name)
    try:
        return XlaBackend(name, jax.devices(platform)[0])
    except RuntimeError as error:
        remedy = (
            f"JAX has no '{platform}' device. Install its plugin, as in: pip install 'jax[cuda13]'"
        )
        raise not_enabled(name, remedy) from error
