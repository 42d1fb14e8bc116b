"""Turns a capture with a backward pass into a forward program whose results carry a `grad_fn`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from .capture.autodiff.captured import BackwardPass, DifferentiableGraph
from .capture.autodiff.node import Link
from .capture.autodiff.programs import BackwardPrograms, Specialized
from .capture.binding.captured import CapturedGraph
from .ir.graph import Graph
from .ir.program.tensors import TensorRecipe
from .recomputation import Recomputation, latest_call
from .runtime.call.checked import CheckedExecutable
from .runtime.call.lock import compiling
from .runtime.call.stateless import Stateless
from .settings import Settings

if TYPE_CHECKING:
    from .ir.passes.checkpointing import Passes


class _Split(NamedTuple):
    """What does not depend on the sizes of a capture's named dimensions."""

    passes: Passes
    reread: list[int]
    """The index of each of `passes.reread` among the program's tensors."""
    graphs: dict[int, Specialized]


_splits: weakref.WeakKeyDictionary[BackwardPass, dict[bool, _Split]] = weakref.WeakKeyDictionary()


def _split(captured: DifferentiableGraph, recompute: bool) -> _Split:
    from .ir.passes.checkpointing import checkpoint  # networkx takes a while to import.

    program, backward = captured.program, captured.backward
    in_graph = (index for index, tensor in enumerate(program.tensors) if tensor.in_graph)
    values = dict(zip(in_graph, (entry.value for entry in program.graph.inputs), strict=False))
    rereadable = {values[index]: index for index in backward.rereadable if index in values}
    passes = checkpoint(program.graph, backward.ir, backward.shared, rereadable, recompute)
    return _Split(passes, [rereadable[value] for value in passes.reread], {})


def _backward_code(executable: CheckedExecutable) -> Stateless:
    executable.inner.recycle_outputs("backward")
    return Stateless(executable)


def with_backward(
    captured: DifferentiableGraph,
    settings: Settings,
    compile: Callable[[Graph], CheckedExecutable],
) -> tuple[CapturedGraph, Link]:
    """The forward program, and what gives its results a `grad_fn`.

    The backward pass is compiled when a gradient first arrives, which may be never.
    """
    program, backward, autodiff = captured.program, captured.backward, settings.autodiff
    guards, original = captured.batched_guards, None
    if not settings.is_whole:
        guards, original = [*guards, Recomputation(captured)], latest_call
    elif autodiff is not None and backward.refusals and not backward.targets:
        raise copy.copy(backward.refusals[0].error)
    recompute = autodiff is not None and autodiff.checkpointing == "balanced"
    splits = _splits.setdefault(backward, {})
    if recompute not in splits:
        splits[recompute] = _split(captured, recompute)
    passes, indices, graphs = splits[recompute]

    reread = [program.tensors[index] for index in indices]
    recipes = [*program.recipes, *(TensorRecipe(x.origin, autograd="base's") for x in reread)]
    programs = BackwardPrograms(
        replace(backward, ir=passes.backward),
        [*(tensor.order for tensor in reread), *(None for _ in passes.kept)],
        lambda graph: _backward_code(compile(graph)),
        graphs,
    )
    saved = range(len(program.recipes), len(recipes))
    link = Link(programs, saved, len(passes.kept), compiling, original)
    forward = replace(program, graph=passes.forward, recipes=recipes)
    return CapturedGraph(forward, guards, captured.modules), link
