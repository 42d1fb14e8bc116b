"""The passes that make a graph ready for the planner, shared by every kernel language."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...ir.graph import Graph
from ...ir.passes import after_pass, expand_composites
from ...ir.passes.attention_forms import simplify_attention
from ...ir.passes.merge_products import merge_sibling_products, merge_summed_products
from ...ir.passes.partition import ExecutorFor, partition
from ...ir.passes.rewrite import Rules
from ...ir.passes.watch import Pass
from ...ir.types import DType
from ...ir.value import Value
from . import rules as shared


@dataclass(frozen=True)
class Pipeline:
    """What a back end says about itself to have graphs prepared. `kernels.Target` plans them."""

    executor_for: ExecutorFor
    """Who runs a primitive or a claimed composite that the back end has no kernel for."""
    is_claimed: Callable[[Value], bool]
    """Whether a composite stays whole, for a kernel or a library call of the back end's own."""
    rules: Rules
    """Its own rewrites. They are tried before a composite's reference expansion."""
    first_passes: Mapping[str, Pass]
    """These see the graph as it was captured."""
    last_passes: Mapping[str, Pass]
    """These see only nodes that have kernels, and host calls."""
    has_type: Callable[[DType], bool] = lambda _: True
    """Whether its kernels can compute on an element type."""
    is_tiled: Callable[[Value], bool] = shared.is_float_matrix_product
    """Whether a `dot` gets a product's kernel. If not, it becomes a reduction."""

    def prepare(self, graph: Graph) -> Graph:
        passes: Mapping[str, Pass] = {
            **self.first_passes,
            "simplify attention": simplify_attention,
            "expand composites": self._expand,
            "merge products": lambda x: merge_summed_products(merge_sibling_products(x)),
            "partition": lambda x: partition(x, self.executor_for, self.has_type),
            **self.last_passes,
        }
        for name, run in passes.items():
            if (changed := run(graph)) is not graph:
                graph = after_pass(name, changed, graph)
        return graph

    def _expand(self, graph: Graph) -> Graph:
        def is_kept(node: Value) -> bool:
            return node.op == "host_call" or self.is_claimed(node)

        rules = Rules(shared.rules, shared.untiled_products(self.is_tiled), self.rules)
        return expand_composites(graph, is_kept, rules)
