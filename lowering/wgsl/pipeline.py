"""From a graph to a plan whose kernels are WGSL."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import traits
from ...ir.errors import OutOfMemoryError, UnsupportedOpError
from ...ir.graph import Graph
from ...ir.passes.rewrite import Rules, rewrite
from ..fusion import kernels, planner
from ..fusion.kernels import HostCall, Kernel, Loops, Plan, Product, Step
from ..fusion.passes import convolution, small_images
from ..fusion.pipeline import Pipeline
from . import rules
from .code import Code
from .host_scalars import split_host_scalars
from .loops import loop_kernel, partial_sum_length
from .products import product_kernel
from .target import Target

_CONVOLUTIONS = Rules(small_images.rules, convolution.rules)


class Program(NamedTuple):
    scalars: Graph
    """What the host computes before each call."""
    graph: Graph
    """What the plan computes. Its last arguments are the outputs of `scalars`."""
    plan: Plan
    codes: Sequence[Code | None]
    """For each step. A host call has none."""


def _convolutions_as_products(graph: Graph) -> Graph:
    has_convolution = any(node.op in traits.CONVOLUTION for node in graph.nodes)
    return rewrite(graph, _CONVOLUTIONS) if has_convolution else graph


def lower(graph: Graph, target: Target) -> Program:
    scalars, graph = split_host_scalars(graph)
    pipeline = Pipeline(
        executor_for=functools.partial(rules.executor_for, target=target),
        is_claimed=lambda _: False,
        rules=rules.rules_for(target),
        first_passes={"convolutions as products": _convolutions_as_products},
        last_passes={"last update wins": rules.last_update_wins},
    )
    planning = kernels.Target(
        is_library=lambda _: False,
        chunk=partial_sum_length,
        inline_scalars=True,
        page_bytes=target.page_bytes,
        stops_short=("reduce", "scatter", "dot"),
    )
    plan = planner.plan(pipeline.prepare(graph), planning)
    rendered: dict[Kernel, Code] = {}
    codes = [_code(step, target, rendered) for step in plan.steps]
    return Program(scalars, graph, plan, codes)


def _code(step: Step, target: Target, rendered: dict[Kernel, Code]) -> Code | None:
    kernel, source = step.kernel, next(iter(step.work.sources), None)
    if (nbytes := max((x.nbytes for x in step.buffers), default=0)) > target.page_bytes:
        raise OutOfMemoryError(too_large(nbytes, target), source)
    if isinstance(kernel, HostCall):
        return None
    if kernel not in rendered:
        try:
            if isinstance(kernel, Product):
                rendered[kernel] = product_kernel(kernel, target)
            else:
                assert isinstance(kernel, Loops)
                rendered[kernel] = loop_kernel(kernel, target)
        except UnsupportedOpError as error:
            raise UnsupportedOpError(str(error), source) from None
    return rendered[kernel]


def too_large(nbytes: int, target: Target) -> str:
    return (
        f"a tensor of {nbytes:,} bytes is larger than the {target.page_bytes:,} that this adapter "
        "lets a kernel bind. Use a smaller batch, split the tensor, or choose another device."
    )
