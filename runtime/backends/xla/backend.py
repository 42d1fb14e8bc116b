"""Finds the JAX device for a name, and compiles for it."""

from __future__ import annotations

import copy
import functools
import os
from typing import Any

import jax

from ....ir.graph import Graph
from ....ir.types import Array
from ....lowering.xla import prepare
from ....lowering.xla.work_limit import has_loops, with_work_limit
from ...backend import Backend, Executable, Store
from ...devices import not_enabled
from .accelerator import AcceleratorExecutable
from .host import HostExecutable, host_code_version
from .stoppable import STOPPABLE, Stoppable
from .store import AcceleratorStore


class XlaBackend(Backend):
    def __init__(self, name: str, accelerator: Any = None) -> None:
        self._name, self._accelerator, self._donates = name, accelerator, False
        self.is_thread_safe = accelerator is None
        if accelerator is not None and accelerator.platform == "gpu":
            self.tensor_devices = ("cpu", "cuda")

    def compile(self, graph: Graph) -> Executable:
        if self._accelerator is not None:
            return AcceleratorExecutable(
                prepare(graph, self._name), self._accelerator, self._donates
            )
        ready = self._for_host(graph)
        is_limited = len(ready.inputs) > len(graph.inputs)
        return Stoppable(HostExecutable(ready)) if is_limited else HostExecutable(ready)

    def _for_host(self, graph: Graph) -> Graph:
        graph = prepare(graph, self._name)
        return with_work_limit(graph) if has_loops(graph) else graph

    def store(self, arrays: dict[str, Array]) -> Store | None:
        if (accelerator := self._accelerator) is None:
            return None
        donating = copy.copy(self)
        donating._donates = True
        return AcceleratorStore(arrays, accelerator, donating)

    def code_version(self) -> str | None:
        return host_code_version() if self._accelerator is None else None

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        prepared = functools.partial(self._for_host, graph)
        if code[: len(STOPPABLE)] != STOPPABLE:
            return HostExecutable.deserialize(graph, code, prepared)
        limited = with_work_limit(graph)
        return Stoppable(HostExecutable.deserialize(limited, code[len(STOPPABLE) :], prepared))


def create(name: str) -> Backend:
    if name != "xla:cpu":  # JAX would take three quarters of a GPU's memory away from torch.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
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
