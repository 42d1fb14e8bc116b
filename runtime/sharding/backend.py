"""The back end behind `shard=`. A call sends what has changed, runs, and brings the state back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import DeviceError
from ...ir.graph import Graph, Role
from ...ir.types import Array, Order
from ...ir.value import Value
from ...lowering.xla.pipeline import prepare_for_partitioner
from ..arrays import as_array, state_array, torch_dtype
from ..backend import Backend, BoundExecutable, Executable
from ..backends.flex import around_foreign_ops, with_fallbacks
from ..backends.xla.scratch import scratch_for
from .agreement import Agreement
from .cluster import Cluster
from .compiler import compile_sharded, in_donation_order, inputs_read
from .layout import choose_layouts
from .mirror import digest_of, mirrors_for
from .transfers import fresh_handle, gather, scatter


class ShardedBackend(Backend):
    def __init__(self, name: str, cluster: Cluster, split_state: bool) -> None:
        self._name, self._cluster, self._split_state = name, cluster, split_state

    def compile(self, graph: Graph) -> Executable:
        for node in filter(ops.is_collective, graph.nodes):
            raise DeviceError(
                f"the step makes a collective of its own, {node.attrs['target']}, where shard= "
                "runs it as one program on the whole batch. Leave out shard=, or the collectives.",
                node.source,
            )
        if self._name == "flex":
            executable = with_fallbacks(graph, lambda x: around_foreign_ops(x, self._compile))
        else:
            executable = self._compile(graph)
        executable.device_count = self._cluster.size
        return executable

    def remark(self, graph: Graph) -> str:
        split = "the batch and the state" if self._split_state else "the batch"
        return f"XLA runs this graph, since it is sharded, and splits {split}"

    def _compile(self, graph: Graph) -> Executable:
        # An accelerator's runtime joins collectives itself, and a bucket would not be split.
        buckets = self._cluster.platform == "cpu" and not self._split_state
        prepared = prepare_for_partitioner(graph, self._name, self._cluster.size, buckets)
        return _Sharded(graph, in_donation_order(prepared), self._cluster, self._split_state)


class _Sharded(Executable):
    def __init__(self, graph: Graph, prepared: Graph, cluster: Cluster, split_state: bool) -> None:
        self.graph, self.inputs, self.cluster = prepared, inputs_read(prepared), cluster
        self.layouts = choose_layouts(prepared, cluster.size, split_state)
        self.compiled = compile_sharded(prepared, self.layouts, cluster)
        peers = cluster.peers
        self.agreement = Agreement(graph, self.inputs, peers, split_state) if peers else None
        self.scratch_bytes = getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", None)
        self.scratch = scratch_for(self.scratch_bytes or 0) if cluster.is_one_cpu_each else None

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return _Bound(self, list(map(state_array, state, orders)))

    def listing(self) -> str:
        return str(self.compiled.as_text())


class _Bound(BoundExecutable):
    def __init__(self, executable: _Sharded, state: list[Array]) -> None:
        self._executable = executable
        values = executable.graph.inputs_of(Role.STATE)
        self._state = dict(zip(values, state, strict=True))
        read = {value: self._state[value] for value in executable.inputs if value in self._state}
        self._mirrors = mirrors_for(read, executable.layouts, executable.cluster)

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        executable = self._executable
        graph, peers = executable.graph, executable.cluster.peers
        given = dict(zip(graph.inputs_of(Role.ARGUMENT), map(as_array, arguments), strict=True))
        pairs = zip(graph.inputs_of(Role.NUMBER), numbers, strict=True)
        scalars = {value: np.array(number, value.dtype) for value, number in pairs}
        digests = {value: digest_of(self._state[value]) for value in self._mirrors}
        if executable.agreement is not None:
            of_arguments = {value: digest_of(contents) for value, contents in given.items()}
            executable.agreement.reach(digests | of_arguments, scalars)
        with jax.enable_x64(True), peers.watched() if peers else contextlib.nullcontext():
            arrays = {x: self._send(x, found, False) for x, found in (given | scalars).items()}
            arrays |= {value: self._mirrored(value, digest) for value, digest in digests.items()}
            return self._execute([arrays[value] for value in executable.inputs])

    def _send(self, value: Value, contents: Array, lasting: bool) -> Any:
        executable = self._executable
        return scatter(np.asarray(contents), executable.layouts[value], executable.cluster, lasting)

    def _mirrored(self, value: Value, digest: bytes) -> Any:
        mirror = self._mirrors[value]
        if mirror.digest != digest:
            mirror.array = mirror.digest = None  # Or the devices would hold it twice.
            mirror.array, mirror.digest = self._send(value, self._state[value], True), digest
        return mirror.array

    def _execute(self, inputs: list[Any]) -> list[Tensor]:
        executable = self._executable
        graph = executable.graph
        written = [self._state[value] for value in graph.updates]
        mirrors = [self._mirrors.get(value) for value in graph.updates]
        outputs = [
            torch.empty(value.shape, dtype=torch_dtype(value.dtype), device="cpu")
            for value in graph.outputs
        ]
        for donated in filter(None, mirrors):
            donated.digest = None  # The call uses its array up, even if it fails.
        # No tensor is written until all of the step has succeeded.
        with executable.scratch or contextlib.nullcontext():
            results = jax.block_until_ready(executable.compiled(*inputs))
        gather(results, [*written, *map(as_array, outputs)], executable.cluster)
        for mirror, array, contents in zip(mirrors, results, written, strict=False):
            if mirror is not None:
                mirror.array = fresh_handle(array, executable.cluster)
                mirror.digest = digest_of(contents)
        return outputs
