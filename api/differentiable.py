"""Turns a capture with a backward pass into a forward program whose results carry a `grad_fn`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

from .autodiff_device import Autodiff
from .capture.autodiff.captured import DifferentiableGraph
from .capture.autodiff.node import Link
from .capture.autodiff.programs import BackwardPrograms
from .capture.binding.captured import CapturedGraph
from .ir.graph import Graph
from .ir.program.tensors import TensorRecipe
from .runtime.call.checked import CheckedExecutable
from .runtime.call.lock import compiling
from .runtime.call.stateless import Stateless


def with_backward(
    captured: DifferentiableGraph,
    autodiff: Autodiff | None,
    compile: Callable[[Graph], CheckedExecutable],
) -> tuple[CapturedGraph, Link]:
    """The forward program, and what gives its results a `grad_fn`.

    The backward pass is compiled when a gradient first arrives, which may be never.
    """
    from .ir.passes.checkpointing import checkpoint  # networkx takes a while to import.

    program, backward = captured.program, captured.backward
    if autodiff is not None and backward.refusals and not backward.targets:
        raise copy.copy(backward.refusals[0].error)
    in_graph = (index for index, tensor in enumerate(program.tensors) if tensor.in_graph)
    values = dict(zip(in_graph, (entry.value for entry in program.graph.inputs), strict=False))
    rereadable = {values[i]: program.tensors[i] for i in backward.rereadable if i in values}
    recompute = autodiff is not None and autodiff.checkpointing == "balanced"
    passes = checkpoint(program.graph, backward.ir, backward.shared, rereadable, recompute)

    reread = [rereadable[value] for value in passes.reread]
    recipes = [*program.recipes, *(TensorRecipe(x.origin, autograd="base's") for x in reread)]
    programs = BackwardPrograms(
        replace(backward, ir=passes.backward),
        [*(tensor.order for tensor in reread), *(None for _ in passes.kept)],
        lambda graph: Stateless(compile(graph)),
    )
    link = Link(programs, range(len(program.recipes), len(recipes)), len(passes.kept), compiling)
    forward = replace(program, graph=passes.forward, recipes=recipes)
    return CapturedGraph(forward, captured.batched_guards, captured.modules), link
