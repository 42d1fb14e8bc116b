"""From a prepared graph to an XLA executable."""

from __future__ import annotations

from typing import Any

import jax

from ...ir.graph import Graph
from ...lowering.xla import jax_function

_OPTIONS: dict[str, Any] = {
    # Or else a float32 that is rounded to bfloat16 and widened again keeps its digits.
    "xla_allow_excess_precision": False,
}


def compile_graph(graph: Graph, sharding: Any, donate: bool = True) -> Any:
    """A function from the inputs to the updates, in their inputs' memory, and then the outputs."""
    function, count = jax_function(graph), len(graph.outputs)
    inputs = [entry.value for entry in graph.inputs]
    position = {value: index for index, value in enumerate(inputs)}
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in inputs]
    donated = [position[value] for value in graph.updates] if donate else []

    # JAX gives each donated buffer to the first result of its type, so updates come first.
    def updates_first(*arrays: Any) -> list[Any]:
        results = function(*arrays)
        return results[count:] + results[:count]

    with jax.enable_x64(True):
        jitted = jax.jit(
            updates_first, donate_argnums=donated, keep_unused=True, out_shardings=sharding
        )
        return jitted.lower(*types).compile(_OPTIONS)
