"""The devices `cuda`, `rocm` and `triton:interpret`, and compiling for a GPU that is not there."""

from __future__ import annotations

import json

import torch
import triton

from ....ir import traits
from ....ir.graph import Graph
from ....ir.types import FLOAT32
from ....ir.value import Value
from ....lowering.triton import attention
from ....lowering.triton.target import Target
from ...backend import Backend, Executable
from ...devices import not_enabled
from .bound import settings_now
from .executable import TritonExecutable
from .gpu import gpu
from .interpreter import Interpreter
from .machine import Machine


class TritonBackend(Backend):
    takes_sizes = True
    makes_checks = True

    def __init__(self, target: Target, machine: Machine | None, tune: bool = False) -> None:
        self._target, self._machine, self._tune = target, machine, tune
        self.tensor_devices = ("cuda" if machine is None else machine.device.type,)

    def compile(self, graph: Graph) -> Executable:
        return TritonExecutable(graph, self._target, self._machine, tune=self._tune)

    def claims(self, node: Value) -> bool:
        return attention.supports(node)

    def computes_padding(self, node: Value) -> bool:
        is_wide_product = node.op == "dot" and node.dtype != FLOAT32
        return node.op in traits.CONVOLUTION or node.op == "argsort" or is_wide_product

    def tuned(self) -> Backend:
        return TritonBackend(self._target, self._machine, tune=True)

    def code_version(self) -> str | None:
        if isinstance(self._machine, Interpreter):
            return None
        _, tf32, deterministic, tune = settings_now(self._target, self._tune)
        return f"triton {triton.__version__} {self._target} {tf32=} {deterministic=} {tune=}"

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        return TritonExecutable(graph, self._target, self._machine, json.loads(code), self._tune)


def cross_backend(target: str) -> Backend:
    """Compiles for a target such as "cuda:sm_90". Its code loads on such a GPU, and not here."""
    return TritonBackend(Target.named(target), None)


def create(name: str) -> Backend:
    platform, _, index = name.partition(":")
    if platform == "triton":
        return TritonBackend(Interpreter.target, Interpreter())
    built_for = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "the CPU only"
    count = torch.cuda.device_count() if built_for == platform else 0
    if int(index or 0) >= count:
        found = f"finds {count} such GPUs" if built_for == platform else f"is built for {built_for}"
        raise not_enabled(
            name, f"This PyTorch {found}. 'triton:interpret' runs the same kernels without one."
        )
    machine = gpu(int(index or 0))
    return TritonBackend(machine.target, machine)
