"""The devices `wgpu`, `webgpu`, `vulkan` and `metal`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ....ir import traits
from ....ir.graph import Graph
from ....ir.options import Options
from ....ir.types import Array, Order
from ....ir.value import Value
from ....lowering.wgsl.code import Code, helpers_of
from ....lowering.wgsl.host_scalars import split_host_scalars
from ....lowering.wgsl.target import Target
from ...backend import ArrayCall, Backend, BoundExecutable, Executable, Launch, Store
from ...devices import not_enabled
from .gpu import Gpu, find_gpu
from .kernels import Kernels
from .live import LiveBinding, LiveCalls
from .store import GpuStore

if TYPE_CHECKING:
    from torch import Tensor


class WgpuBackend(Backend):
    takes_sizes = True

    def __init__(self, gpu: Gpu, frozen: bool = False) -> None:
        self.gpu, self._frozen = gpu, frozen

    def compile(self, graph: Graph) -> Executable:
        return WgpuExecutable(graph, self.gpu, self._frozen)

    def computes_padding(self, node: Value) -> bool:
        return node.op == "argsort"

    def configured(self, options: Options) -> Backend:
        return WgpuBackend(self.gpu, frozen=True) if options.frozen else self

    def store(self, arrays: dict[str, Array]) -> Store:
        return GpuStore(arrays, self.gpu, self)

    def remark(self, graph: Graph) -> str:
        gpu, nodes = self.gpu, split_host_scalars(graph)[0].nodes
        notes = [f"the adapter is {gpu.name}" + ", which is software on the CPU" * gpu.is_software]
        if not gpu.target.has_int64:
            notes.append("int64 is computed exactly, on pairs of 32-bit words")
        if not gpu.target.has_float64:
            notes.append("kernels have no float64, so its arithmetic is among the fallbacks")
        if count := sum(x.op in traits.ELEMENTWISE for x in nodes):
            notes.append(f"the host computes {count:,} ops on float64 scalars before each call")
        return "; ".join(notes)


class WgpuExecutable(Executable):
    def __init__(self, graph: Graph, gpu: Gpu, frozen: bool) -> None:
        self._graph, self._gpu, self._frozen = graph, gpu, frozen
        self._build()

    def _target_now(self) -> Target:
        torch = sys.modules.get("torch")
        is_asked = torch is not None and torch.are_deterministic_algorithms_enabled()
        return self._gpu.target._replace(deterministic=is_asked)

    def _build(self) -> None:
        self.kernels = kernels = Kernels(self._graph, self._gpu, self._target_now())
        self._live, plan = LiveCalls(kernels), kernels.program.plan
        self.fallbacks, self.scratch_bytes = [*dict.fromkeys(kernels.fallbacks)], plan.scratch_bytes
        self.launches = [
            Launch(code.name if code else "host_call", library=not code, **step.work._asdict())
            for step, code in zip(plan.steps, kernels.program.codes, strict=True)
        ]

    def _prepared(self) -> LiveCalls:
        if self.kernels.target != self._target_now():
            self._build()
        self._live.prepare()
        return self._live

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        live = self._prepared()
        return LiveBinding(
            live, state, orders, self._frozen, lambda: live.kernels.target != self._target_now()
        )

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        live, arrays = self._prepared(), list(state)
        return lambda *given: [*map(np.array, live.call(arrays, lambda _: None, *given))]

    def listing(self) -> str:
        return _listing(self.kernels)


def _listing(kernels: Kernels) -> str:
    """The steps in order, and then each kernel's source without its bindings."""
    named: dict[Code, Code] = {}
    order: list[str] = []
    for step, code in zip(kernels.program.plan.steps, kernels.program.codes, strict=True):
        if code is None:
            doing = f"host call {step.work.nodes[0].attrs['target']}"
        else:
            name = named.setdefault(code, code._replace(name=f"{code.name}_{len(named)}")).name
            doing = f"{name}, {code.workgroups} workgroups"
        lines = ", ".join(dict.fromkeys(map(str, step.work.sources[:3])))
        order.append(f"// {len(order) + 1}. " + ascii(f"{doing}  {lines}".rstrip())[1:-1])
    functions = [code.function() for code in named.values()]
    own = ["\n".join(order) + "\n", *functions, *helpers_of("".join(functions))]
    return "\n".join([*own, *map(_listing, kernels.inner)])


def create(name: str) -> Backend:
    api, _, suffix = name.partition(":")
    if (gpu := find_gpu(api, suffix == "baseline")) is None:
        wanted = "Vulkan, Metal or Direct3D 12" if api in ("wgpu", "webgpu") else api.title()
        raise not_enabled(name, f"This machine has no {wanted} adapter.")
    return WgpuBackend(gpu)
