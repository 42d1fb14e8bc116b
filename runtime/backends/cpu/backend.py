"""Generates kernels for a graph. XLA gets the ops that we have none for, or the whole graph."""

from __future__ import annotations

import copy
import functools
import importlib.util
import logging
import sys
from collections.abc import Sequence

from ....ir import ops
from ....ir.errors import DeviceError
from ....ir.fingerprint import fingerprint
from ....ir.graph import Graph
from ....ir.interpreter import unsupported
from ....ir.options import Options
from ....ir.passes.partition import Executor, host_calls, whole_graph_call
from ....ir.types import Array
from ....ir.value import Value
from ...backend import Backend, Executable, Store
from ...cache.versions import host_processor
from . import four_bits, llvm
from .code import from_bytes, generate, plan_of, prepared, to_bytes
from .executable import GENERATED, CpuExecutable
from .host_calls import host_steps
from .kept import Shelf
from .portable import generate_for, missing_threads, nearest
from .store import OwnedWeights

logger = logging.getLogger("wholestep")
# What may be kept beside frozen weights, over their size: live ones, and a loaded program's.
_SPARE_IF_FROZEN, _SPARE_IF_OWNED = 4.0, 0.02


class CpuBackend(Backend):
    is_thread_safe = takes_sizes = True

    def __init__(self, name: str, instruction_set: str | None = None) -> None:
        """With an `instruction_set`, it only makes code for a file."""
        if instruction_set not in (None, *llvm.INSTRUCTION_SETS):
            names = ", ".join(f"'cpu:{x}'" for x in sorted(llvm.INSTRUCTION_SETS))
            raise DeviceError(
                f"the target 'cpu:{instruction_set}' names no instruction set. Give one of "
                f"{names}, or 'cpu' for this processor."
            )
        self._name, self._instruction_set = name, instruction_set
        self._spare: float | None = None
        self._shelf = Shelf()

    def _freezing(self, spare: float) -> Backend:
        backend = copy.copy(self)
        backend._spare, backend._shelf = spare, Shelf()
        return backend

    def configured(self, options: Options) -> Backend:
        return self._freezing(_SPARE_IF_FROZEN) if options.frozen else self

    def for_files(self) -> Backend:
        return self._freezing(_SPARE_IF_OWNED)

    def store(self, arrays: dict[str, Array]) -> Store | None:
        return OwnedWeights(arrays, self)

    @functools.cached_property
    def _xla(self) -> Backend:
        from ..xla.backend import XlaBackend

        return XlaBackend(self._name)

    def _compile_with_xla(self, graph: Graph, call: Value) -> Executable:
        target = call.attrs["target"]
        if importlib.util.find_spec("jax") is None:  # A saved program is loaded without it.
            raise DeviceError(
                f"'cpu' has no kernel of its own for this program's {target}, and needs "
                "XLA for it: pip install jax. The slow device 'ndarray' needs nothing."
            )
        logger.info("compiling with XLA, for %s at %s", target, call.source)
        return self._xla.compile(graph)

    def compile(self, graph: Graph) -> Executable:
        for node in ops.fallback_nodes(graph.nodes):
            raise unsupported(node, self._name)
        return self._compile(graph)

    def claims(self, node: Value) -> bool:
        from ....lowering.cpu.passes.attention import is_claimed

        return node.op == "fft" or is_claimed(node)

    def _compile(self, graph: Graph) -> Executable:
        return self._with_four_bits(graph, self._generate(graph))

    def _with_four_bits(self, graph: Graph, plain: Executable) -> Executable:
        if self._spare != _SPARE_IF_FROZEN or not four_bits.candidates(graph):
            return plain
        return four_bits.FourBitExecutable(graph, plain, self._generate, self._shelf)

    def _generate(self, graph: Graph) -> Executable:
        from ....lowering.cpu.pipeline import plan_for_cpu

        machine = llvm.host_machine()
        ready = prepared(graph, machine, self._spare)
        if (whole := whole_graph_call(ready)) is not None:
            # XLA gets the graph itself, so that it can update the state in place.
            return self._compile_with_xla(graph, whole)
        compiled: dict[str, Executable] = {}

        def compile_once(call: Value) -> Executable:
            if (digest := fingerprint(call.attrs["graph"])) not in compiled:
                compiled[digest] = self._compile_with_xla(call.attrs["graph"], call)
            return compiled[digest]

        plan = plan_for_cpu(ready, machine, self._spare)
        code = generate(plan, machine)
        steps = host_steps(plan, code, compile_once)
        return CpuExecutable(graph, code, steps, self._spare, self._shelf)

    def remark(self, graph: Graph) -> str:
        ready = prepared(graph, llvm.host_machine())
        calls = [x for x in host_calls(ready) if x.attrs["executor"] is Executor.XLA]
        for call in calls:
            if call.source:
                op = f"{call.source.describe_op(call.attrs['target'])} at {call.source}"
                is_whole = call is whole_graph_call(ready)
                what = "this graph" if is_whole else f"{len(calls)} of this graph's steps"
                return f"XLA runs {what}, since no kernel is generated for {op}"
        return ""

    def code_version(self) -> str:
        """XLA's code holds its own version, so that generated code fits with any JAX or none."""
        if self._instruction_set is not None:
            return self._version(f"{sys.platform} {self._instruction_set}")
        return self._version(host_processor())

    def _version(self, processor: str) -> str:
        weights = {None: "", _SPARE_IF_FROZEN: ", frozen weights", _SPARE_IF_OWNED: ", own weights"}
        return f"{llvm.version()}{weights[self._spare]}, {processor}"

    def other_code_versions(self) -> Sequence[str]:
        return [self._version(f"{sys.platform} {x}") for x in llvm.host_instruction_sets()]

    def sized_for(self) -> str:
        return f"{llvm.host_machine().threads} threads"

    def code_for_file(self, graph: Graph, known: bytes | None) -> bytes | None:
        named = self._instruction_set
        if known is not None and known[: len(GENERATED)] != GENERATED:
            return known
        machine = llvm.host_machine() if named is None else llvm.named_machine(named)
        codes = from_bytes(known[len(GENERATED) :]) if known else []
        codes = [code for code in codes if code.instruction_set == named]
        if missing := missing_threads(codes):
            from ....lowering.cpu.pipeline import plan_for_cpu

            ready = prepared(graph, machine, self._spare)
            if not codes and (calls := host_calls(ready)):
                if named is not None:
                    raise _needs_this_processor(calls[0], named)
                return (own := self.compile(graph).serialize()) and self.code_for_file(graph, own)
            on_xla = codes[0].host_calls if codes else ()
            added = generate_for(missing, plan_for_cpu(ready, machine, self._spare), machine)
            codes += [code._replace(host_calls=on_xla) for code in added]
        return GENERATED + to_bytes(codes)

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        if code[: len(GENERATED)] != GENERATED:
            return self._xla.deserialize(graph, code)
        found = nearest(from_bytes(code[len(GENERATED) :]))
        stored = iter(found.host_calls)

        def restore(call: Value) -> Executable:
            return self._xla.deserialize(call.attrs["graph"], next(stored))

        has_host_steps = found.host_calls or any(map(ops.is_collective, graph.nodes))
        plan = plan_of(graph, found, self._spare) if has_host_steps else None
        steps = {} if plan is None else host_steps(plan, found, restore)
        plain = CpuExecutable(graph, found, steps, self._spare, self._shelf)
        return self._with_four_bits(graph, plain)


def _needs_this_processor(call: Value, instruction_set: str) -> DeviceError:
    return DeviceError(
        f"no kernel is generated for this program's {call.attrs['target']} on {instruction_set}, "
        "and XLA compiles only for the processor that it runs on. Save it for 'cpu' on a machine "
        "like those that will load it, or with no target, so that it compiles when it is loaded.",
        call.source,
    )


def create(name: str) -> Backend:
    return CpuBackend(name)
