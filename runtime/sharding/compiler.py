"""From a prepared graph, and the layouts of its inputs, to one executable for all devices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from ...ir.graph import Graph
from ...ir.passes.substitute import use_counts
from ...ir.value import Value
from ...lowering.xla import jax_function
from ..backends.xla.compiler import compile_lowered
from .cluster import Cluster
from .layout import Layout


def inputs_read(graph: Graph) -> list[Value]:
    """The inputs that the graph reads. A gradient that is only written needs no device memory."""
    used = use_counts(graph)
    return [entry.value for entry in graph.inputs if entry.value in used]


def in_donation_order(graph: Graph) -> Graph:
    """Lists the updates as their inputs are listed, and those that read no input last.

    JAX gives each donated buffer to the first result of its type. If that is another tensor's
    update, XLA has to copy both.
    """
    states = [x for x in inputs_read(graph) if x in graph.updates]
    return replace(graph, updates={x: graph.updates[x] for x in (*states, *graph.updates)})


def compile_sharded(graph: Graph, layouts: Mapping[Value, Layout], cluster: Cluster) -> Any:
    """From `inputs_read` to the updates, in their inputs' memory, and then the outputs."""
    function, count = jax_function(graph), len(graph.outputs)
    inputs = inputs_read(graph)
    shardings = {value: cluster.split_along(layout.axis) for value, layout in layouts.items()}

    def unpadded(array: Any, value: Value) -> Any:
        if array.shape == value.shape:
            return array
        # XLA pads an uneven split just as the input is padded, so the slice moves no data.
        sliced = lax.slice(array, (0,) * value.ndim, value.shape)
        return lax.with_sharding_constraint(sliced, shardings[value])

    def padded(array: Any, value: Value) -> Any:
        extra = np.subtract(layouts[value].stored, value.shape).tolist()
        if not any(extra):
            return array
        return lax.pad(array, np.zeros((), value.dtype), [(0, n, 0) for n in extra])

    def updates_first(*arrays: Any) -> list[Any]:
        given = dict(zip(inputs, map(unpadded, arrays, inputs), strict=True))
        results = function(*(given.get(entry.value) for entry in graph.inputs))
        return [*map(padded, results[count:], graph.updates), *results[:count]]

    # Within one process, the host collects an output from wherever XLA likes to leave it.
    returned = None if cluster.peers is None else cluster.replicated
    types = [jax.ShapeDtypeStruct(layouts[x].stored, x.dtype) for x in inputs]
    with jax.enable_x64(True), jax.set_mesh(cluster.mesh):
        lowered = jax.jit(
            updates_first,
            in_shardings=[shardings[value] for value in inputs],
            out_shardings=[*(shardings[value] for value in graph.updates), *[returned] * count],
            donate_argnums=[i for i, value in enumerate(inputs) if value in graph.updates],
            keep_unused=True,
        ).lower(*types)
        return compile_lowered(lowered, cluster.platform)
