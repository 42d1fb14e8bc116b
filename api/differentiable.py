"""Turns a capture with a backward pass into a forward program whose results carry a `grad_fn`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .autodiff_device import Autodiff
from .capture.autodiff.captured import DifferentiableGraph
from .capture.autodiff.node import Link
from .capture.autodiff.programs import BackwardPrograms
from .capture.binding.captured import CapturedGraph
from .capture.binding.executable import Executable
from .capture.binding.results import TensorRecipe
from .ir.graph import Graph


def with_backward(
    captured: DifferentiableGraph,
    autodiff: Autodiff | None,
    compile: Callable[[Graph], Executable],
    lock: AbstractContextManager[Any],
) -> CapturedGraph:
    """The backward pass is compiled when a gradient first arrives, which may be never."""
    from .ir.passes.checkpointing import checkpoint  # networkx takes a while to import.

    backward = captured.backward
    if autodiff is not None and backward.refusals and not backward.targets:
        raise copy.copy(backward.refusals[0].error)
    in_graph = (index for index, tensor in enumerate(captured.tensors) if tensor.in_graph)
    values = dict(zip(in_graph, (entry.value for entry in captured.ir.inputs), strict=False))
    rereadable = {values[i]: captured.tensors[i] for i in backward.rereadable if i in values}
    recompute = autodiff is not None and autodiff.checkpointing == "balanced"
    passes = checkpoint(captured.ir, backward.ir, backward.shared, rereadable, recompute)

    reread = [rereadable[value] for value in passes.reread]
    recipes = [*captured.recipes, *(TensorRecipe(x.origin, autograd="base's") for x in reread)]
    programs = BackwardPrograms(
        dataclasses.replace(backward, ir=passes.backward),
        [*(tensor.order for tensor in reread), *(None for _ in passes.kept)],
        compile,
    )
    link = Link(programs, range(len(captured.recipes), len(recipes)), len(passes.kept), lock)
    build = captured.build
    return dataclasses.replace(
        captured,
        ir=passes.forward,
        recipes=recipes,
        build=lambda built, outputs: build(link.attach(built, outputs), outputs),
        backward=programs.backward,
        programs=programs,
    )
