"""The back end behind `shard=`."""

from __future__ import annotations

from ...ir.graph import Graph
from ...lowering.xla.pipeline import prepare_for_partitioner
from ..backend import Backend, Executable
from ..backends.flex import around_foreign_ops, with_fallbacks
from .cluster import Cluster
from .executable import ShardedExecutable


class ShardedBackend(Backend):
    def __init__(self, name: str, cluster: Cluster, split_state: bool) -> None:
        self._name, self._cluster, self._split_state = name, cluster, split_state

    def compile(self, graph: Graph) -> Executable:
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
        prepared = prepare_for_partitioner(graph, self._name, self._cluster.size)
        return ShardedExecutable(graph, prepared, self._cluster, self._split_state)
