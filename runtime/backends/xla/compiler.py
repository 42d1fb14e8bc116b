"""From a prepared graph to an XLA executable."""

from __future__ import annotations

import logging
from typing import Any

import jax

from ....ir.graph import Graph
from ....lowering.xla import jax_function
from .internals import embedding_constants, sharding_on

logger = logging.getLogger("wholestep")

# Or else a float32 that is rounded to bfloat16 and widened again keeps its digits.
_REQUIRED: dict[str, Any] = {"xla_allow_excess_precision": False}
_TUNED: dict[str, Any] = {
    # Keeps barriers until buffers are assigned, which is where they prevent copies.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # The kernels are simple loops: LLVM's higher levels take longer and make them no faster.
    "xla_backend_optimization_level": 1,
    # The default also hands convolutions to YNNPACK, which runs them slower than Eigen.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
}


def compile_graph(graph: Graph, device: Any, donate: bool = True) -> Any:
    """A function from the inputs to the updates, in their inputs' memory, and then the outputs."""
    function, count = jax_function(graph), len(graph.outputs)
    sharding = sharding_on(device)
    inputs = [entry.value for entry in graph.inputs]
    position = {value: index for index, value in enumerate(inputs)}
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in inputs]
    donated = [position[value] for value in graph.updates] if donate else []

    # JAX gives each donated buffer to the first result of its type, so updates come first.
    def updates_first(*arrays: Any) -> list[Any]:
        results = function(*arrays)
        return results[count:] + results[:count]

    with jax.enable_x64(True), embedding_constants():
        lowered = jax.jit(
            updates_first, donate_argnums=donated, keep_unused=True, out_shardings=sharding
        ).lower(*types)
        return compile_lowered(lowered, device.platform)


def compile_lowered(lowered: Any, platform: str) -> Any:
    if platform == "cpu":
        try:
            return lowered.compile(_REQUIRED | _TUNED)
        except jax.errors.JaxRuntimeError as error:
            # They are XLA's own, and come and go between its releases.
            logger.info("compiling without tuned options, which XLA refused: %s", error)
    return lowered.compile(_REQUIRED)
